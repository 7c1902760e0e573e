import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)

from hf_lmtools import LMToolsForBlockDiffusion, LMToolsForCausalLM, LMToolsForMaskedLM
from hf_lmtools.models.lmtools.modeling_lmtools import model_for
from tests.models.lmtools.helpers import HEADS, OBJECTIVES, POSITIONS, make_config, make_model, random_ids
from tests.tiny import weights

AUTO = {"causal": AutoModelForCausalLM, "masked": AutoModelForMaskedLM, "block_diffusion": AutoModelForMaskedLM}


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("head", HEADS)
def test_every_combination_trains_saves_and_reloads(tmp_path, objective, positions, head):
    model, ids = AUTO[objective].from_config(make_config(objective, positions, head)), torch.arange(1, 13)[None]
    before, rows = weights(model), [{"input_ids": ids[0], "labels": ids[0]}] * 8
    options = {"max_steps": 12, "learning_rate": 0.02, "logging_steps": 4, "use_cpu": True, "disable_tqdm": True}
    trainer = Trainer(model, TrainingArguments(tmp_path, save_strategy="no", **options), train_dataset=rows)
    trainer.train()
    assert trainer.state.log_history[2]["loss"] < trainer.state.log_history[0]["loss"]
    assert all(not torch.equal(weight, before[name]) for name, weight in weights(model).items())

    trainer.save_model()
    loaded, report = AUTO[objective].from_pretrained(tmp_path, output_loading_info=True)
    assert type(loaded) is type(model) and not any(report.values())
    assert torch.equal(loaded(ids).logits, model.eval()(ids).logits)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (head != "untied")
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(ids)[0], model.model(ids)[0])
    assert torch.equal(AutoModelForSequenceClassification.from_pretrained(tmp_path).model(ids)[0], model.model(ids)[0])


@pytest.mark.parametrize(
    ("saved", "loader", "wanted"),
    [
        ("masked", AutoModelForCausalLM, "causal"),
        ("block_diffusion", LMToolsForCausalLM, "causal"),
        ("causal", AutoModelForMaskedLM, "masked"),
        ("block_diffusion", LMToolsForMaskedLM, "masked"),
        ("masked", LMToolsForBlockDiffusion, "block_diffusion"),
    ],
)
def test_another_objective_must_be_asked_for(tmp_path, saved, loader, wanted):
    make_model(saved).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"pass `objective='{wanted}'`"):
        loader.from_pretrained(tmp_path)
    ids = random_ids(1, 9)
    for converted in (loader, AUTO[wanted]):
        assert_close(converted.from_pretrained(tmp_path, objective=wanted)(ids).logits, make_model(wanted)(ids).logits)


def test_a_model_that_does_not_fit_is_offloaded(tmp_path):
    model, ids = make_model(head="corrected"), random_ids(1, 9)
    model.save_pretrained(tmp_path)
    spread = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": "70KB"})
    assert "disk" in spread.hf_device_map.values()
    assert_close(spread(ids, labels=ids)[:2], model(ids, labels=ids)[:2])


def test_a_bare_backbones_checkpoint_keeps_its_objective(tmp_path):
    model, ids = make_model("block_diffusion"), random_ids(1, 9)
    model.model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForMaskedLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("override", [{"tie_word_embeddings": False}, {"head_correction_rank": 0}], ids=str)
def test_loading_does_not_swap_a_head_for_another(tmp_path, override):
    make_model(head="corrected").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="untie_head"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **override)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"head": "untied", "head_correction_rank": 2}, "Set `tie_word_embeddings=True` or `head_correction_rank=0`"),
        ({"num_attention_heads": 3}, r"Set `num_attention_heads` to one of \[1, 2, 4, 8, 16, 32\]"),
        ({"num_attention_heads": 32}, "multiple of twice"),
        ({"objective": "block_diffusion", "mask_token_id": None}, "Set it to `tokenizer.mask_token_id`"),
        ({"objective": "masked", "mask_token_id": 99}, "Set it to `tokenizer.mask_token_id`"),
        ({"positions": "absolute"}, "Use one of .*rotary"),
        ({"objective": "mlm"}, "Use one of .*masked"),
        ({"block_size": 0}, "at least 1"),
        ({"head_correction_rank": 40}, "between 0 and 23"),
        ({"dropout": 1}, "below 1"),
        ({"mask_probability": 15}, "at most 1"),
        ({"format_version": 2}, "Upgrade"),
    ],
    ids=str,
)
def test_a_bad_configuration_names_the_remedy(fields, remedy):
    with pytest.raises(ValueError, match=remedy):
        model_for(make_config(**fields))
