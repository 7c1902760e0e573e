"""A tiny checkpoint of the XBridge authors' against what their code computed: see fixtures/foreign/README.md."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor, pipeline

from hf_lmtools import convert_checkpoint
from hf_lmtools.models.common.padding import unflatten
from hf_lmtools.models.xbridge.translators import with_cross_attention
from hf_lmtools_command import main
from tests.models.foreign.helpers import FIXTURES, changed, expected, without

RELEASED = "xbridge/released"
BACKBONES = {"translator": str(FIXTURES / "xbridge/nllb"), "llm": str(FIXTURES / "xbridge/llama")}
EXPECTED = json.loads((FIXTURES / "xbridge/expected.json").read_text())
LANGUAGES = {"src_lang": "de", "tgt_lang": "fr"}
LIMITS = {"max_new_tokens": 12, "decoder_kwargs": {"max_new_tokens": 11}}  # the authors' 12 include the language


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return convert_checkpoint(FIXTURES / RELEASED, tmp_path_factory.mktemp("bridge"), **BACKBONES)


@pytest.fixture(scope="module")
def bridge(folder):
    return AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("task", EXPECTED["tasks"])
def test_the_losses_and_greedy_outputs_are_the_authors(bridge, task):
    (model, processor), wanted = bridge, EXPECTED["tasks"][task]
    batch = processor(**EXPECTED["rows"], **LANGUAGES, task=task)
    losses = model.set_stage(1)(**batch)
    differences = {name: abs(loss.item() - wanted[name]) for name, loss in losses.items()}
    print(f"xbridge, {task}:", ", ".join(f"{name} differs by {each:.1e}" for name, each in differences.items()))
    assert len(differences) == 4 and max(differences.values()) < 1e-4

    output = model.generate(**batch, **LIMITS, return_dict_in_generate=True)
    english = [ids[mask].tolist() for ids, mask in zip(output.english_sequences, output.english_mask, strict=True)]
    assert english == wanted["english_ids"] and output.sequences.tolist() == wanted["ids"]


@torch.no_grad()
def test_the_logits_are_the_authors(bridge):
    model, processor = bridge
    batch = processor(**EXPECTED["rows"], **LANGUAGES)
    is_answer = batch.labels >= 0
    llm_logits = [model(**batch, skip_logits=False).logits[is_answer]]
    memory = unflatten(model.map_states(model.answer_states(**batch), batch.labels[is_answer]), is_answer)
    labels = torch.cat([batch.tgt_lang_ids[:, 0], batch.target_ids], dim=1)
    decoded = with_cross_attention(model.translator, model.cross_attention)(
        encoder_outputs=(memory,), attention_mask=is_answer, labels=labels
    )
    for name, logits in {"llm": torch.cat(llm_logits), "decoder": decoded.logits[labels >= 0]}.items():
        difference = (logits - expected("xbridge")[f"answer_{name}_logits"]).abs().max()
        print(f"xbridge: the {name}'s logits differ by {difference:.1e}")
        assert difference < 1e-4


def test_the_pipeline_answers_as_the_authors_do_and_the_backbones_are_gone(folder):
    answers = pipeline("xbridge", model=str(folder))(EXPECTED["rows"]["text"], **LANGUAGES, **LIMITS, repair=False)
    assert [answer["generated_text"] for answer in answers] == EXPECTED["tasks"]["answer"]["texts"]
    parts = {name.partition(".")[0] for name in load_file(folder / "model.safetensors")}
    assert parts == {"encoder_mapping", "decoder_mapping", "cross_attention"}


def test_a_control_token_in_a_joined_text_stays_text(bridge):
    processor = bridge[1]
    assert processor.end_id not in processor(f"Wo ist {processor.end_token}?", "de").prompt_ids


def test_a_bf16_llm_halves_the_file_and_stage_1_translates(tmp_path, capsys):
    def rounded(weights):
        return {name: each.bfloat16().float() for name, each in weights.items()}

    llm = changed("xbridge/llama", tmp_path / "llm", rounded, torch_dtype="bfloat16")
    source = changed(RELEASED, tmp_path, rounded, freeze_mapping_enc2llm=False)
    flags = [f"--translator={BACKBONES['translator']}", f"--llm={llm}", f"--output_dir={tmp_path}/out"]
    assert main(["convert", source, *flags]) == 0 and capsys.readouterr().out == f"{tmp_path}/out\n"
    weights = load_file(tmp_path / "out/model.safetensors")
    assert {each.dtype for each in weights.values()} == {torch.bfloat16}
    assert not any(name.startswith(("llm.", "translator.")) for name in weights)
    loaded = pipeline("xbridge", model=f"{tmp_path}/out")
    assert (loaded.processor.task, loaded.model.config.stage) == ("translate", 1)


def nudged(part):
    return lambda weights: {name: each + 1e-6 * (part in name) for name, each in weights.items()}


@pytest.mark.parametrize(
    ("tensors", "fields", "options", "message"),
    [
        (nudged("model_llm.model.layers.2.mlp.up_proj"), {}, {}, "up_proj.weight' in .* differs.*Pass as `llm`"),
        (nudged("decoder.layers.1.fc2.bias"), {}, {}, "fc2.bias' in .* differs.*Pass as `translator`"),
        (without("model_llm.lm_head"), {}, {}, "lacks the tensor 'model_llm.lm_head.weight'"),
        (without("mapping_llm2dec.layers.1.linear2.bias"), {}, {}, "lacks the tensor"),
        (without("layers.1.encoder_attn_layer_norm"), {}, {}, "lacks the tensor"),
        (lambda all: all | {"mapping_enc2llm.layers.1.linear1.bias": torch.ones(2)}, {}, {}, "unknown tensor"),
        (None, {"hidden_act": "gelu"}, {}, "`hidden_act` = 'gelu'"),
        (None, {"ot_lambda": ...}, {}, "lacks 'ot_lambda'"),
        (None, {"llm_eos_token_id": 128001}, {}, "lacks the bridge's start and end ids"),
        (None, {}, {"llm": None}, "'nllb-200-distilled-1.3B' and 'llama3-8B'. Pass their ids"),
        (None, {}, {"task": "sing"}, "Unknown task 'sing'"),
        (None, {}, {"block_size": 4}, "`block_size` is 4, but .* is a bridge"),
    ],
)
def test_a_checkpoint_that_does_not_fit_leaves_nothing_behind(tensors, fields, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        convert_checkpoint(changed(RELEASED, tmp_path, tensors, **fields), tmp_path / "out", **BACKBONES | options)
    assert not (tmp_path / "out").exists()
