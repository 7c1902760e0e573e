"""The metric, the callback and the command all give what `log_likelihood` gives."""

import json

import evaluate
import pytest
from transformers import Trainer, TrainingArguments

from hf_lmtools import LikelihoodCallback, PackedText, log_likelihood, metric_path
from hf_lmtools_command import main
from tests.likelihood.test_pitfalls import ours
from tests.models.foreign import helpers as foreign
from tests.tiny import ENGLISH

OPTIONS = {"budget": 128, "seed": 3}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {objective: str(tmp_path_factory.mktemp(objective)) for objective in ("block_diffusion", "causal")}
    for objective, folder in made.items():
        for part in ours(objective, block_size=8):
            part.save_pretrained(folder)
    return made


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_MODULES_CACHE", tmp_path / "modules")
    return lambda **options: evaluate.load(metric_path("tube"), cache_dir=str(tmp_path), **options)


def test_the_metric_takes_a_model_or_its_folder_and_batches(folders, load):
    (model, tokenizer), folder = ours("block_diffusion", block_size=8), folders["block_diffusion"]
    expected, metric = log_likelihood(model, ENGLISH, tokenizer, **OPTIONS).to_dict(), load()
    assert metric.compute(predictions=ENGLISH, model=model, tokenizer=tokenizer, **OPTIONS) == expected
    assert expected["perplexity_lower"] < expected["perplexity_upper"] and not expected["exact"]

    metric.add(prediction=ENGLISH[0])
    metric.add_batch(predictions=ENGLISH[1:])
    assert metric.compute(model=folder, **OPTIONS) | {"signature": expected["signature"]} == expected
    ids = tokenizer(ENGLISH)["input_ids"]
    assert metric.compute(predictions=ids, model=model, **OPTIONS)["perplexity_upper"] == expected["perplexity_upper"]
    combined = evaluate.combine([load(model=folder, per_text=True, **OPTIONS)]).compute(predictions=ENGLISH)
    assert combined["perplexity_upper"] == expected["perplexity_upper"] and len(combined["texts"]) == len(ENGLISH)


def test_the_metric_opens_a_foreign_checkpoint(load):
    wanted, options = foreign.expected("dllm-qwen3"), {"model": str(foreign.FIXTURES / "dllm-qwen3"), **foreign.BLOCK}
    found = load(**options).compute(predictions=wanted["text"][None, 3:], prompts=wanted["text"][None, :3])
    assert found["log_likelihood_lower"] == pytest.approx(wanted["block_log_likelihood"].item(), abs=1e-4)


def test_the_metric_checks_its_input_and_loses_nothing_to_a_mistake(folders, load):
    metric = load(model=folders["causal"])
    assert metric.compute(predictions="A dog runs.")["num_tokens"] == 3
    for predictions, message in ((["a", None, 3], "is None"), ([], "nothing to score")):
        with pytest.raises((TypeError, ValueError), match=message):
            metric.compute(predictions=predictions)
    metric.add_batch(predictions=["A dog runs."])
    with pytest.raises(ValueError, match="at least 1"):
        metric.compute(predictions=["Yes"], budget=0)
    assert metric.compute(predictions=["Yes"])["num_tokens"] == 4


def test_the_callback_logs_the_bracket_and_picks_the_best_model(tmp_path):
    model, tokenizer = ours("block_diffusion", block_size=8)
    rows = PackedText(ENGLISH, tokenizer, model.config, 16)
    best = {"metric_for_best_model": "perplexity_upper", "greater_is_better": False, "load_best_model_at_end": True}
    steps = {"max_steps": 4, "eval_steps": 2, "save_steps": 2, "eval_strategy": "steps", "learning_rate": 0.01}
    args = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **steps, **best)
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
    trainer.add_callback(LikelihoodCallback(trainer, ENGLISH, **OPTIONS))
    trainer.train()
    logged = [entry["eval_perplexity_upper"] for entry in trainer.state.log_history if "eval_perplexity_lower" in entry]
    assert len(logged) == 2 and min(logged) == trainer.state.best_metric
    assert min(logged) == log_likelihood(model, ENGLISH, tokenizer, **OPTIONS).perplexity_upper


def test_the_command(folders, tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("\n\n".join(ENGLISH))
    flags = ["eval", "likelihood", f"--model={folders['block_diffusion']}", "--budget=128", "--seed=3"]
    expected = log_likelihood(folders["block_diffusion"], ENGLISH, **OPTIONS)
    assert main([*flags, f"--data={tmp_path}/texts.txt", "--json", "--per_text"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == expected.to_dict(per_text=True) and "100%" in printed.err

    assert main([*flags, f"--against={folders['causal']}", f"--plot={tmp_path}/plot.png", *ENGLISH]) == 0
    printed = capsys.readouterr().out
    assert f"{expected.perplexity_lower:.2f} to {expected.perplexity_upper:.2f}" in printed and "undecided" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert main([*flags, "--method=paper", *ENGLISH]) == 0 and "cubo (no guarantee)" in capsys.readouterr().out
    assert main([*flags, "--block_size=4", "Yes"]) == 1 and "blocks of 8" in capsys.readouterr().err
