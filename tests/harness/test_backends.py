"""Runs local tasks through lm-evaluation-harness itself."""

import json
import math
import runpy
import sys
from functools import partialmethod

import datasets
import pytest
import torch
from transformers import pipeline

from hf_lmtools import convert_checkpoint, log_likelihood
from tests.convert.test_bridge import BACKBONES, EXPECTED, LANGUAGES, RELEASED
from tests.models.foreign.helpers import FIXTURES

lm_eval = pytest.importorskip("lm_eval", reason="needs the extra hf-lmtools[harness]")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.registry import get_model  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from hf_lmtools.harness import TubeLM, XBridgeLM  # noqa: E402

SDAR, DREAM = str(FIXTURES / "sdar"), str(FIXTURES / "dream")
QUESTIONS = [
    {"text": "the cat", "choices": ["ate", "sat down"], "label": 0},
    {"text": "a dog that barks is longer than the context of this model", "choices": ["no.", "yes."], "label": 1},
]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
ROLLING = {"output_type": "loglikelihood_rolling", "doc_to_target": "text"}


@pytest.fixture
def task(tmp_path, monkeypatch):
    """Writes a task's files, and returns the path of its config."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it runs pip, which takes seconds
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))

    def write(name, rows, metric, **config):
        (data := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config |= {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        config |= {"test_split": "test", "doc_to_text": "text", "metric_list": [{"metric": metric}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(config))
        return str(tmp_path / f"{name}.yaml")

    return write


def requests(*rows):
    return [Instance("loglikelihood", {}, row, 0) for row in rows]


def test_choices_and_perplexity_are_those_of_log_likelihood(task):
    tasks = [task("choice", QUESTIONS, "acc", **CHOICE), task("rolling", QUESTIONS, "bits_per_byte", **ROLLING)]
    found = lm_eval.simple_evaluate("tube", f"pretrained={SDAR},steps=2", tasks, bootstrap_iters=0, device="cuda:0")
    for row, sample in zip(QUESTIONS, found["samples"]["choice"], strict=True):
        wanted = log_likelihood(SDAR, [f" {each}" for each in row["choices"]], prompts=row["text"], steps=2).texts
        assert [value for value, _ in sample["filtered_resps"]] == pytest.approx([e.lower for e in wanted], abs=1e-3)
    wanted = log_likelihood(SDAR, [row["text"] for row in QUESTIONS], steps=2)
    assert found["results"]["rolling"]["bits_per_byte,none"] == pytest.approx(wanted.bits_per_byte_upper, rel=1e-4)
    assert found["config"]["loglikelihood_rolling"]["signature"] == wanted.signature


def test_the_command_runs_a_task(task, monkeypatch, capsys, tmp_path):
    task("choice", QUESTIONS[:1], "acc", **CHOICE)
    flags = ["--model_args", f"pretrained={DREAM},block_size=4", "--tasks", "choice", "--include_path", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["harness", "run", "--model", "tube", *flags])
    monkeypatch.setattr("lm_eval.utils.setup_logging", lambda *args, **options: None)
    runpy.run_module("hf_lmtools.harness", run_name="__main__")
    right, wrong = log_likelihood(DREAM, [" ate", " sat down"], prompts="the cat", block_size=4).texts
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("|choice"))
    assert float(row.split("|")[7]) == (right.lower > wrong.lower)
    assert get_model("dummy")  # the harness's own backends are still there


def test_the_bound_is_chosen_and_a_contexts_last_space_is_scored():
    options = {"budget": 48, "method": "orders", "progress": False}
    wanted = log_likelihood(DREAM, [" sat on a mat"], prompts="the cat", **options)
    assert wanted.elbo < wanted.lower < wanted.upper
    for bound in ("lower", "upper", "elbo"):
        model = TubeLM(DREAM, bound=bound, device="cpu", **options)
        assert model.loglikelihood(requests(("the cat ", "sat on a mat"))) == [(getattr(wanted, bound), False)]


def test_a_continuation_is_greedy_if_the_model_would_write_it():
    model = TubeLM(SDAR, device="cpu", progress=False)
    ids = torch.tensor([[*model.tokenizer("dog").input_ids, model.model.config.mask_token_id]])
    best, second = model.tokenizer.batch_decode(model.model(ids).logits[0, -1].topk(2).indices[:, None])
    (log_p, is_greedy), (_, other_is_greedy) = model.loglikelihood(requests(("dog", best), ("dog", second)))
    assert is_greedy and not other_is_greedy
    assert math.exp(log_p) == pytest.approx(model.model(ids).logits[0, -1].softmax(-1).max().item(), rel=1e-4)


def test_a_bridge_generates_until_a_stop_string(task, tmp_path):
    folder, texts = (
        str(convert_checkpoint(FIXTURES / RELEASED, tmp_path / "out", **BACKBONES)),
        EXPECTED["rows"]["text"],
    )
    whole = [each["generated_text"] for each in pipeline("xbridge", folder)(texts, **LANGUAGES, max_new_tokens=5)]
    stop = whole[0][-1]
    config = {"output_type": "generate_until", "doc_to_target": "text"}
    config["generation_kwargs"] = {"until": [stop], "max_gen_toks": 5, "tgt_lang": "fr", "temperature": 0.0}
    tasks = [task("answers", [{"text": text} for text in texts], "exact_match", **config)]
    found = lm_eval.simple_evaluate("xbridge", f"pretrained={folder},src_lang=de", tasks, batch_size=2, device="cpu")
    answers = [sample["filtered_resps"][0] for sample in found["samples"]["answers"]]
    assert answers == [text.partition(stop)[0] for text in whole] and any(answers)
    with pytest.raises(NotImplementedError, match="no likelihood"):
        XBridgeLM(folder).loglikelihood_rolling([])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bound": "mean"}, "`bound` is 'mean'"), ({"mc_num": 8}, "mc_num"), ({"batch_size": "0"}, "at least 1")],
)
def test_wrong_options_are_refused_before_the_model_loads(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        TubeLM(tmp_path, **options)
