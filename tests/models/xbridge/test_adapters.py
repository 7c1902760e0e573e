import pytest
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from hf_lmtools import XBridgeForConditionalGeneration
from hf_lmtools.training.xbridge.kept_states import KeptStates
from tests.hub.outputs import outputs
from tests.training.xbridge.helpers import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
DECODER = r"translator\.model\.decoder\..*(self_attn\.[qv]_proj|fc1)"
ADAPTERS = {
    "llm": (2, {"target_modules": r"llm\..*[qv]_proj", "modules_to_save": ["encoder_mapping"]}),
    "decoder": (3, {"target_modules": DECODER}),
    "cross-attention": (3, {"target_modules": r"cross_attention\..*[qv]_proj"}),
    "tied heads": (1, {"target_modules": r"(llm|translator)\.lm_head"}),
}


@pytest.fixture
def saved(backbones, tmp_path):
    """Saves a bridge whose LLM and translator both have tied heads."""
    llm = AutoModelForCausalLM.from_pretrained(backbones["gemma2"])
    assert llm.lm_head.weight is llm.model.embed_tokens.weight
    model, processor = backbones.bridge(llm="gemma2")
    model.save_pretrained(tmp_path / "bridge")
    return lambda: XBridgeForConditionalGeneration.from_pretrained(tmp_path / "bridge"), processor


@pytest.mark.parametrize("name", ADAPTERS)
def test_lora_trains_saves_reloads_and_merges(saved, tmp_path, name):
    (stage, settings), (load, processor) = ADAPTERS[name], saved
    model = get_peft_model(load(), LoraConfig(**settings))
    trainer = make_trainer(model, processor, tmp_path / "adapter", stage=stage, max_steps=2, learning_rate=0.3)
    trainer.train()
    trainer.save_model()
    expected = outputs(model.set_stage(1).eval(), processor)
    assert abs(expected["loss"] - outputs(load(), processor)["loss"]) > 0.01

    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    reloaded = [AutoModel.from_pretrained(tmp_path / folder) for folder in ("adapter", "merged")]
    for each in (*reloaded, PeftModel.from_pretrained(load(), tmp_path / "adapter"), merged):
        assert_close(outputs(each, processor), expected, **CLOSE)


def test_an_adapter_on_the_decoder_has_its_dropout_and_keeps_the_llms_states(saved, tmp_path, monkeypatch):
    (load, processor), fills, fill = saved, [], KeptStates.fill
    monkeypatch.setattr(KeptStates, "fill", lambda *args, **kwargs: fills.append(fill(*args, **kwargs)))
    model = get_peft_model(load(), LoraConfig(target_modules=DECODER, lora_dropout=0.5))
    make_trainer(model, processor, tmp_path, stage=3, max_steps=3).train()
    assert len(fills) == 1
    layer = model.translator.model.decoder.layers[0]
    assert layer.fc1.lora_dropout["default"].training and not layer.training
    assert not model.eval().translator.model.decoder.layers[0].fc1.lora_dropout["default"].training


def test_an_adapter_on_a_bridge_that_has_lost_a_weight_is_refused(backbones, tmp_path):
    backbones.bridge()[0].save_pretrained(tmp_path / "bridge")
    model = get_peft_model(AutoModel.from_pretrained(tmp_path / "bridge"), LoraConfig(target_modules=r"llm.*q_proj"))
    model.save_pretrained(tmp_path / "adapter")
    weights = load_file(tmp_path / "bridge/model.safetensors")
    del weights["encoder_mapping.boundary"]
    save_file(weights, tmp_path / "bridge/model.safetensors")
    with pytest.raises(ValueError, match="do not fit its config"):
        AutoModel.from_pretrained(tmp_path / "adapter")
