import math
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from hf_lmtools import exact_elbo, exact_log_likelihood, log_likelihood
from hf_lmtools.likelihood.windows import Layout, Text
from tests.likelihood.helpers import MASKED_LMS, brute_force, masked_lm, plain_score, random_table
from tests.models.lmtools.helpers import MASK, POSITIONS, enumerated_negative_elbo, make_model, random_ids
from tests.tiny import LLMS

IDS = (random_ids(10) % 19 + 3).tolist()


def ends(result):
    assert result.exact and result.lower == result.upper and result.lower_error == result.upper_error == 0
    return [result.lower, result.elbo]


@given(st.integers(1, 5), st.sampled_from([None, 1, 2, 3, 6]), st.sampled_from([1, 400]), st.integers(0, 9))
def test_a_tables_values_equal_brute_force(size, steps, sharpness, seed):
    table = sharpness * random_table(size, "inconsistent", seed)
    expected = brute_force(lambda shown: table[np.dot(shown, 1 << np.arange(size))], size, steps)
    assert [exact_log_likelihood(table, steps), exact_elbo(table, steps)] == pytest.approx(expected, abs=1e-9)


def test_endless_steps_are_the_any_order_model():
    table = random_table(6, "inconsistent")
    assert exact_log_likelihood(table, 10**6) == pytest.approx(exact_log_likelihood(table), abs=1e-4)


@pytest.mark.parametrize("steps", [None, 1, 2, 4])
@pytest.mark.parametrize("positions", POSITIONS)
def test_block_diffusion_equals_brute_force(steps, positions):
    model = make_model("block_diffusion", positions)
    expected = plain_score(model, IDS, [(0, 4), (4, 8), (8, 10)], MASK, steps, sees_later_blocks=False)
    assert ends(log_likelihood(model, [IDS], steps=steps)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize("name", [*MASKED_LMS, "masked", "mdlm", "callable"])
def test_full_attention_equals_brute_force_beside_a_shorter_text(name, steps):
    ours = {"masked": make_model("masked"), "mdlm": make_model("block_diffusion", block_size=None)}
    model = ours.get(name) or masked_lm(name.replace("callable", "bert"))
    scored = (lambda ids: model(ids).logits) if name == "callable" else model
    result = log_likelihood(scored, [IDS[:3], IDS], block_size=4, steps=steps, mask_token_id=MASK)
    assert ends(result.texts[0]) == pytest.approx(plain_score(model, IDS[:3], [(0, 3)], MASK, steps), abs=1e-5)
    expected = plain_score(model, IDS, [(0, 4), (4, 8), (8, 10)], MASK, steps)
    assert ends(result.texts[1]) == pytest.approx(expected, abs=1e-5)
    assert (result.states, result.num_tokens) == (7 + 15 + 15 + 3, 13)


@pytest.mark.parametrize(
    ("objective", "blocks"), [("block_diffusion", [(5, 8), (8, 10)]), ("masked", [(5, 9), (9, 10)])]
)
def test_a_prompt_is_shown_and_not_scored(objective, blocks):
    model = make_model(objective)
    result = log_likelihood(model, [IDS[5:]], prompts=[IDS[:5]], block_size=4)
    expected = plain_score(model, IDS, blocks, MASK, sees_later_blocks=objective == "masked")
    assert ends(result) == pytest.approx(expected, abs=1e-5) and result.num_tokens == 5


def test_the_exact_elbo_is_what_training_estimates():
    model = make_model("block_diffusion")
    assert log_likelihood(model, [IDS]).elbo == pytest.approx(
        -enumerated_negative_elbo(model, torch.tensor(IDS)).item()
    )


@pytest.mark.parametrize("objective", ["causal", "masked", "block_diffusion"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps": 1},
        {"steps": 2},
        {"method": "left_to_right"},
        {"method": "confidence"},
        {"method": "margin", "steps": 2},
        {"window": 3},
    ],
    ids=str,
)
def test_all_sequences_sum_to_one(objective, options):
    model = make_model(
        objective, vocab_size=3 if objective == "causal" else 4, mask_token_id=3, block_size=3, bos_token_id=0
    )
    result = log_likelihood(model, list(product(range(3), repeat=5)), block_size=3, **options)
    assert sum(math.exp(text.lower) for text in result.texts) == pytest.approx(1, abs=1e-5)


def test_keeping_the_mask_logit_leaks_probability():
    texts, model = list(product(range(3), repeat=2)), masked_lm(vocab_size=4)
    for keep in (False, True):
        result = log_likelihood(model, texts, mask_token_id=3, keep_mask_logit=keep)
        assert (sum(math.exp(text.lower) for text in result.texts) < 0.999) == keep


@pytest.mark.parametrize("rule", ["left_to_right", "confidence", "margin"])
@torch.no_grad()
def test_a_fixed_order_is_followed(rule):
    model, row, total = make_model("masked"), torch.full((6,), MASK), 0
    for _ in range(6):
        log_p = model(row[None]).logits[0].log_softmax(-1)
        best = log_p.exp().topk(2).values
        merit = {"left_to_right": -torch.arange(6.0), "confidence": best[:, 0], "margin": best[:, 0] - best[:, 1]}[rule]
        at = merit.where(row == MASK, -math.inf).argmax()
        row[at], total = IDS[at], total + float(log_p[at, IDS[at]])
    assert log_likelihood(model, [IDS[:6]], method=rule).lower == pytest.approx(total, abs=1e-5)


@torch.no_grad()
def test_the_pseudo_log_likelihood_hides_one_token_at_a_time():
    model, ids = make_model("masked"), torch.tensor(IDS)
    logits = model(ids.expand(10, -1).clone().fill_diagonal_(MASK)).logits[range(10), range(10)]
    expected = -F.cross_entropy(logits, ids, reduction="sum").item()
    assert log_likelihood(model, [IDS], method="pseudo").lower == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", [*LLMS, "ours"])
def test_a_causal_model_agrees_with_its_own_loss(backbones, name):
    model = make_model(bos_token_id=0) if name == "ours" else AutoModelForCausalLM.from_pretrained(backbones[name])
    result = log_likelihood(model, [IDS[:1], IDS, IDS[:4]], block_size=8)
    for text in result.texts:
        ids = torch.tensor([[0, *IDS[: text.num_tokens]]])
        assert -text.lower / text.num_tokens == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5)
    prompted = log_likelihood(model, [IDS[4:]], prompts=[IDS[:4]])
    assert prompted.lower == pytest.approx(result.texts[1].lower - result.texts[2].lower, abs=1e-4)
    assert result.exact and result.num_tokens == 15


@given(
    st.integers(0, 40),
    st.integers(0, 30),
    st.sampled_from([None, 1, 3, 4]),
    st.integers(4, 13),
    st.integers(1, 4),
    st.booleans(),
)
def test_windows_score_each_token_once_in_whole_blocks(count, first, block_size, room, strides, aligned):
    size, aligned = block_size or 1, aligned and block_size is not None
    layout = Layout(block_size, room, min(strides, room // size) * size, aligned)
    windows = list(layout.windows(Text(np.arange(first + count), first)))
    blocks = [block for window in windows for block in layout.blocks(window)]
    assert [at for block in blocks for at in range(block.first, block.stop)] == list(range(first, first + count))
    assert all(0 <= each.start <= each.first < each.stop <= each.start + room for each in windows)
    assert all(each.start == 0 or each.stop - each.start > room - size for each in windows)
    assert all((block.stop - (0 if aligned else first)) % size == 0 and block.size for block in blocks[:-1])
    assert not aligned or all(each.start % size == 0 for each in windows)
