"""Sinusoidal, learned and rotary positions. Nothing is tabulated, so a model's dtype cannot round a position."""

import torch
from torch import Tensor

BASE = 10_000


def _angles(positions: Tensor, width: int) -> Tensor:
    """In fp64, since fp32 is off by a thousandth of a radian at position 10,000. Apple's GPUs have only fp32."""
    dtype = torch.float32 if positions.is_mps else torch.float64
    return positions[..., None] * BASE ** (torch.arange(0, width, 2, dtype=dtype, device=positions.device) / -width)


def sinusoidal_positions(positions: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`PE[p, 2i] = sin(p / 10000^(2i/width))` and `PE[p, 2i+1] = cos(...)`, for positions of any shape."""
    angles = _angles(positions, width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2).to(dtype)


def sinusoidal_rotation(offset: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix `R` `(width, width)` with `PE[p + offset] = R @ PE[p]` for every `p`."""
    angles = _angles(torch.tensor(offset), width)
    cos, sin = angles.cos(), angles.sin()
    return torch.block_diag(*torch.stack([cos, sin, -sin, cos], dim=-1).view(-1, 2, 2)).to(dtype)


def rotary_factors(positions: Tensor, head_width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cosines and the signed sines for `rotate`, which broadcast to `(batch, seq, heads, 2, head_width / 2)`."""
    angles = _angles(positions, head_width)[:, :, None, None]
    sin = angles.sin().to(dtype)
    return angles.cos().to(dtype), torch.cat([-sin, sin], dim=-2)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns feature `i` of a head's first half together with feature `i` of its second."""
    halves = states.view(*states.shape[:-1], 2, -1)  # `unflatten` would break a compiled graph under `fast_linear`
    return (halves * cos + halves.flip(-2) * sin).flatten(-2)


def check_learned_positions(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(
            f"This text takes {length} positions, and the model has learned {limit}. Shorten it, or train a model with "
            'a larger `max_position_embeddings` or with `position_embedding_type="rotary"` or `"sinusoidal"`.'
        )
