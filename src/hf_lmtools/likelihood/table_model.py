"""Predicts a block's whole table from the few evaluated states, with one Gaussian process per position.

For position `i`, the kernel between two states is the product of `exp(-relevance[i, j])` over the positions `j` in
which they differ. Because it factorises over bits, a few small matrix products give the prediction for all `2^n`
states.
"""

import numpy as np
import torch
from torch import Tensor

from ..models.common.padding import pad_ids
from .bounds import Floats
from .lattice import Ints, shown_positions

# The prior says that neighbouring tokens matter most. It was tuned on tables from a small block diffusion model.
NEAR_RELEVANCE, FAR_RELEVANCE = 0.15, 0.003
MEASURED_SHARE, EFFECT_POWER = 0.9, 0.75
NOISE = 1e-3
MIN_FITTED_LOG_PROB = -50.0  # Otherwise one impossible token would drag down the prediction for every state.
MAX_FITTED_STATES = 384  # This limit is per position, because the fit takes cubic time.
BITS_AT_ONCE = 4


class TableModel:
    """Fits the Gaussian processes, and learns from each fit which positions matter to which."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, torch.device("cpu") if device.type == "mps" else device  # MPS lacks fp64.
        positions = torch.arange(size, dtype=torch.float64, device=self.device)
        distance = (positions[:, None] - positions).abs()
        self.relevance = self.prior = (FAR_RELEVANCE + NEAR_RELEVANCE / distance**2).fill_diagonal_(0)

    def predict(self, states: Ints, log_w: Floats) -> Tensor:
        """Returns the predicted table `(2^n, n)`, in which the known `states` keep their true rows `log_w`."""
        is_hidden = ~shown_positions(states, self.size)
        rows, is_row = pad_ids([_subsampled(np.flatnonzero(column)) for column in is_hidden.T], 0)
        known, values, hidden, rows, is_row = (
            torch.as_tensor(each, device=self.device) for each in (states, log_w, is_hidden, rows, is_row)
        )
        table = self._fit(known[rows], values.T.gather(1, rows).clamp(min=MIN_FITTED_LOG_PROB), is_row)
        self._measure_relevance(table, known, hidden)
        return table.T.index_copy_(0, known, values)

    def _fit(self, states: Tensor, log_w: Tensor, is_row: Tensor) -> Tensor:
        """Fits each position on its own padded states `(n, states)`, and returns the predictions `(n, 2^n)`."""
        gram = _kernel(self.relevance, states).mul_(is_row[:, None]).mul_(is_row[..., None])
        gram.diagonal(dim1=1, dim2=2).add_(NOISE)
        means = (log_w * is_row).sum(1, keepdim=True) / is_row.sum(1, keepdim=True)
        lower, weights = torch.linalg.cholesky(gram), ((log_w - means) * is_row)[..., None]
        weights = torch.linalg.solve_triangular(lower, weights, upper=False)
        weights = torch.linalg.solve_triangular(lower.mT, weights, upper=True)[..., 0]
        table = weights.new_zeros(self.size, 2**self.size).scatter_add_(1, states, weights)
        for part in self.relevance.split(BITS_AT_ONCE, dim=1):  # Each pass rotates the lowest bits to the top.
            numbers = torch.arange(2 ** part.shape[1], device=self.device).expand(self.size, -1)
            table = _kernel(part, numbers) @ table.view(self.size, -1, numbers.shape[1]).mT
        return table.flatten(1).add_(means).clamp_(max=0)

    def _measure_relevance(self, table: Tensor, states: Tensor, hidden: Tensor) -> None:
        """Updates `relevance[i, j]` from how much showing `j` changes the prediction for `i` at the known states."""
        bits = 1 << torch.arange(self.size, device=self.device)
        change = table[:, states[:, None] | bits] - table[:, states[:, None] & ~bits]
        effect = (change.square() * hidden.T[..., None]).sum(1).pow(EFFECT_POWER).add(1e-12).fill_diagonal_(0)
        measured = effect * self.prior.sum(1, keepdim=True) / effect.sum(1, keepdim=True)
        self.relevance = self.prior.lerp(measured, MEASURED_SHARE)


def _subsampled(rows: Ints) -> Ints:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_FITTED_STATES)).astype(int)]


def _kernel(relevance: Tensor, states: Tensor) -> Tensor:
    """Returns each position's kernel matrix over its own `states`, with shape `(n, states, states)`."""
    shown = (states[..., None] >> torch.arange(relevance.shape[1], device=states.device) & 1).double()
    one_hot = torch.cat([shown, 1 - shown], dim=2)
    return (one_hot * -relevance.repeat(1, 2)[:, None] @ (1 - one_hot).mT).exp_()
