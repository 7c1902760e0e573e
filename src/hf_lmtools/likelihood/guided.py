"""Brackets the any-order likelihood by importance sampling, guided by a prediction of the block's table.

A few uniform orders give the first prediction. Each walk then descends the lattice of states, unmasking one more token
per level. It keeps every state that is already evaluated and a random few of the others, and divides each state's mass
by its probability of being kept. A walk's sum is therefore an unbiased estimate of `p` given all earlier samples,
however poor the prediction is. `psi` is the predicted `p` before the last walk, so it depends on none of that walk's
samples.
"""

import math

import numpy as np
import torch

from . import bounds
from .bounds import Floats
from .estimates import LOG_PROB, Estimator, Request, Tally
from .lattice import Ints, log_remaining_mass, log_sum_by, shown_positions
from .table_model import TableModel

MAX_SIZE = 18  # The predicted table holds all 2^n states.
MIN_ORDERS_IN_BUDGET = 16
MIN_PILOT_ORDERS, PILOT_SHARE = 8, 0.25
WALK_SHARES = (0.6, 1.0)  # Each walk spends this share of the remaining budget.
# The prediction may be wrong, so the sampling weights are tempered and mixed with a uniform share.
SHARPNESS, UNIFORM_SHARE = 0.75, 0.02
MAX_RELIABLE_LOG_RATIO = 2.0


def is_applicable(size: int, steps: int | None, budget: int) -> bool:
    return steps is None and size <= MAX_SIZE and budget >= MIN_ORDERS_IN_BUDGET * size


class KnownStates:
    """Caches the table rows of the states evaluated so far, so that no state is evaluated twice."""

    def __init__(self, size: int) -> None:
        self.size, self.states, self.log_w = size, np.empty(0, dtype=np.int64), np.empty((0, size))

    def look_up(self, states: Ints) -> Estimator[Floats]:
        if len(new := np.setdiff1d(states, self.states)):
            shown = shown_positions(new, self.size)
            log_w = (yield Request(shown, ~shown))[0, ..., LOG_PROB]
            places = self.states.searchsorted(new)
            self.states, self.log_w = np.insert(self.states, places, new), np.insert(self.log_w, places, log_w, axis=0)
        return self.log_w[self.states.searchsorted(states)]


def guided(
    size: int, budget: int, random: np.random.Generator, device: torch.device | str = "cpu"
) -> Estimator[list[Tally]]:
    """Brackets the likelihood of a block of `size` tokens, evaluating at most `budget` states."""
    known, model = KnownStates(size), TableModel(size, torch.device(device))
    orders = random.random((max(MIN_PILOT_ORDERS, int(PILOT_SHARE * budget / size)), size)).argsort(1)
    log_w = yield from known.look_up((1 << orders).cumsum(1) - (1 << orders))
    elbo = bounds.elbo(np.take_along_axis(log_w, orders[..., None], -1).sum((1, 2)))

    for share in WALK_SHARES:
        remaining = log_remaining_mass(model.predict(known.states, known.log_w))
        log_sum = yield from _walk(known, remaining, int(share * (budget - len(known.states))), random)
    log_p, log_psi = (float(value) - math.lgamma(size + 1) for value in (log_sum, remaining[0]))
    upper = float(bounds.tube([log_p], log_psi))
    # One walk has no sample variance. Its squared distance from `psi` overestimates it by `psi`'s squared error.
    lower_gap, upper_gap = log_p - log_psi, upper - log_psi
    counts = (len(known.states), 1, 1, int(abs(lower_gap) > MAX_RELIABLE_LOG_RATIO))
    return [Tally(log_p, upper, float(elbo), lower_gap * lower_gap, upper_gap * upper_gap, *counts)]


def _walk(known: KnownStates, remaining: Floats, allowance: int, random: np.random.Generator) -> Estimator[float]:
    """Returns the log of an unbiased estimate of the sum over all orders, using at most `allowance` new states."""
    size, states, mass = known.size, np.zeros(1, dtype=np.int64), np.zeros(1)
    # Late levels need fewer samples, as their remaining mass is predicted better. The outer levels have few states.
    demand = np.sqrt([(size - level) * min(math.comb(size, level), allowance / size) for level in range(size)])
    for level in range(size):
        quota = int(np.clip(allowance * demand[level] / demand[level:].sum(), 1, allowance - (size - 1 - level)))
        is_new, keep_probs = ~np.isin(states, known.states), np.ones(len(states))
        keep_probs[is_new] = _keep_probabilities(mass[is_new] + remaining[states[is_new]], quota)
        kept = ~is_new
        kept[is_new] = _systematic_sample(keep_probs[is_new], random)
        allowance -= int(kept[is_new].sum())
        states, mass = states[kept], mass[kept] - np.log(keep_probs[kept])

        log_w = yield from known.look_up(states)
        parents, positions = np.nonzero(~shown_positions(states, size))
        states, child = np.unique(states[parents] | 1 << positions, return_inverse=True)
        mass = log_sum_by(child, mass[parents] + log_w[parents, positions], len(states))
    return float(mass[0])


def _keep_probabilities(log_priority: Floats, quota: int) -> Floats:
    """Returns probabilities that sum to `quota`, in proportion to the tempered priorities but capped at 1."""
    if len(log_priority) <= quota:
        return np.ones_like(log_priority)
    weights = np.exp(SHARPNESS * (log_priority - log_priority.max()))
    weights += UNIFORM_SHARE * weights.mean()
    tail_sums = np.sort(weights).cumsum()[::-1][:quota]
    return np.minimum(weights / (tail_sums / np.arange(quota, 0, -1)).min(), 1)


def _systematic_sample(keep_probs: Floats, random: np.random.Generator) -> np.ndarray:
    """Keeps each item with its probability, and keeps exactly as many items as the probabilities sum to."""
    return np.diff(np.floor(keep_probs.cumsum() + random.random()), prepend=0) > 0
