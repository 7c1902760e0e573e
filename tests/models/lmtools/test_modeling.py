import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_mask
from torch.testing import assert_close
from transformers import DynamicCache

from hf_lmtools import LMToolsForMaskedLM, LMToolsForSequenceClassification
from hf_lmtools.models.common.padding import pad_ids
from hf_lmtools.models.lmtools.masks import dense_mask, locate
from hf_lmtools.models.lmtools.modeling_lmtools import diffusion_weights
from hf_lmtools.runtime.lmtools import sparse_mask
from tests.models.lmtools.helpers import (
    BLOCK,
    HEADS,
    MASK,
    OBJECTIVES,
    POSITIONS,
    block_losses,
    enumerated_negative_elbo,
    make_config,
    make_model,
    plain_logits,
    random_ids,
)
from tests.tiny import gradients

CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("positions", "head"), list(zip(POSITIONS, HEADS, strict=True)))
@pytest.mark.parametrize("attention", ["eager", "sdpa", "fused"])
def test_logits_equal_the_plain_model(monkeypatch, objective, positions, head, attention):
    model, ids = make_model(objective, positions, head), random_ids(10)
    model.set_attn_implementation("eager" if attention == "eager" else "sdpa")
    monkeypatch.setattr("hf_lmtools.runtime.attention.MAX_MATMUL_LENGTH", 0 if attention == "fused" else 512)
    logits = model(ids[None]).logits[0]
    assert_close(logits[:, :MASK], plain_logits(model, ids)[:, :MASK], **CLOSE)
    assert (logits.double().softmax(-1)[:, MASK] == 0).all() == (objective != "causal")


@pytest.mark.parametrize(("objective", "first_changed"), [("causal", 6), ("masked", 0), ("block_diffusion", 4)])
def test_a_token_changes_just_the_positions_that_may_see_it(objective, first_changed):
    model, ids = make_model(objective), random_ids(1, 10)
    changed = ids.index_fill(1, torch.tensor(6), 0)
    differs = (model(ids).logits != model(changed).logits).any(-1)[0]
    assert differs.tolist() == [at >= first_changed for at in range(10)]


def seeded_loss(model, **batch):
    torch.manual_seed(1)
    return model(**batch, labels=batch["input_ids"]).loss


@given(
    st.sampled_from(OBJECTIVES),
    st.sampled_from(POSITIONS),
    st.sampled_from([BLOCK, None]),
    st.lists(st.integers(1, 11), min_size=1, max_size=4),
)
def test_padding_and_packing_change_nothing(objective, positions, block_size, lengths):
    model = make_model(objective, positions, block_size=block_size, mask_probability=0.5).train()
    texts = [random_ids(length, seed=index) for index, length in enumerate(lengths)]
    alone = torch.cat([model(text[None]).logits[0] for text in texts])
    torch.manual_seed(1)
    summed = sum(model(text[None], labels=text[None], num_items_in_batch=1).loss for text in texts)
    loss = summed / max(sum(lengths) - len(lengths) * (objective == "causal"), 1)

    packed = {"input_ids": torch.cat(texts)[None], "position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    padded = [
        dict(zip(("input_ids", "attention_mask"), pad_ids(texts, 5, left), strict=True)) for left in (False, True)
    ]
    for batch in (packed, packed | {"attention_mask": torch.ones(1, sum(lengths))}, *padded):
        is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        assert_close(model(**batch).logits[is_real], alone, **CLOSE)
        assert_close(
            gradients(model, seeded_loss(model, **batch)), gradients(model, seeded_loss(model, **packed)), **CLOSE
        )
        assert_close(seeded_loss(model, **batch), loss, **CLOSE)


@pytest.mark.parametrize("head", HEADS)
def test_the_chunked_loss_has_the_gradients_of_full_logits(head):
    model, ids = make_model(head=head), random_ids(20, 30)
    labels = ids.index_fill(1, torch.tensor([0, 1, 7]), -100)
    plain = F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    output = model.train()(ids, labels=labels)
    assert output.logits is None and model(ids, labels=labels, skip_logits=False).logits is not None
    assert_close((output.loss, gradients(model, output.loss)), (plain, gradients(model, plain)), **CLOSE)


@pytest.mark.parametrize("block_size", [1, 3, BLOCK, None])
@pytest.mark.parametrize("positions", POSITIONS)
def test_the_one_pass_diffusion_loss_equals_scoring_block_by_block(block_size, positions):
    model, ids = make_model("block_diffusion", positions, block_size=block_size), random_ids(1, 10)
    labels = ids.index_fill(1, torch.tensor([0, 1]), -100)  # a prompt
    torch.manual_seed(0)
    weights = diffusion_weights(labels != -100, locate(ids, None, None), block_size)[0]
    total, size = 0, block_size or 10
    for start in range(0, 10, size):
        hidden = [at for at in range(start, min(start + size, 10)) if weights[at]]
        total = total + (block_losses(model, ids[0], start, hidden) * weights[hidden]).sum() / 8
    torch.manual_seed(0)
    loss = model(ids, labels=labels).loss
    assert not weights[:2].any()
    assert_close((loss, gradients(model, loss)), (total, gradients(model, total)), **CLOSE)


@pytest.mark.parametrize("block_size", [3, None])
@torch.no_grad()
def test_the_diffusion_loss_averages_to_the_enumerated_elbo(block_size):
    model, ids = make_model("block_diffusion", block_size=block_size), random_ids(5)
    rows = ids.expand(200, -1)
    draws = torch.stack([model(rows, labels=rows).loss * 5 for _ in range(30)])
    error = draws.std() / math.sqrt(len(draws))
    assert abs(draws.mean() - enumerated_negative_elbo(model, ids)) < 4 * error < 0.02 * draws.mean()


def test_each_set_of_masked_tokens_is_as_likely_as_the_elbo_says():
    torch.manual_seed(0)
    is_target = torch.ones(30_000, 3, dtype=torch.bool)
    counts = Counter(map(tuple, diffusion_weights(is_target, locate(is_target, None, None), 3).tolist()))
    assert len(counts) == 7
    for weights, count in counts.items():
        hidden = sum(weight > 0 for weight in weights)
        assert max(weights) == 3 / hidden
        assert count / 30_000 == pytest.approx(1 / (3 * math.comb(3, hidden)), abs=0.01)


def test_the_masked_model_masks_15_percent_of_a_clean_batch_and_none_of_a_masked_one():
    model, ids, seen = make_model("masked"), random_ids(200, 40), []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))
    loss = model(ids, labels=ids).loss
    masked, hidden = seen[0], seen[0] == MASK
    assert hidden.float().mean() == pytest.approx(0.15, abs=0.015)
    output = model(masked, labels=ids.where(hidden, -100))
    assert torch.equal(seen[1], masked)
    assert_close(output.loss, F.cross_entropy(output.logits[hidden], ids[hidden]))
    assert_close(loss, output.loss)
    torch.manual_seed(0)
    trained_on = model.train()(ids, labels=ids).loss
    hidden = seen[2] == MASK
    assert_close(trained_on, model(seen[2], labels=ids.where(hidden, -100)).loss * hidden.float().mean() / 0.15)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_batch_with_no_target_has_a_loss_and_gradients_of_zero(objective):
    model, ids = make_model(objective, head="corrected").train(), random_ids(2, 5)
    loss = model(ids, labels=torch.full_like(ids, -100)).loss
    loss.backward()
    assert loss == 0 and all(not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_embeddings_in_place_of_ids_give_the_same_loss(objective):
    model, ids = make_model(objective), random_ids(2, 9)
    read = ids.index_fill(1, torch.tensor(3), MASK) if objective == "masked" else ids
    losses = []
    for inputs in ({"input_ids": read}, {"inputs_embeds": model.get_input_embeddings()(read)}):
        torch.manual_seed(0)
        losses.append(model(**inputs, labels=ids).loss)
    assert_close(*losses)


def test_diffusion_refuses_a_batch_that_is_masked_already():
    ids = random_ids(2, 8)
    with pytest.raises(ValueError, match="draws its own noise"):
        make_model("block_diffusion")(ids.index_fill(1, torch.tensor(3), MASK), labels=ids)


@pytest.mark.parametrize("objective", ["causal", "block_diffusion"])
def test_a_cache_continues_the_last_of_packed_documents(objective):
    model, ids, positions = make_model(objective), random_ids(1, 15), torch.tensor([[0, 1, 2, *range(12)]])
    cache = model(ids[:, :7], position_ids=positions[:, :7]).cache
    with pytest.warns(FutureWarning):
        continued = model(ids[:, 7:], position_ids=positions[:, 7:], past_key_values=cache).logits
    assert_close(continued, model(ids[:, 3:]).logits[:, 4:], **CLOSE)


def test_a_mask_that_leaves_out_the_cache_is_refused():
    model, ids, cache = make_model(), random_ids(1, 4), DynamicCache()
    model(ids, cache=cache)
    with pytest.raises(ValueError, match="all 4 cached and 4 new"):
        model(ids, torch.ones_like(ids), cache=cache)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_4d_mask_replaces_the_pattern(attention):
    causal, masked, ids = make_model("causal", "learned"), make_model("masked", "learned"), random_ids(1, 6)
    masked.set_attn_implementation(attention)
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool).tril()
    assert_close(masked.model(ids, mask).last_hidden_state, causal.model(ids).last_hidden_state)


def test_the_sparse_mask_compiles_for_one_model_after_another():
    torch.compiler.reset()
    for block_size, length in ((1, 200), (16, 300), (4, 260), (None, 130)):
        places = locate(torch.empty(2, length), None, (torch.arange(length) % 150).expand(2, -1))
        with torch.compiler.set_stance(force_backend="aot_eager"):
            mask = sparse_mask(places, block_size)
        assert torch.equal(
            create_mask(mask.mask_mod, 2, 1, length, length, "cpu"), dense_mask(places, places, block_size)
        )


def test_hidden_states_and_attentions_are_reported():
    model = make_model()
    model.set_attn_implementation("eager")
    output = model(random_ids(1, 5), output_hidden_states=True, output_attentions=True)
    assert len(output.hidden_states) == 3 and not output.attentions[1].triu(1).any()
    assert_close(model.lm_head(output.hidden_states[-1]), output.logits)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("mode", ["checkpointing", "compiled layers", "compiled model"])
def test_checkpointing_and_compiling_give_the_same_gradients(objective, mode):
    model, ids = make_model(objective, head="corrected").train(), random_ids(2, 12)
    expected = gradients(model, seeded_loss(model, input_ids=ids))
    if mode == "checkpointing":
        model.activation_checkpointing_enable()
    model.model.compiling.enabled = mode == "compiled layers"
    runner = torch.compile(model) if mode == "compiled model" else model
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        assert_close(gradients(model, seeded_loss(runner, input_ids=ids)), expected, **CLOSE)


def test_compiled_layers_run_the_hooks_that_are_added_later():
    """By default a compiled graph does not check for hooks, and one graph serves all layers."""
    model, ids = make_model().train(), random_ids(2, 12)
    model.model.compiling.enabled = True
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        plain = model(ids).logits
        model.model.layers[1].feed_forward.register_forward_hook(lambda module, inputs, output: 0 * output)
        steered = model(ids, output_hidden_states=True)
    model.model.compiling.enabled = False
    assert_close(steered.hidden_states, model(ids, output_hidden_states=True).hidden_states)
    assert not torch.allclose(steered.logits, plain)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_classification_reads_the_whole_text_and_no_padding(objective):
    model = LMToolsForSequenceClassification(make_config(objective, num_labels=3)).eval()
    texts = [random_ids(9), random_ids(3, seed=1)]
    alone = torch.cat([model(text[None]).logits for text in texts])
    for left in (False, True):
        output = model(*pad_ids(texts, 5, left), labels=torch.tensor([2, 0]))
        assert_close((output.logits, output.loss), (alone, F.cross_entropy(alone, torch.tensor([2, 0]))))
    for place in (0, 8):
        assert not torch.equal(model(texts[0].index_fill(0, torch.tensor(place), 0)[None]).logits, alone[:1])


def test_one_config_serves_several_models():
    config = make_config()
    assert LMToolsForMaskedLM(config).config.objective == "masked" and config.objective is None
