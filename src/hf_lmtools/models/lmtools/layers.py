"""One pre-norm Transformer layer, with normed queries and keys and a squared ReLU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from ...nn.attention import is_stored_transposed, matmul_attention, matmuls_are_faster
from .configuration_lmtools import LMToolsConfig
from .positions import rotate

MIN_MATMUL_TOKENS = 32  # a CPU builds a kernel for each new length, which a smaller decoding step does not earn back


class AttentionInputs(NamedTuple):
    """What all layers share. With no mask, a token sees all tokens, or all earlier ones if `is_causal`."""

    mask: Tensor | BlockMask | None
    is_causal: bool
    rotation: tuple[Tensor, Tensor] | None


def _output_projection(in_width: int, config: LMToolsConfig) -> nn.Linear:
    projection = nn.Linear(in_width, config.hidden_size, bias=False)
    projection.writes_residual = True  # type: ignore[assignment]  # for `_init_weights`, which sees one module at a time
    return projection


class Attention(nn.Module):
    def __init__(self, config: LMToolsConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.head_width = config.head_width
        self.qkv_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=False)
        self.q_norm = nn.LayerNorm(self.head_width, bias=False)
        self.k_norm = nn.LayerNorm(self.head_width, bias=False)
        self.o_proj = _output_projection(config.hidden_size, config)

    def forward(self, hidden: Tensor, shared: AttentionInputs, cache: Cache | None) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.qkv_proj(hidden).view(*hidden.shape[:2], 3, -1, self.head_width).unbind(2)
        query, key = self.q_norm(query), self.k_norm(key)
        if shared.rotation is not None:
            query, key = rotate(query, *shared.rotation), rotate(key, *shared.rotation)
        query, key, value = (states.to(value.dtype).transpose(1, 2) for states in (query, key, value))
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)

        weights, tokens = None, hidden.shape[0] * hidden.shape[1]
        if isinstance(shared.mask, BlockMask):
            output = flex_attention(query, key, value, block_mask=shared.mask)
        elif self.config._attn_implementation == "eager":
            output, weights = matmul_attention(query, key, value, shared.mask, shared.is_causal)
        elif is_stored_transposed(key) or (matmuls_are_faster(key) and tokens >= MIN_MATMUL_TOKENS):
            output, _ = matmul_attention(query, key, value, shared.mask, shared.is_causal)
        else:
            output = F.scaled_dot_product_attention(query, key, value, shared.mask, is_causal=shared.is_causal)
        return self.o_proj(output.transpose(1, 2).flatten(2)), weights


def _squared_relu(states: Tensor) -> Tensor:
    active = F.relu(states)
    return active * active  # autocast would take `square` to fp32


class _KeepingOnlyTheSquare(torch.autograd.Function):
    """The next product keeps the square anyway, and the slope is twice its root."""

    @staticmethod
    def forward(ctx: Any, states: Tensor) -> Tensor:
        ctx.save_for_backward(square := _squared_relu(states))
        return square

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return 2 * upstream * ctx.saved_tensors[0].sqrt().to(upstream.dtype)


class FeedForward(nn.Module):
    def __init__(self, config: LMToolsConfig) -> None:
        super().__init__()
        assert config.intermediate_size is not None
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = _output_projection(config.intermediate_size, config)

    def forward(self, hidden: Tensor) -> Tensor:
        activate = _KeepingOnlyTheSquare.apply if torch.compiler.is_compiling() else _squared_relu
        return self.down_proj(activate(self.up_proj(hidden)))


class LMToolsLayer(GradientCheckpointingLayer):
    def __init__(self, config: LMToolsConfig, layer_idx: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.hidden_size, bias=False)
        self.attention = Attention(config, layer_idx)
        self.feed_forward_norm = nn.LayerNorm(config.hidden_size, bias=False)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, shared: AttentionInputs, cache: Cache | None = None) -> Tensor:
        hidden = hidden + self.dropout(self.attention(self.attention_norm(hidden), shared, cache)[0])
        return hidden + self.dropout(self.feed_forward(self.feed_forward_norm(hidden)))
