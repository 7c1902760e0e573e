"""A bracket for the any-order model that spends its states where a predicted table puts the probability.

Uniform orders give a first prediction. Then each walk goes down the lattice level by level, keeping every state that
is known and a random few of the others, each divided by its chance of being kept. So whatever the prediction, a
walk's sum is an unbiased estimate of `p`, given all that came before it. `psi` is the predicted `p` before the last
walk, and so depends on none of its draws.
"""

import math

import numpy as np
import torch

from . import bounds
from .bounds import Floats
from .estimates import LOG_W, Estimator, Request, Tally
from .lattice import Ints, log_mass_to_come, log_sum_by, shown_in
from .table_model import TableModel

MAX_SIZE = 18  # the prediction holds all 2^n states
MIN_ORDERS_IN_BUDGET = 16
MIN_PILOT_ORDERS, PILOT_SHARE = 8, 0.25
WALK_SHARES = (0.6, 1.0)  # of the budget that is left
# A prediction is never trusted fully: its odds are softened, and a share of the choices is uniform.
TRUST, UNIFORM_SHARE = 0.75, 0.02
SHAKY_LOG_RATIO = 2.0


def suits(size: int, steps: int | None, budget: int) -> bool:
    return steps is None and size <= MAX_SIZE and budget >= MIN_ORDERS_IN_BUDGET * size


class KnownStates:
    """The states evaluated so far. None is paid for twice."""

    def __init__(self, size: int) -> None:
        self.size, self.states, self.log_w = size, np.empty(0, dtype=np.int64), np.empty((0, size))

    def lacks(self, states: Ints) -> np.ndarray:
        return ~np.isin(states, self.states)

    def look_up(self, states: Ints) -> Estimator[Floats]:
        if len(new := np.setdiff1d(states, self.states)):
            shown = shown_in(new, self.size)
            log_w = (yield Request(shown, ~shown))[0, ..., LOG_W]
            places = self.states.searchsorted(new)
            self.states, self.log_w = np.insert(self.states, places, new), np.insert(self.log_w, places, log_w, axis=0)
        return self.log_w[self.states.searchsorted(states)]


def guided(
    size: int, budget: int, random: np.random.Generator, device: torch.device | str = "cpu"
) -> Estimator[list[Tally]]:
    known, model = KnownStates(size), TableModel(size, torch.device(device))
    orders = random.random((max(MIN_PILOT_ORDERS, int(PILOT_SHARE * budget / size)), size)).argsort(1)
    log_w = yield from known.look_up((1 << orders).cumsum(1) - (1 << orders))
    elbo = bounds.elbo(np.take_along_axis(log_w, orders[..., None], -1).sum((1, 2)))

    for share in WALK_SHARES:
        to_come = log_mass_to_come(model.predict(known.states, known.log_w))
        log_sum = yield from _walk(known, to_come, int(share * (budget - len(known.states))), random)
    log_p, log_psi = (float(value) - math.lgamma(size + 1) for value in (log_sum, to_come[0]))
    upper = float(bounds.tube([log_p], log_psi))
    # One walk shows no spread. Its squared distance from `psi` averages to its variance plus `psi`'s squared error.
    miss, excess = log_p - log_psi, upper - log_psi
    counts = (len(known.states), 1, 1, int(abs(miss) > SHAKY_LOG_RATIO))
    return [Tally(log_p, upper, float(elbo), miss * miss, excess * excess, *counts)]


def _walk(known: KnownStates, to_come: Floats, allowance: int, random: np.random.Generator) -> Estimator[float]:
    """Returns the log of an unbiased estimate of the sum over all orders, for at most `allowance` new states."""
    size, states, mass = known.size, np.zeros(1, dtype=np.int64), np.zeros(1)
    # The nearer the end, the better the mass to come is predicted; and the outer levels have few states.
    need = np.sqrt([(size - level) * min(math.comb(size, level), allowance / size) for level in range(size)])
    for level in range(size):
        quota = int(np.clip(allowance * need[level] / need[level:].sum(), 1, allowance - (size - 1 - level)))
        is_new, chances = known.lacks(states), np.ones(len(states))
        chances[is_new] = _chances(mass[is_new] + to_come[states[is_new]], quota)
        kept = ~is_new
        kept[is_new] = _draw(chances[is_new], random)
        allowance -= int(kept[is_new].sum())
        states, mass = states[kept], mass[kept] - np.log(chances[kept])

        log_w = yield from known.look_up(states)
        parents, positions = np.nonzero(~shown_in(states, size))
        states, child = np.unique(states[parents] | 1 << positions, return_inverse=True)
        mass = log_sum_by(child, mass[parents] + log_w[parents, positions], len(states))
    return float(mass[0])


def _chances(log_promise: Floats, quota: int) -> Floats:
    """In proportion to the promise but at most 1, and summing to `quota`."""
    if len(log_promise) <= quota:
        return np.ones_like(log_promise)
    odds = np.exp(TRUST * (log_promise - log_promise.max()))
    odds += UNIFORM_SHARE * odds.mean()
    without_the_best = np.sort(odds).cumsum()[::-1][:quota]
    return np.minimum(odds / (without_the_best / np.arange(quota, 0, -1)).min(), 1)


def _draw(chances: Floats, random: np.random.Generator) -> np.ndarray:
    """Systematic sampling: each is kept with its chance, and exactly as many are kept as the chances sum to."""
    return np.diff(np.floor(chances.cumsum() + random.random()), prepend=0) > 0
