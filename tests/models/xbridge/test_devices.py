import bitsandbytes
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModel, BitsAndBytesConfig, pipeline

from tests.hub.outputs import outputs
from tests.tiny import batch_of, gradients

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def loss_and_saved_numbers(model, batch):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda each: each):
        return model(**batch).loss, sum(sizes)


@pytest.mark.parametrize(("llm", "stage"), [("llama", 2), ("bloom", 1), ("llama", 3)])
def test_activation_checkpointing_keeps_less_and_changes_no_gradient(backbones, llm, stage):
    model, processor = backbones.bridge(llm=llm)
    model.add_llm_lora(init_lora_weights=False).set_stage(stage).train()
    plain, kept = loss_and_saved_numbers(model, batch_of(processor))
    model.activation_checkpointing_enable()
    loss, fewer = loss_and_saved_numbers(model, batch_of(processor))
    assert fewer < 0.7 * kept
    assert_close(gradients(model, loss), gradients(model, plain))
    model.activation_checkpointing_disable()
    assert loss_and_saved_numbers(model, batch_of(processor))[1] == kept
    with pytest.raises(ValueError, match="use_reentrant"):
        model.activation_checkpointing_enable({"use_reentrant": True})


@pytest.mark.parametrize(("llm", "memory"), [("llama", "100KB"), ("gemma2", "20KB")], ids=["part", "all, tied"])
@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")
def test_an_llm_that_does_not_fit_is_offloaded(backbones, tmp_path, llm, memory):
    model, processor = backbones.bridge(llm=llm)
    model.add_llm_lora(init_lora_weights=False).save_pretrained(tmp_path / "bridge")
    options = {"device_map": "auto", "max_memory": {"cpu": memory}, "offload_folder": tmp_path / "offload"}
    spread = AutoModel.from_pretrained(tmp_path / "bridge", **options)
    assert "disk" in spread.hf_device_map.values() and spread.llm.model.norm.weight.is_meta
    assert_close(outputs(spread, processor), outputs(model, processor), **CLOSE)
    assert_close(*(gradients(each, each(**batch_of(processor)).loss) for each in (spread, model)), **CLOSE)
    request = {"src_lang": "de", "tgt_lang": "fr", "max_new_tokens": 3}
    answers = [
        pipeline("xbridge", model=each, processor=processor)("Es regnet.", **request) for each in (spread, model)
    ]
    assert answers[0] == answers[1]

    spread.save_pretrained(tmp_path / "again")
    assert not AutoModel.from_pretrained(tmp_path / "again").config.backbones["llm"]["bundled"]


def test_a_quantised_llm_trains_the_mappings_and_is_never_saved(backbones, tmp_path):
    quantised = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    model, processor = backbones.bridge(llm_kwargs=quantised)
    assert model.llm.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    plain = backbones.bridge()[0]
    for name, weight in model.llm.named_parameters():
        if weight.dtype == torch.uint8:
            plain.llm.get_parameter(name).data = bitsandbytes.functional.dequantize_4bit(weight, weight.quant_state)
    assert_close(*(gradients(each, each(**batch_of(processor)).loss) for each in (model, plain)), **CLOSE)
    model.add_llm_lora(init_lora_weights=False)
    model.eval().save_pretrained(tmp_path)
    assert_close(outputs(AutoModel.from_pretrained(tmp_path, **quantised), processor), outputs(model, processor))
    assert AutoModel.from_pretrained(tmp_path).llm.model.layers[0].mlp.up_proj.weight.is_floating_point()
    with pytest.raises(ValueError, match="other weights"):
        AutoModel.from_pretrained(tmp_path, llm=tuned_copy(backbones, tmp_path / "tuned"), **quantised)
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(tmp_path, bundle_backbones=True)
    with pytest.raises(ValueError, match="cannot be saved"):
        get_peft_model(model, LoraConfig(target_modules=r"llm\..*q_proj")).merge_and_unload().save_pretrained(tmp_path)


def tuned_copy(backbones, folder):
    llm = backbones.bridge()[0].llm
    llm.get_input_embeddings().weight.data *= 2
    llm.save_pretrained(folder)
    return folder
