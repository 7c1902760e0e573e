"""Defines the position encodings and a pre-norm Transformer layer with QK norm and a squared ReLU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_lmtools import LMToolsConfig

WAVELENGTH_BASE = 10_000


def _angles(positions: Tensor, width: int) -> Tensor:
    """Returns the angles in fp64 if the device has it, since fp32 is off by 0.001 radians at position 10,000."""
    dtype = torch.float32 if positions.is_mps else torch.float64
    exponents = torch.arange(0, width, 2, dtype=dtype, device=positions.device) / -width
    return positions[..., None] * WAVELENGTH_BASE**exponents


def sinusoidal_positions(positions: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Computes the encodings `PE[p, 2i] = sin(p / 10000^(2i/width))` and `PE[p, 2i+1] = cos(p / 10000^(2i/width))`.

    Args:
        positions: the positions `p`, as a tensor of any shape.
        width: the size of each encoding, which must be even.
        dtype: the dtype of the result.

    Returns:
        The encodings, `(*positions.shape, width)`.
    """
    angles = _angles(positions, width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2).to(dtype)


def sinusoidal_rotation(offset: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Computes the matrix `R` that shifts sinusoidal encodings: `PE[p + offset] = R @ PE[p]` for every position `p`.

    Args:
        offset: the number of positions to shift by, which may be negative.
        width: the size of each encoding, which must be even.
        dtype: the dtype of the result.

    Returns:
        The block-diagonal rotation matrix, `(width, width)`.
    """
    angles = _angles(torch.tensor(offset), width)
    cos, sin = angles.cos(), angles.sin()
    return torch.block_diag(*torch.stack([cos, sin, -sin, cos], dim=-1).view(-1, 2, 2)).to(dtype)


def rotary_factors(positions: Tensor, head_width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the cosines and signed sines for `rotate`. They broadcast to `(batch, seq, heads, 2, head_width / 2)`."""
    angles = _angles(positions, head_width)[:, :, None, None]
    sin = angles.sin().to(dtype)
    return angles.cos().to(dtype), torch.cat([-sin, sin], dim=-2)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rotary positions. Feature `i` of a head's first half is paired with feature `i` of its second half."""
    halves = states.view(*states.shape[:-1], 2, -1)  # `unflatten` breaks a compiled graph under a `TorchFunctionMode`.
    return (halves * cos + halves.flip(-2) * sin).flatten(-2)


def check_learned_positions(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(
            f"This text takes {length} positions, and the model has learned {limit}. Shorten it, or train a model with "
            'a larger `max_position_embeddings` or with `position_embedding_type="rotary"` or `"sinusoidal"`.'
        )


class AttentionInputs(NamedTuple):
    """Holds the attention inputs that all layers share. If `mask` is `None`, `is_causal` alone sets the pattern."""

    mask: Any
    is_causal: bool
    rotation: tuple[Tensor, Tensor] | None
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention


def _output_projection(in_width: int, config: LMToolsConfig) -> nn.Linear:
    """Returns a layer that writes to the residual stream, marked so that `_init_weights` makes it smaller."""
    projection = nn.Linear(in_width, config.hidden_size, bias=False)
    projection.writes_residual = True  # type: ignore[assignment]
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

        weights = None
        if self.config._attn_implementation == "eager":
            scores = query @ key.mT * self.head_width**-0.5
            mask = torch.full_like(scores, -torch.inf).triu(1) if shared.is_causal else shared.mask
            weights = (scores if mask is None else scores + mask).softmax(-1).to(value.dtype)
            output = weights @ value
        else:
            output = shared.attend(query, key, value, shared.mask, is_causal=shared.is_causal)
        return self.o_proj(output.transpose(1, 2).flatten(2)), weights


def _squared_relu(states: Tensor) -> Tensor:
    active = F.relu(states)
    return active * active  # Autocast would run `square` in fp32.


class _SquaredReLU(torch.autograd.Function):
    """Computes the squared ReLU, and saves only its output y for the backward pass, since dy/dx = 2 sqrt(y)."""

    @staticmethod
    def forward(ctx: Any, states: Tensor) -> Tensor:
        ctx.save_for_backward(square := _squared_relu(states))
        return square

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return 2 * grad_output * ctx.saved_tensors[0].sqrt().to(grad_output.dtype)


class FeedForward(nn.Module):
    def __init__(self, config: LMToolsConfig) -> None:
        super().__init__()
        assert config.intermediate_size is not None
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = _output_projection(config.intermediate_size, config)

    def forward(self, hidden: Tensor) -> Tensor:
        activate = _SquaredReLU.apply if torch.compiler.is_compiling() and self.training else _squared_relu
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
