"""Which kernel attention runs on, and attention as plain matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

from .thin_product import thin_product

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
    return is_stored_transposed(key) or (key.is_cpu and key.shape[2] <= MAX_MATMUL_LENGTH)


def stored_keys(keys: Tensor, room: int = 0) -> Tensor:
    """With `room` more slots, as decoding steps read them fastest. On a CPU that is transposed, for `thin_product`."""
    if keys.is_cpu:
        return F.pad(keys.mT, (0, room)).contiguous().mT
    return F.pad(keys, (0, 0, 0, room)) if room else keys


def is_stored_transposed(key: Tensor) -> bool:
    return key.is_cpu and key.stride(3) != 1


def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The form of a mask that every attention implementation reads rightly. In a boolean one, true means seen."""
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask == 0, torch.finfo(dtype).min)


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scaling: float | None = None
) -> Tensor:
    """`(batch, key heads, rows, keys)`. The queries of heads that share keys become rows, which saves copying those."""
    batch, heads, length, width = query.shape
    groups, keys = key.shape[1:3]
    if is_causal:
        mask = query.new_full((length, keys), -torch.inf).triu_(keys - length + 1)
    scores = thin_product((query * (scaling or width**-0.5)).reshape(batch, groups, -1, width), key.mT)
    if mask is not None:
        scores = scores.view(batch, heads, length, keys) + additive_mask(mask, scores.dtype)
    return scores.softmax(-1).view(batch, groups, -1, keys)


def matmul_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scaling: float | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output `(batch, heads, seq, width)` and the weights."""
    weights = attention_weights(query, key, mask, is_causal, scaling).to(value.dtype)
    return thin_product(weights, value).view(*query.shape[:3], -1), weights.view(*query.shape[:3], -1)
