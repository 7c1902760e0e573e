"""The estimators that draw nothing."""

import numpy as np

from .bounds import Floats
from .estimates import CONFIDENCE, LOG_W, MARGIN, Estimator, Request, Tally
from .lattice import exact_elbo, exact_log_likelihood, shown_in

RULES = {"left_to_right": None, "confidence": CONFIDENCE, "margin": MARGIN}
TIE = 1e-5  # positions this near the best go from left to right, or rounding would choose between equals


def from_all_states(size: int, steps: int | None) -> Estimator[list[Tally]]:
    shown = shown_in(np.arange(2**size - 1), size)
    log_w = (yield Request(shown, ~shown))[..., LOG_W]
    values = zip(exact_log_likelihood(log_w, steps).tolist(), exact_elbo(log_w, steps).tolist(), strict=True)
    return [Tally.exact(value, len(shown), elbo) for value, elbo in values]


def from_fixed_states(shown: np.ndarray, wanted: np.ndarray) -> Estimator[list[Tally]]:
    log_w = (yield Request(shown, wanted))[..., LOG_W]
    return [Tally.exact(value, len(shown)) for value in log_w[:, wanted].sum(1).tolist()]


def pseudo_log_likelihood(size: int) -> Estimator[list[Tally]]:
    """Each token given all the rest of its block (Salazar et al., 2020). No likelihood: it is not normalised."""
    alone = np.eye(size, dtype=bool)
    return from_fixed_states(~alone, alone)


def by_rule(size: int, steps: int | None, rule: str) -> Estimator[list[Tally]]:
    """The likelihood under a deterministic order (DUEL, arXiv 2603.01367), which the steps share out evenly."""
    step_of_turn = np.arange(size) * min(steps or size, size) // size
    if (answer := RULES[rule]) is None:
        step = np.unique(step_of_turn)[:, None]
        return (yield from from_fixed_states(step_of_turn < step, step_of_turn == step))
    shown, revealed, counts = np.zeros(size, dtype=bool), [], np.bincount(step_of_turn)
    for count in counts:
        answers = (yield Request(shown[None], ~shown[None]))[0, 0]
        merit = np.where(shown, -1, answers[:, answer])
        chosen = ((merit.max() - merit) // TIE).argsort(kind="stable")[:count]
        shown[chosen] = True
        revealed.append(answers[chosen])
    return [in_one_order(np.concatenate(revealed), len(counts))]


def in_one_order(answers: Floats, states: int) -> Tally:
    """From each token's answers at the moment when it is revealed, `(tokens, answers)`."""
    tally = Tally.exact(float(answers[:, LOG_W].sum()), states)
    if answers.shape[1] > CONFIDENCE:
        tally.surprises = int((np.exp(answers[:, LOG_W]) < answers[:, CONFIDENCE] * (1 - TIE)).sum())
    return tally
