"""Chooses the fastest attention kernel for each device, shape and mask."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ..models.common.padding import additive_mask

# On a CPU, matrix products beat the fused kernel severalfold in bf16, but their memory grows quadratically. They also
# need a new kernel for each length, which a small decoding step does not earn back.
MAX_MATMUL_LENGTH, MIN_MATMUL_TOKENS = 512, 32


@contextmanager
def attention_for_any_shape() -> Iterator[None]:
    """Rules out cuDNN's attention, the default on new GPUs: it plans for each new length far longer than it runs."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_enabled:  # The last of several threads must not leave it off.
            torch.backends.cuda.enable_cudnn_sdp(True)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | BlockMask | None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Computes what `scaled_dot_product_attention` does. Several heads may share their keys."""
    if isinstance(mask, BlockMask):
        return flex_attention(query, key, value, block_mask=mask, scale=scale)
    (batch, heads, length), groups = query.shape[:3], key.shape[1]
    if key.is_cpu and key.shape[2] <= MAX_MATMUL_LENGTH and batch * length >= MIN_MATMUL_TOKENS:
        output = attention_weights(query, key, mask, is_causal, scale).to(value.dtype) @ value
        return output.view(batch, heads, length, -1)
    if length == 1 and (mask is None or mask.shape[1] == 1):
        # Heads that share keys become the rows of one query, which saves copying the keys for each head.
        query, is_causal = query.reshape(batch, groups, -1, query.shape[-1]), False
    elif groups != heads:
        key, value = (states.repeat_interleave(heads // groups, 1) for states in (key, value))
    with nullcontext() if torch.compiler.is_compiling() else attention_for_any_shape():
        output = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
    return output.reshape(batch, heads, length, -1)


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None = None
) -> Tensor:
    """Returns `(batch, key heads, rows, keys)`, in which the queries of heads that share keys are rows."""
    batch, heads, length, width = query.shape
    groups, keys = key.shape[1:3]
    if is_causal:
        mask = query.new_full((length, keys), -torch.inf).triu_(keys - length + 1)
    scores = (query * (scale or width**-0.5)).reshape(batch, groups, -1, width) @ key.mT
    if mask is not None:
        scores = scores.view(batch, heads, length, keys) + additive_mask(mask, scores.dtype)
    return scores.softmax(-1).view(batch, groups, -1, keys)
