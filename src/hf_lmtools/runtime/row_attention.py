"""Computes attention over packed rows on a CPU, in tiles whose scores fit its cache. The scores are not stored.

These are custom operators, since a compiled graph cannot hold a loop over the rows' lengths.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .attention import attention_weights

TILE_LENGTH = 160  # Shorter tiles skip more of a causal row's masked half, but each costs a few calls.


@torch.library.custom_op("hf_lmtools::row_attention", mutates_args=())
def row_attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, key_starts: Tensor, is_causal: bool, scaling: float
) -> Tensor:
    """Takes states `(tokens, heads, width)`. The causal mask is aligned to a row's last key, as in FlashAttention."""
    output = value.new_empty(*query.shape[:2], value.shape[2])
    queries, keys, values, outputs = map(_by_head, (query, key, value, output))
    for own, seen in _tiles(starts, key_starts, is_causal):
        weights = attention_weights(queries[own], keys[seen], None, is_causal, scaling)
        outputs[own] = (weights @ values[seen]).view_as(outputs[own])
    return output


@torch.library.custom_op("hf_lmtools::row_attention_backward", mutates_args=())
def _gradients(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    key_starts: Tensor,
    is_causal: bool,
    scaling: float,
) -> list[Tensor]:
    # A key's gradient is a sum over many tiles, which bf16 would blur.
    sums = (key.new_zeros(each.shape, dtype=torch.promote_types(key.dtype, torch.float32)) for each in (key, value))
    gradients = [query.new_empty(query.shape), *sums]
    queries, keys, values, upstream = map(_by_head, (query, key, value, upstream))
    query_gradient, key_gradient, value_gradient = map(_by_head, gradients)
    for own, seen in _tiles(starts, key_starts, is_causal):
        weights = attention_weights(queries[own], keys[seen], None, is_causal, scaling)
        rows, output_gradient = (states[own].reshape(*weights.shape[:3], -1) for states in (queries, upstream))
        score_gradient = (output_gradient @ values[seen].mT).mul_(weights)
        score_gradient.addcmul_(weights, score_gradient.sum(-1, keepdim=True), value=-1)  # This completes the softmax.
        query_gradient[own] = (score_gradient @ keys[seen]).view_as(query_gradient[own])
        key_gradient[seen].add_(score_gradient.mT @ rows, alpha=scaling)
        value_gradient[seen].add_(weights.mT @ output_gradient)
    query_gradient *= scaling
    return [each.to(query.dtype) for each in gradients]


def _by_head(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _tiles(starts: Tensor, key_starts: Tensor, is_causal: bool) -> Iterator[tuple[Any, Any]]:
    """Yields the index of each tile of a row's queries, with that of the keys that the tile sees."""
    rows, key_rows = (pairwise(each.tolist()) for each in (starts, key_starts))
    for (start, stop), (first_key, key_stop) in zip(rows, key_rows, strict=True):
        count = max(round((stop - start) / TILE_LENGTH), 1)
        for begin, end in pairwise(start + (stop - start) * tile // count for tile in range(count + 1)):
            yield np.s_[:, :, begin:end], np.s_[:, :, first_key : key_stop - (stop - end) * is_causal]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-2])
    ctx.settings = inputs[-2:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(upstream, *ctx.saved_tensors, *ctx.settings), None, None, None, None


row_attention.register_autograd(_backward, setup_context=_keep_inputs)
row_attention.register_fake(lambda query, key, value, *_: value.new_empty(*query.shape[:2], value.shape[2]))
_gradients.register_fake(lambda upstream, *inputs: [states.new_empty(states.shape) for states in inputs[:3]])
