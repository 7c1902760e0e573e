"""Which kernel attention runs on, and attention as plain matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# On a CPU, matrix products beat the fused kernel severalfold in bf16, but their memory grows quadratically.
MAX_MATMUL_LENGTH = 512


@contextmanager
def attention_for_any_shape() -> Iterator[None]:
    """Rules out cuDNN's attention, the default on new GPUs: it plans for each new length far longer than it runs."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_enabled:  # so that the last of several threads does not leave it off
            torch.backends.cuda.enable_cudnn_sdp(True)


def matmuls_are_faster(key: Tensor) -> bool:
    return key.is_cpu and key.shape[2] <= MAX_MATMUL_LENGTH


def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The form of a mask that every attention implementation reads rightly. In a boolean one, true means seen."""
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask == 0, torch.finfo(dtype).min)


def matmul_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scaling: float | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output `(batch, heads, seq, width)` and the weights. Heads that share keys need no copy of them."""
    batch, heads, length, width = query.shape
    groups, keys = key.shape[1:3]
    if is_causal:
        mask = query.new_full((length, keys), -torch.inf).triu_(keys - length + 1)
    scores = (query * (scaling or width**-0.5)).reshape(batch, groups, -1, width) @ key.mT
    scores = scores.view(batch, heads, length, keys)
    weights = (scores if mask is None else scores + additive_mask(mask, scores.dtype)).softmax(-1).to(value.dtype)
    return (weights.view(batch, groups, -1, keys) @ value).view(batch, heads, length, -1), weights
