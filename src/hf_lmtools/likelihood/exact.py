"""Implements the estimators that sample nothing."""

import numpy as np

from .bounds import Floats
from .estimates import CONFIDENCE, LOG_PROB, MARGIN, Estimator, Request, Tally
from .lattice import exact_elbo, exact_log_likelihood, shown_positions

RULES = {"left_to_right": None, "confidence": CONFIDENCE, "margin": MARGIN}
TIE_TOLERANCE = 1e-5  # Positions this close to the best go left to right, so that rounding does not break ties.


def from_all_states(size: int, steps: int | None) -> Estimator[list[Tally]]:
    """Evaluates every state of a block, and computes its exact log-likelihood and ELBO."""
    shown = shown_positions(np.arange(2**size - 1), size)
    log_w = (yield Request(shown, ~shown))[..., LOG_PROB]
    values = zip(exact_log_likelihood(log_w, steps).tolist(), exact_elbo(log_w, steps).tolist(), strict=True)
    return [Tally.exact(value, len(shown), elbo) for value, elbo in values]


def from_fixed_states(shown: np.ndarray, wanted: np.ndarray) -> Estimator[list[Tally]]:
    """Sums the log-probabilities at the `wanted` positions of the given states."""
    log_w = (yield Request(shown, wanted))[..., LOG_PROB]
    return [Tally.exact(value, len(shown)) for value in log_w[:, wanted].sum(1).tolist()]


def pseudo_log_likelihood(size: int) -> Estimator[list[Tally]]:
    """Scores each token given the rest of its block (Salazar et al., 2020). The result is not normalised."""
    alone = np.eye(size, dtype=bool)
    return from_fixed_states(~alone, alone)


def by_rule(size: int, steps: int | None, rule: str) -> Estimator[list[Tally]]:
    """Computes the likelihood under a deterministic unmasking order (DUEL, arXiv 2603.01367).

    With `steps`, the tokens are divided evenly between the steps.
    """
    step_by_rank = np.arange(size) * min(steps or size, size) // size
    if (column := RULES[rule]) is None:
        step = np.unique(step_by_rank)[:, None]
        return (yield from from_fixed_states(step_by_rank < step, step_by_rank == step))
    shown, revealed, counts = np.zeros(size, dtype=bool), [], np.bincount(step_by_rank)
    for count in counts:
        stats = (yield Request(shown[None], ~shown[None]))[0, 0]
        priority = np.where(shown, -1, stats[:, column])
        chosen = ((priority.max() - priority) // TIE_TOLERANCE).argsort(kind="stable")[:count]
        shown[chosen] = True
        revealed.append(stats[chosen])
    return [in_one_order(np.concatenate(revealed), len(counts))]


def in_one_order(stats: Floats, states: int) -> Tally:
    """Tallies one order, from the statistics `(tokens, stats)` of each token at the moment it is unmasked."""
    tally = Tally.exact(float(stats[:, LOG_PROB].sum()), states)
    if stats.shape[1] > CONFIDENCE:
        tally.non_greedy_tokens = int((np.exp(stats[:, LOG_PROB]) < stats[:, CONFIDENCE] * (1 - TIE_TOLERANCE)).sum())
    return tally
