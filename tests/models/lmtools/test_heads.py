import copy

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PrefixTuningConfig, get_peft_model
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from hf_lmtools import (
    LMToolsConfig,
    LMToolsForCausalLM,
    explain_prediction,
    parameters_saved_by_tying,
    tie_head,
    untie_head,
)
from tests.models.lmtools.helpers import HEADS, MASK, VOCAB, make_config, make_model, random_ids

IDS = random_ids(2, 7)
LORA_TARGETS = [
    {"target_modules": "all-linear"},
    {"target_modules": ["qkv_proj"]},
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["qkv_proj"], "modules_to_save": ["lm_head"]},
    {"target_modules": ["qkv_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def reloaded(model, folder):
    model.save_pretrained(folder)
    return (AutoModelForCausalLM if model.objective == "causal" else AutoModelForMaskedLM).from_pretrained(folder)


@pytest.mark.parametrize(("rank", "saved"), [(0, 38_400_000), (8, 38_400_000 - 8 * 50_768)])
def test_what_tying_saves_at_50000_words_and_width_768(rank, saved):
    shape = {"vocab_size": 50_000, "hidden_size": 768, "num_hidden_layers": 1}
    configs = LMToolsConfig(**shape, tie_word_embeddings=False), LMToolsConfig(**shape, head_correction_rank=rank)
    with torch.device("meta"):
        untied, tied = (LMToolsForCausalLM(config).num_parameters() for config in configs)
    assert untied - tied == saved == parameters_saved_by_tying(configs[1])


def test_a_correction_starts_at_zero_and_can_learn():
    model = LMToolsForCausalLM(make_config(head="corrected"))
    assert torch.equal(model(IDS).logits, model.model(IDS)[0] @ model.model.embed_tokens.weight.T)
    model(IDS, labels=IDS).loss.backward()
    assert model.lm_head.correction_up.grad.any()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("size", [VOCAB + 5, VOCAB - 1])
def test_a_head_survives_resizing_and_conversion(tmp_path, head, size):
    model, kept = make_model(head=head), min(size, VOCAB)
    before = model(IDS).logits
    model.resize_token_embeddings(size)
    for each in (model, reloaded(model, tmp_path), copy.deepcopy(model).double().float()):
        assert is_tied(each) == (head != "untied") and each(IDS).logits.shape[-1] == size == each.config.vocab_size
        assert_close(each(IDS).logits[..., :kept], before[..., :kept])


def test_the_mask_token_stays_barred_after_resizing():
    model = make_model("masked")
    model.resize_token_embeddings(VOCAB + 3)
    assert not model(IDS).logits.softmax(-1)[..., MASK].any()


@pytest.mark.parametrize("objective", ["causal", "block_diffusion"])
@pytest.mark.parametrize("head", HEADS)
def test_untying_and_tying_at_full_rank_change_no_output(tmp_path, objective, head):
    model = make_model(objective, head=head)
    before = model(IDS).logits
    for change, tied in ((untie_head, False), (lambda model: tie_head(model, VOCAB), True)):
        change(model).tie_weights()
        for each in (model, reloaded(model, tmp_path / str(tied))):
            assert is_tied(each) == tied
            assert_close(each(IDS).logits, before, **CLOSE)


@pytest.mark.parametrize("rank", [0, 1, 5])
def test_tying_keeps_the_best_correction_of_its_rank(rank):
    model = make_model(head="untied")
    old = model.lm_head.weight.detach().clone()
    least = torch.linalg.svdvals(old - model.model.embed_tokens.weight)[rank:].norm()  # Eckart and Young
    assert_close((tie_head(model, rank).lm_head.rows() - old).norm(), least)


@pytest.mark.parametrize("head", HEADS)
def test_the_report_multiplies_out_to_the_logits(head):
    model = make_model(head=head)
    report, best = explain_prediction(model, IDS[0], position=3), model(IDS).logits[0, 3].topk(5)
    assert report.token_ids == best.indices.tolist()
    assert_close(torch.tensor(report.row_norms) * report.state_norm * torch.tensor(report.cosines), best.values)
    assert report.parameters_saved == make_model(head="untied").num_parameters() - model.num_parameters()
    assert len(str(report).splitlines()) == 7


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("targets", LORA_TARGETS, ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_trains_reloads_and_merges_under_every_head(tmp_path, head, targets):
    base = reloaded(make_model(head=head), tmp_path / "base")
    before, model = base(IDS).logits, get_peft_model(base, LoraConfig(**copy.deepcopy(targets), task_type="CAUSAL_LM"))
    assert_close(model(input_ids=IDS).logits, before, **CLOSE)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    optimizer.step()
    after = model.eval()(input_ids=IDS).logits
    model.save_pretrained(tmp_path / "adapter")
    assert not torch.allclose(before, after, **CLOSE)
    merged = model.merge_and_unload()
    if targets in LORA_TARGETS[:2]:
        assert is_tied(merged) == (head != "untied")
    adapted = (
        loader.from_pretrained(tmp_path / "adapter") for loader in (AutoPeftModelForCausalLM, AutoModelForCausalLM)
    )
    for each in (*adapted, merged, reloaded(merged, tmp_path / "merged")):
        assert_close(each(input_ids=IDS).logits, after, **CLOSE)


def test_an_adapter_that_would_bypass_the_head_is_refused():
    with pytest.raises(ValueError, match="trainable_token_indices"):
        get_peft_model(
            make_model(head="corrected"), LoraConfig(target_modules=["qkv_proj"], trainable_token_indices=[1])
        )


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["lm_head"], init_lora_weights=False),
        PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora on the head", "prefix"],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_the_loss_goes_through_an_adapter(config):
    model = get_peft_model(make_model(head="corrected"), config).eval()
    output = model(input_ids=IDS, attention_mask=torch.ones_like(IDS), labels=IDS)
    assert not torch.allclose(output.logits, make_model(head="corrected")(IDS).logits)
    assert_close(output.loss, F.cross_entropy(output.logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()))
