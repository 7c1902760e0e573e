from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from hf_lmtools.runtime import row_attention as module

SCALING = 0.3


def inputs_for(lengths, leads, heads, dtype=torch.float64):
    key_lengths = [length + lead for length, lead in zip(lengths, leads, strict=True)]
    torch.manual_seed(0)
    shapes = (sum(lengths), heads, 8), (sum(key_lengths), 2, 8), (sum(key_lengths), 2, 4)
    starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32) for each in (lengths, key_lengths)]
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes], starts


def reference(query, key, value, starts, key_starts, is_causal):
    rows = []
    for row in range(len(starts) - 1):
        own, seen = (slice(*each[row : row + 2]) for each in (starts, key_starts))
        states = [each.double().transpose(0, 1) for each in (query[own], key[seen], value[seen])]
        mask = torch.ones(states[0].shape[1], states[1].shape[1], dtype=torch.bool)
        mask = mask.tril(mask.shape[1] - len(mask)) if is_causal else mask
        rows.append(F.scaled_dot_product_attention(*states, mask, scale=SCALING, enable_gqa=True).transpose(0, 1))
    return torch.cat(rows).to(query.dtype)


def with_gradients(output, states):
    return output, *torch.autograd.grad(output, states, output.detach().cos())


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 5)), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_outputs_and_gradients_equal_those_of_each_row_alone(rows, is_causal, shares_keys):
    states, starts = inputs_for(*zip(*rows, strict=True), heads=6 if shares_keys else 2, dtype=torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "TILE_LENGTH", 4)
        found = with_gradients(module.row_attention(*states, *starts, is_causal, SCALING), states)
    assert_close(found, with_gradients(reference(*states, *starts, is_causal), states))


def test_rounding_in_bf16_does_not_grow_with_the_number_of_tiles(monkeypatch):
    states, starts = inputs_for([600], [0], heads=2, dtype=torch.bfloat16)
    expected, errors = with_gradients(reference(*states, *starts, True), states), []
    for length in (600, 4):
        monkeypatch.setattr(module, "TILE_LENGTH", length)
        found = with_gradients(module.row_attention(*states, *starts, True, SCALING), states)
        errors.append(torch.stack([(one - other).norm() for one, other in zip(found, expected, strict=True)]))
    assert (errors[1] < 1.5 * errors[0]).all()


def test_the_operator_is_described_rightly_to_the_compiler():
    states, starts = inputs_for([5, 3], [0, 2], heads=4)
    results = torch.library.opcheck(module.row_attention, (*states, *starts, True, SCALING))
    assert set(results.values()) == {"SUCCESS"}
