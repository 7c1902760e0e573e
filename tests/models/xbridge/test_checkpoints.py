import dataclasses
import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoProcessor

from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor
from hf_lmtools.models.xbridge import backbones as backbones_module
from tests.tiny import TRANSLATORS, batch_of, trained

SETUPS = [
    *({"translator": name} for name in TRANSLATORS),
    {"llm": "gpt2", "encoder": "xlmr"},
    {"llm": "gemma3", "encoder": "mt5", "translator": None},
    {"llm": "qwen2", "encoder": "nllb", "translator": "t5"},
]


def saved_parts(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return {key.partition(".")[0] for key in file.keys()}  # noqa: SIM118


def assert_same_losses(first, second, processor):
    assert_close(dict(first(**batch_of(processor))), dict(second(**batch_of(processor))), atol=0, rtol=0)


@pytest.mark.parametrize("bundle", [False, True])
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_round_trip_through_the_auto_classes(backbones, tmp_path, setup, bundle):
    """This also checks that position tables do not load as uninitialised memory."""
    model, processor = backbones.bridge(**setup)
    model.save_pretrained(tmp_path, bundle_backbones=bundle)
    processor.save_pretrained(tmp_path)
    loaded, loaded_processor = AutoModel.from_pretrained(tmp_path), AutoProcessor.from_pretrained(tmp_path)

    assert ("llm" in saved_parts(tmp_path)) == bundle
    assert_close(batch_of(loaded_processor), batch_of(processor))
    assert_same_losses(loaded, model, processor)
    assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()), atol=0, rtol=0)
    assert {name for name, weight in loaded.named_parameters() if weight.requires_grad} == set(trained(model))
    assert not any(module.training for module in loaded.modules())


def test_a_checkpoint_holds_only_what_was_trained_and_names_the_rest(backbones, tmp_path):
    model, _ = backbones.bridge()
    model.save_pretrained(tmp_path)
    assert saved_parts(tmp_path) == {"encoder_mapping", "decoder_mapping", "cross_attention"}
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["backbones"]["llm"]["name"] == backbones["llama"]
    assert config["format_version"] == 1
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(ValueError, match="Upgrade hf-lmtools"):
        AutoModel.from_pretrained(tmp_path)


def test_a_hub_backbone_is_pinned_to_its_commit(backbones, tmp_path, monkeypatch):
    requests, load = [], backbones_module._load

    def fake_hub(role, name, dtype, unwrap, options):
        requests.extend([options["revision"]] * (name == "org/llm"))
        model, record = load(role, backbones["llama"] if name == "org/llm" else name, dtype, unwrap, options)
        return model, dataclasses.replace(record, name=name)

    monkeypatch.setattr(backbones_module, "_load", fake_hub)
    monkeypatch.setattr(backbones_module, "resolve_revision", lambda name, revision, **options: revision or "first")
    XBridgeForConditionalGeneration.from_backbones(backbones["nllb"], "org/llm").save_pretrained(tmp_path)
    monkeypatch.setattr(backbones_module, "resolve_revision", lambda name, revision, **options: revision or "second")
    AutoModel.from_pretrained(tmp_path)
    assert requests == ["first", "first"]


@pytest.mark.parametrize("bundle", [False, True])
def test_each_backbone_keeps_its_dtype(backbones, tmp_path, bundle, monkeypatch):
    monkeypatch.setattr(backbones_module, "fast_dtype", lambda: torch.bfloat16)
    model, processor = backbones.bridge(llm_kwargs={"dtype": torch.bfloat16})
    model.save_pretrained(tmp_path, bundle_backbones=bundle)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert (loaded.llm.dtype, loaded.translator.dtype) == (torch.bfloat16, torch.float32)
    assert_same_losses(loaded, model, processor)
    loaded = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert (loaded.translator.dtype, loaded.encoder_mapping.boundary.dtype) == (torch.bfloat16, torch.float32)
    assert_same_losses(loaded.set_stage(2), backbones.bridge(dtype=torch.bfloat16)[0].set_stage(2), processor)
    monkeypatch.setattr(backbones_module, "fast_dtype", lambda: torch.float32)
    assert AutoModel.from_pretrained(tmp_path).llm.dtype == torch.float32


def test_a_bundle_needs_nothing_else_and_stays_a_bundle(backbones, tmp_path):
    llm = shutil.copytree(backbones["llama"], tmp_path / "llm")
    model = XBridgeForConditionalGeneration.from_backbones(backbones["nllb"], llm)
    model.save_pretrained(tmp_path / "bundle", bundle_backbones=True)
    model.save_pretrained(tmp_path / "light")
    moved = llm.rename(tmp_path / "moved")

    AutoModel.from_pretrained(tmp_path / "bundle").save_pretrained(tmp_path / "again")
    assert {"llm", "translator"} <= saved_parts(tmp_path / "again")
    with pytest.raises(OSError, match="If it has moved, pass `llm=`"):
        AutoModel.from_pretrained(tmp_path / "light")
    AutoModel.from_pretrained(tmp_path / "light", llm=moved).save_pretrained(tmp_path / "light")
    assert AutoModel.from_pretrained(tmp_path / "light").config.backbones["llm"]["name"] == str(moved)


def test_a_merged_lora_is_saved_and_an_unmerged_one_refused(backbones, tmp_path):
    model, processor = backbones.bridge()
    before = model(**batch_of(processor)).loss
    adapted = get_peft_model(model, LoraConfig(target_modules=r"llm\..*q_proj", init_lora_weights=False))
    with pytest.raises(ValueError, match="unmerged PEFT adapter"):
        model.save_pretrained(tmp_path)
    merged = adapted.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert saved_parts(tmp_path) & {"llm", "translator"} == {"llm"}
    assert merged(**batch_of(processor)).loss != before
    assert_same_losses(AutoModel.from_pretrained(tmp_path), merged, processor)


def test_an_unfrozen_backbone_is_saved(backbones, tmp_path):
    model, _ = backbones.bridge()
    model.translator.model.decoder.layer_norm.requires_grad_()
    model.save_pretrained(tmp_path)
    assert saved_parts(tmp_path) & {"llm", "translator"} == {"translator"}


@pytest.mark.parametrize("change", ["none", "weights", "no name"])
def test_a_live_backbone_is_saved_unless_its_name_brings_it_back(backbones, tmp_path, change):
    llm = AutoModelForCausalLM.from_pretrained(backbones["llama"])
    if change == "weights":
        llm.model.norm.weight.data[3] += 0.5
    if change == "no name":
        llm.name_or_path = ""
    model = XBridgeForConditionalGeneration.from_backbones(backbones["nllb"], llm, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    assert ("llm" in saved_parts(tmp_path)) == (change != "none")
    assert_same_losses(AutoModel.from_pretrained(tmp_path), model, backbones.bridge()[1])


def test_backbones_that_do_not_fit_are_refused(backbones, tmp_path):
    backbones.bridge()[0].save_pretrained(tmp_path / "bridge")
    with pytest.raises(ValueError, match=r"is a gpt2 model.*trained with a llama model.*`llm=`"):
        AutoModel.from_pretrained(tmp_path / "bridge", llm=backbones["gpt2"])
    with pytest.raises(ValueError, match="without a separate encoder"):
        AutoModel.from_pretrained(tmp_path / "bridge", encoder=backbones["xlmr"])
    tuned = AutoModelForCausalLM.from_pretrained(backbones["llama"])
    tuned.lm_head.weight.data *= 2
    tuned.save_pretrained(tmp_path / "tuned")
    with pytest.raises(ValueError, match=r"other weights.*check_weights=False"):
        AutoModel.from_pretrained(tmp_path / "bridge", llm=tmp_path / "tuned")
    loaded = AutoModel.from_pretrained(tmp_path / "bridge", llm=tmp_path / "tuned", check_weights=False)
    assert torch.equal(loaded.llm.lm_head.weight, tuned.lm_head.weight)


def test_weights_missing_from_a_checkpoint_are_an_error(backbones, tmp_path):
    backbones.bridge(decoder_reads_tokens=False)[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"decoder_mapping\.token"):
        AutoModel.from_pretrained(tmp_path, decoder_reads_tokens=True)


@pytest.mark.parametrize("bundle", [False, True])
def test_an_untied_t5_head_survives_tying(backbones, tmp_path, bundle):
    head = AutoModelForSeq2SeqLM.from_pretrained(backbones["madlad"]).lm_head.weight
    model, _ = backbones.bridge("madlad")
    model.save_pretrained(tmp_path, bundle_backbones=bundle)
    for bridge in (model, AutoModel.from_pretrained(tmp_path)):
        bridge.tie_weights()
        bridge.translator.tie_weights()
        assert torch.equal(bridge.translator.lm_head.weight, head)
        assert not torch.equal(head, bridge.translator.shared.weight)


def test_a_missing_translator_tokenizer_is_not_replaced_by_the_llms(backbones, tmp_path):
    backbones.bridge()[1].save_pretrained(tmp_path)
    shutil.rmtree(tmp_path / "translator_tokenizer")
    with pytest.raises(OSError, match="translator_tokenizer"):
        XBridgeProcessor.from_pretrained(tmp_path)
