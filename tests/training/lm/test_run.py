import json
import sys
from pathlib import Path

import pytest
import study_ptb
import study_tube
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, pipeline

from examples import accelerate_lm
from hf_lmtools import LMRecipe, LMTrainer, train_lm
from hf_lmtools_command import main
from tests.models.lmtools.helpers import OBJECTIVES
from tests.tiny import ENGLISH, weights
from tests.training.helpers import interrupt_at, run_on_two_processes

CONFIGS = Path(__file__).parents[3] / "configs/lm"
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL_FLAGS = [f"--model.{name}={value}" for name, value in SMALL.items()]
SMALL_FLAGS += ["--sequence_length=16", "--batch_size=4", "--max_steps=3", "--json"]


def make_recipe(folder, **options):
    small = {"tokenizer": "word", "model": SMALL | {"block_size": 4}, "sequence_length": 16, "batch_size": 8}
    small |= {"max_steps": 120, "learning_rate": 0.02, "training": {"disable_tqdm": True, "use_cpu": True}}
    return LMRecipe(str(folder), **{"data": ENGLISH * 20} | small | options)


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(ENGLISH * 20))
    return tmp_path / "text.txt"


def test_a_causal_model_completes_what_it_learned(tmp_path):
    assert train_lm(make_recipe(tmp_path)).scores["perplexity"] < 2.5
    answers = pipeline("text-generation", model=tmp_path, batch_size=2)(["The girl", "We"], do_sample=False)
    assert [answer[0]["generated_text"] for answer in answers] == [ENGLISH[3], ENGLISH[5]]


@pytest.mark.parametrize("objective", ["masked", "block_diffusion"])
def test_a_denoiser_fills_masks_gives_features_and_learns_to_classify(tmp_path, objective, caplog):
    steps = 200 if objective == "masked" else 500  # An MDLM's rows are mostly end tokens here.
    train_lm(make_recipe(tmp_path, objective=objective, max_steps=steps, model=SMALL | {"mask_probability": 0.3}))
    assert pipeline("fill-mask", model=tmp_path)("We eat <mask> and cheese.")[0]["token_str"] == " bread"
    assert pipeline("feature-extraction", model=tmp_path)("A dog runs.", return_tensors=True).shape == (1, 3, 32)
    assert "not supported" not in caplog.text

    model, tokenizer = (each.from_pretrained(tmp_path) for each in (AutoModelForSequenceClassification, AutoTokenizer))
    rows = [{**tokenizer(text), "label": index % 2} for index, text in enumerate(ENGLISH)]
    args = TrainingArguments(tmp_path / "tuned", max_steps=25, learning_rate=0.005, use_cpu=True, save_strategy="no")
    trainer = Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    found = pipeline("text-classification", model=args.output_dir, batch_size=4)(ENGLISH)
    assert [answer["label"] for answer in found] == ["LABEL_0", "LABEL_1"] * 4


def test_a_diffusion_model_ends_its_texts_inside_a_block(tmp_path):
    result = train_lm(make_recipe(tmp_path, objective="block_diffusion", max_steps=250))
    torch.manual_seed(0)
    texts = result.tokenizer.batch_decode(result.model.generate(num_return_sequences=40), skip_special_tokens=True)
    assert {"It rains.", "Yes", ENGLISH[5]} <= {text.strip() for text in texts}


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_resumed_run_ends_on_the_same_weights(tmp_path, monkeypatch, objective):
    options = {"objective": objective, "max_steps": 9, "device_batch_size": 4, "tokenizer": "bpe", "vocab_size": 300}
    options |= {"model": SMALL | {"dropout": 0.1}, "training": {"save_steps": 2, "use_cpu": True}}
    expected = train_lm(make_recipe(tmp_path / "whole", **options))
    calls = interrupt_at(monkeypatch, LMTrainer, 12)
    with pytest.raises(KeyboardInterrupt):
        train_lm(make_recipe(tmp_path / "cut", **options))
    with pytest.raises(ValueError, match=r"whose data.* differed"):
        train_lm(make_recipe(tmp_path / "cut", **options, data=ENGLISH[::-1] * 20))
    resumed = train_lm(make_recipe(tmp_path / "cut", **options))
    assert_close(weights(resumed.model), weights(expected.model), atol=0, rtol=0)
    assert resumed.scores == expected.scores and len(calls) == 12 + 10
    with pytest.raises(FileExistsError, match="already holds a model"):
        train_lm(make_recipe(tmp_path / "cut", **options))


@pytest.mark.slow
def test_a_dataloader_worker_gives_the_same_weights(tmp_path):
    """Workers start by forkserver or spawn, so the packed text must be picklable."""
    trainings = ({"use_cpu": True, "dataloader_num_workers": workers} for workers in (0, 1))
    recipes = (make_recipe(tmp_path, max_steps=2, training=training, overwrite=True) for training in trainings)
    assert_close(*(weights(train_lm(recipe).model) for recipe in recipes), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {"width": 8}}, "no option 'width'"),
        ({"model": {"vocab_size": 8}}, "its tokenizer decide"),
        ({"training": {"lr": 1}}, "no option 'lr'"),
        ({"objective": "mlm"}, "Use one of"),
        ({"objective": "block_diffusion", "sequence_length": 18}, "multiple of `block_size`, 4"),
        ({"model": {"position_embedding_type": "learned", "max_position_embeddings": 8}}, "has learned 8"),
        ({"epochs": 0}, "above 0"),
        ({"data": ["", " "]}, "holds no text"),
        ({"document": "page"}, "Use one of"),
        ({"tokenizer": "bpe", "vocab_size": 100}, "at least 259"),
    ],
    ids=str,
)
def test_a_bad_recipe_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train_lm(make_recipe(tmp_path / "out", **options))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_recipe_trains(backbones, tmp_path, text_file, capsys, config):
    flags = [f"--config={config}", f"--data={text_file}", f"--output_dir={tmp_path}/out", *SMALL_FLAGS]
    flags += [f"--tokenizer={backbones['gpt2']}"] if "gpt2" in config.name else []
    assert main(["train", "lm", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["validation"]["perplexity"] > 1
    saved = json.loads((tmp_path / "out/config.json").read_text())
    assert saved["use_cache"] and saved["block_size"] == (8 if "diffusion" in config.name else None)


@pytest.mark.slow
def test_the_command_trains_on_two_processes(tmp_path, text_file):
    flags = [f"--data={text_file}", f"--output_dir={tmp_path}/out", "--objective=masked", "--training.use_cpu=true"]
    printed = run_on_two_processes(
        "--no-python", Path(sys.executable).with_name("hf-lmtools"), "train", "lm", *flags, *SMALL_FLAGS
    )
    assert json.loads(printed)["validation"]["loss"] > 0 and not (tmp_path / "out/unfinished").exists()


def test_the_accelerate_example_learns(tmp_path, text_file):
    accelerate_lm.main([f"--data={text_file}", f"--output_dir={tmp_path}", "--steps=60", "--sequence_length=16"])
    assert pipeline("text-generation", model=tmp_path)("The girl", do_sample=False)[0]["generated_text"] == ENGLISH[3]


@pytest.fixture
def tiny_ptb(tmp_path, text_file, monkeypatch):
    for name in ("train", "valid", "test"):
        (tmp_path / f"ptb.{name}.txt").write_text(text_file.read_text())
    monkeypatch.setattr(
        study_ptb, "RECIPE", study_ptb.RECIPE | {"model": SMALL, "batch_size": 4, "sequence_length": 16}
    )


@pytest.mark.parametrize(("study", "rows"), [("variants", 6), ("race", 2)])
def test_the_study_writes_its_table(tmp_path, tiny_ptb, monkeypatch, study, rows):
    monkeypatch.setattr(study_ptb, "SIZES", {"cpu": {"max_steps": 2}})
    monkeypatch.setattr(study_ptb, "SEEDS", (0, 1))
    study_ptb.main([study, f"--ptb={tmp_path}", f"--output_dir={tmp_path}", "--size=cpu"])
    assert len((tmp_path / f"{study}.md").read_text().splitlines()) == 2 + rows
    assert (tmp_path / "variants.png").exists() == (study == "variants")


def test_the_likelihood_study_puts_each_bracket_near_the_exact_value(tmp_path, tiny_ptb, monkeypatch):
    monkeypatch.setattr(study_tube, "SIZES", {"cpu": {"recipe": {"max_steps": 5}, "passages": 2, "samples": 4}})
    monkeypatch.setattr(study_tube, "BLOCK_SIZES", (2, 4))
    study_tube.main(["paper", f"--data={tmp_path}", f"--output_dir={tmp_path}", "--size=cpu"])
    table = json.loads((tmp_path / "paper.json").read_text())[1]
    assert table["leave one out"]["T = 2"][:2] == pytest.approx([table["default"]["T = 2"]] * 2, rel=0.02)
    assert (tmp_path / "paper.png").exists()
