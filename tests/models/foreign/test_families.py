"""Each family against what its authors' own code computed: see fixtures/foreign/README.md."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from hf_lmtools import convert_checkpoint, log_likelihood
from hf_lmtools.likelihood.denoisers import block_attention_mask
from hf_lmtools.models.foreign.checkpoint import ForeignCheckpoint
from hf_lmtools.models.foreign.conventions import NO_OVERRIDES
from hf_lmtools_command import main
from tests.models.foreign.helpers import CASES, FIXTURES, changed, dit_tokenizer, expected, needed, without

TEXT = "the cat ate?\nno."


def score(model, name, **options):
    text = expected(name)["text"][None]
    return log_likelihood(model, text[:, 3:], prompts=text[:, :3], **{"block_size": 4} | options)


@pytest.mark.parametrize(("name", "attention", "overrides"), CASES)
def test_the_logits_and_the_likelihood_are_the_authors(name, attention, overrides, tmp_path):
    wanted, overrides = expected(name), overrides | needed(name)
    folder = convert_checkpoint(FIXTURES / name, tmp_path / "out", **overrides)
    auto_class = AutoModelForMaskedLM if "bert" in name else AutoModelForCausalLM
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, trust_remote_code=False)
    assert not any(report.values())
    assert not any("auto_map" in file.read_text() for file in folder.glob("*config.json"))

    ids = wanted["input_ids"]
    logits = model(ids, attention_mask=block_attention_mask(ids, 4) if attention == "block" else None).logits
    difference = (logits - wanted[f"{attention}_logits"]).abs().max()
    print(f"{name}, {attention} attention: logits differ by {difference:.1e}")
    assert difference < 1e-4
    for result in (score(FIXTURES / name, name, **overrides), score(folder, name), score(model, name)):
        assert result.exact and result.lower == pytest.approx(wanted[f"{attention}_log_likelihood"].item(), abs=1e-4)
    if "token_ids" in wanted:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        assert tokenizer(TEXT, add_special_tokens=False).input_ids == wanted["token_ids"].tolist()


@pytest.mark.parametrize(
    ("name", "options", "notes"),
    [
        ("llada", {"block_size": 4}, ["frame:[]", "mask:36|mask_logit:kept"]),
        ("dream", {"block_size": 4}, ["frame:[34]", "logits:shifted"]),
        ("sdar", {}, ["frame:[]", "block:4"]),
        ("sdar", {"keep_mask_logit": False}, ["mask_logit:removed"]),
        ("dllm-modernbert", {"block_size": 4}, ["frame:[34, 35]", "mask_logit:kept"]),
        ("dllm-qwen3", {"attention": "full", "block_size": 4, "shift_logits": True}, ["frame:[34]", "logits:shifted"]),
    ],
)
def test_a_string_gets_the_checkpoints_tokenizer_and_frame(name, options, notes, capsys):
    flags = [f"--{key}={str(value).lower()}" for key, value in options.items()]
    assert main(["eval", "likelihood", f"--model={FIXTURES / name}", *flags, "--json", TEXT]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["num_tokens"] == len(expected(name)["token_ids"])
    assert all(note in result["signature"] for note in notes), result["signature"]


@pytest.mark.parametrize("name", ["mdlm", "bd3lm", "dream", "sdar", "dllm-modernbert"])
def test_short_and_overlong_texts_score_alike_together_and_alone(name):
    texts, options = [[5], list(range(7)), list(range(30)) + list(range(11))], {"block_size": 4, **needed(name)}
    together = log_likelihood(FIXTURES / name, texts, **options)
    alone = [log_likelihood(FIXTURES / name, [text], batch_size=1, **options).lower for text in texts]
    assert [text.lower for text in together.texts] == pytest.approx(alone, abs=1e-3) and together.num_tokens == 49


def test_a_model_on_its_authors_class_is_refused():
    model = torch.nn.Identity()
    model.config = SimpleNamespace(model_type="Dream")
    with pytest.raises(ValueError, match="Pass its id or folder"):
        log_likelihood(model, [[1, 2]], mask_token_id=3)


def test_a_dit_of_gpt2s_size_implies_its_tokenizer_and_mask(tmp_path, monkeypatch):
    checkpoint = ForeignCheckpoint.find(changed("bd3lm", tmp_path, vocab_size=50258))
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda name: f"the tokenizer of {name}")
    assert checkpoint.conventions(NO_OVERRIDES).mask_token_id == 50257
    assert checkpoint.tokenizer() == "the tokenizer of openai-community/gpt2"


def test_a_dits_one_id_beyond_its_tokenizer_is_the_mask():
    wanted = expected("bd3lm")["block_log_likelihood"].item()
    assert score(FIXTURES / "bd3lm", "bd3lm", tokenizer=dit_tokenizer()).lower == pytest.approx(wanted, abs=1e-4)


def test_a_dit_starts_a_string_with_its_start_token():
    tokenizer = dit_tokenizer()
    ids = tokenizer("a cat").input_ids
    wanted = log_likelihood(FIXTURES / "bd3lm", [ids], tokenizer, prompts=[[tokenizer.eos_token_id]])
    assert log_likelihood(FIXTURES / "bd3lm", "a cat", tokenizer).lower == wanted.lower


def test_a_bd3lm_of_one_block_sees_the_whole_text(tmp_path):
    folder = changed("mdlm", tmp_path, model_type="bd3lm", block_size=16)
    wanted = expected("mdlm")["full_log_likelihood"].item()
    assert score(folder, "mdlm", **needed("mdlm")).lower == pytest.approx(wanted, abs=1e-4)


def test_bf16_weights_stay_so_when_converted_and_are_scored_in_fp32(tmp_path):
    halved = changed("sdar", tmp_path, lambda all: {k: v.bfloat16() for k, v in all.items()}, torch_dtype="bfloat16")
    folder = convert_checkpoint(halved, tmp_path / "out")
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
    assert score(folder, "sdar").lower == score(halved, "sdar").lower != score(FIXTURES / "sdar", "sdar").lower


@pytest.mark.parametrize("name", ["bd3lm", "llada", "dream", "dllm-modernbert"])
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (without(".1."), "lacks the tensor"),
        (lambda all: all | {"extra.bias": torch.ones(2)}, "unknown tensor 'extra.bias'"),
        (lambda all: {name: tensor[None] for name, tensor in all.items()}, "has the shape"),
        (lambda all: {name: tensor.to(torch.int8) for name, tensor in all.items()}, "quantised"),
    ],
)
def test_tensors_that_do_not_fit_are_errors(name, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        score(changed(name, tmp_path, tensors), name, **needed(name))


@pytest.mark.parametrize(
    ("name", "fields", "options", "message"),
    [
        ("bd3lm", {}, {"block_size": 8}, "`block_size` is 8, but this model attends in blocks of 4"),
        ("sdar", {}, {"block_size": 2}, "attends in blocks of 4"),
        ("sdar", {"block_size": ...}, {}, "does not say how long its blocks are"),
        ("sdar", {}, {"attention": "full"}, "this model's is 'block'"),
        ("sdar", {"use_sliding_window": True}, {}, "architecture is not supported"),
        ("dllm-qwen3", {}, {}, "does not say how it attends"),
        ("dllm-qwen3", {}, {"attention": "causal"}, "Use 'full' or 'block'"),
        ("dllm-qwen3", {}, {"attention": "block", "block_size": 4, "shift_logits": True}, "Drop `shift_logits`"),
        ("dream", {}, {"shift_logits": False}, "this model's is True"),
        ("llada", {}, {"mask_token_id": 5}, "this model's is 36"),
        ("llada", {"alibi": True}, {}, "`alibi` = True"),
        ("llada", {"d_model": ...}, {}, "lacks 'd_model'"),
        ("mdlm", {}, {}, "needs its mask token"),
        ("mdlm", {"time_conditioning": True}, {}, "takes the time as input"),
        ("llada", {"model_type": "diffusion_gemma"}, {}, "not a masked model"),
        ("llada", {"model_type": "llada2_moe"}, {}, "mixture of experts"),
        ("xbridge/released", {}, {}, "it is a bridge"),
    ],
)
def test_refusals_come_before_any_weight_is_read(name, fields, options, message, tmp_path):
    folder = changed(name, tmp_path, **fields)
    for shard in tmp_path.glob("*/model*"):
        shard.unlink()
    with pytest.raises(ValueError, match=message):
        log_likelihood(folder, [[1, 2, 3]], **options)


def test_damaged_and_pickled_weights_are_errors(tmp_path):
    weights = tmp_path / changed("dream", tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(OSError, match="is damaged"):
        score(weights.parent, "dream")
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(OSError, match="pickles are not read"):
        score(weights.parent, "dream")


def test_a_converted_checkpoint_keeps_its_block_size(tmp_path):
    folder = convert_checkpoint(FIXTURES / "dllm-qwen2", tmp_path, attention="block", block_size=4)
    with pytest.raises(ValueError, match="attends in blocks of 4"):
        score(folder, "dllm-qwen2", block_size=8)
