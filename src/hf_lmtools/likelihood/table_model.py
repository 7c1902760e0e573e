"""Predicts a block's whole table from the few states that are known, with a Gaussian process for each position.

Two states count as alike for position `i` by the product, over the positions `j` in which they differ, of
`exp(-relevance[i, j])`. Being a product over bits, this kernel reaches all `2^n` states in two matrix products.
"""

import torch
from torch import Tensor

from .bounds import Floats
from .lattice import Ints, shown_in

# Before any data, a neighbour matters most. These were chosen on tables from a small block diffusion model.
NEAR_RELEVANCE, FAR_RELEVANCE = 0.15, 0.003
MEASURED_SHARE, EFFECT_POWER = 0.9, 0.75
NOISE = 1e-3
LEAST_FITTED = -50.0  # one impossible token would drag down the prediction for every state
MAX_FITTED_STATES = 384  # a position: the fit takes cubic time


class TableModel:
    def __init__(self, size: int) -> None:
        distance = (torch.arange(size)[:, None] - torch.arange(size)).abs().double()
        self.prior = (FAR_RELEVANCE + NEAR_RELEVANCE / distance**2).fill_diagonal_(0)
        self.size, self.relevance = size, self.prior

    def predict(self, states: Ints, log_w: Floats) -> Floats:
        """Returns `(2^n, n)`, with the known entries as they are. Each fit shows the next which positions matter."""
        known, values = torch.from_numpy(states), torch.from_numpy(log_w)
        hidden = torch.from_numpy(~shown_in(states, self.size))
        fitted = self._fit(known, hidden, values.clamp(min=LEAST_FITTED))
        self._measure_relevance(fitted, known, hidden)
        table = fitted.T.numpy()
        table[states] = log_w
        return table

    def _fit(self, states: Tensor, hidden: Tensor, log_w: Tensor) -> Tensor:
        likeness = (-self.relevance).exp()
        by_difference = _products_over_bits(likeness)
        weights, means = torch.zeros_like(by_difference), torch.zeros(self.size, 1, dtype=torch.float64)
        for position in range(self.size):
            rows = hidden[:, position].nonzero()[:, 0]
            rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), MAX_FITTED_STATES)).long()]
            fitted, values = states[rows], log_w[rows, position, None]
            gram = by_difference[position].take(fitted[:, None] ^ fitted)
            gram.diagonal().add_(NOISE)
            means[position] = values.mean()
            weights[position, fitted] = torch.cholesky_solve(values - means[position], torch.linalg.cholesky(gram))[
                :, 0
            ]
        low, high = (_kernel(part) for part in likeness.tensor_split(2, dim=1))
        return (high @ weights.view(self.size, high.shape[1], -1) @ low).flatten(1).add_(means).clamp_(max=0)

    def _measure_relevance(self, table: Tensor, states: Tensor, hidden: Tensor) -> None:
        """From how much showing `j` moves the prediction for `i`, at the known states."""
        bits = 1 << torch.arange(self.size)
        change = table[:, states[:, None] | bits] - table[:, states[:, None] & ~bits]
        effect = (change.square() * hidden.T[..., None]).sum(1).pow(EFFECT_POWER).add(1e-12).fill_diagonal_(0)
        measured = effect * self.prior.sum(1, keepdim=True) / effect.sum(1, keepdim=True)
        self.relevance = self.prior.lerp(measured, MEASURED_SHARE)


def _products_over_bits(factors: Tensor) -> Tensor:
    """For each row of `factors` and each number, the product of the factors at that number's bits."""
    products = factors.new_ones(len(factors), 1)
    for factor in factors.T:
        products = torch.cat([products, products * factor[:, None]], dim=1)
    return products


def _kernel(likeness: Tensor) -> Tensor:
    numbers = torch.arange(2 ** likeness.shape[1])
    return _products_over_bits(likeness)[:, numbers[:, None] ^ numbers]
