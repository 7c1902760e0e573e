"""Products of a few rows with a matrix that is read only once, as in the attention of a decoding step."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from .fast_linear import runs_onednn

MAX_ROWS = 4  # each takes a pass over the matrix


def thin_product(rows: Tensor, matrices: Tensor) -> Tensor:
    """`rows @ matrices`, of equal batch shapes.

    A CPU's matrix product first repacks the matrix, which takes longer than summing its rows as an embedding bag.
    """
    is_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    if not (is_inference and rows.shape[-2] <= MAX_ROWS and runs_onednn(rows.device) and matrices.is_contiguous()):
        return rows @ matrices
    members, starts = _bags(rows.shape[:-2].numel(), *rows.shape[-2:])
    table, factors = matrices.flatten(0, -2), rows.to(matrices.dtype).flatten()
    return F.embedding_bag(members, table, starts, mode="sum", per_sample_weights=factors).view(*rows.shape[:-1], -1)


@functools.lru_cache(4)  # the keys and values of self- and cross-attention
def _bags(batch: int, rows: int, length: int) -> tuple[Tensor, Tensor]:
    members = torch.arange(batch * length, device="cpu").view(batch, 1, length).expand(-1, rows, -1)
    return members.flatten(), torch.arange(batch * rows, device="cpu") * length
