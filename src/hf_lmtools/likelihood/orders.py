"""Brackets the likelihood from uniformly sampled orders, which works for any block size and any number of steps."""

import numpy as np

from . import bounds
from .bounds import Floats
from .estimates import LOG_PROB, Estimator, Request, Tally

MIN_EFFECTIVE_ORDERS = 2


def states_for(orders: int, size: int, steps: int | None) -> int:
    """Returns the most states that this many orders can need."""
    return 1 + orders * (min(steps or size, size) - 1)


def sample_orders(
    size: int, steps: int | None, budget: int, random: np.random.Generator
) -> Estimator[tuple[Floats, int]]:
    """Samples as many orders as fit the budget, and returns each one's `log v` and the number of states evaluated.

    Only the steps that unmask a token need a state, and no state is evaluated twice. The number of orders allows for
    the fully masked state, which all of them share. Other states that happen to be shared do not buy more orders,
    because that would bias the sample.
    """
    count = (budget - 1) // max(min(steps or size, size) - 1, 1)
    times = random.random((count, size)).argsort(1) if steps is None else random.integers(steps, size=(count, size))
    span = steps or size
    step_ids, step_index = np.unique(times + span * np.arange(count)[:, None], return_inverse=True)
    before = times[step_ids // span] < step_ids[:, None] % span
    packed = np.packbits(before, axis=1)
    _, first, state = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    wanted, entries = np.zeros((len(first), size), dtype=bool), (state[step_index], np.arange(size))
    wanted[entries] = True
    log_w = (yield Request(before[first], wanted))[0, ..., LOG_PROB]
    return log_w[entries].sum(1), len(first)


def leave_one_out(size: int, steps: int | None, budget: int, random: np.random.Generator) -> Estimator[list[Tally]]:
    """Computes both bounds from all orders, which gives about half the width of splitting them into two halves."""
    log_v, states = yield from sample_orders(size, steps, budget, random)
    return [_tally(log_v, bounds.tube(log_v[:, None], bounds.log_mean_of_others(log_v)), states)]


def as_in_the_paper(
    size: int, steps: int | None, budget: int, random: np.random.Generator, log_psi: float | None = None
) -> Estimator[list[Tally]]:
    """Follows the TUBE paper: half of the orders give `psi`, and the other half give both bounds.

    If `log_psi` is given by a causal surrogate, all the orders go to the bounds.
    """
    all_log_v, states = yield from sample_orders(size, steps, budget, random)
    log_v = all_log_v
    if log_psi is None:
        log_v, log_psi = all_log_v[len(all_log_v) // 2 :], float(bounds.elbo_k(all_log_v[: len(all_log_v) // 2]))
    tally = _tally(log_v, bounds.tube(log_v[:, None], log_psi), states)
    others = {"cubo": bounds.cubo(all_log_v), "tvo": bounds.tvo_upper(all_log_v), "is_vg_b": bounds.is_vg_b(all_log_v)}
    tally.no_guarantee = {name: float(estimate) for name, estimate in others.items()}
    return [tally]


def _tally(log_v: Floats, upper_by_order: Floats, states: int) -> Tally:
    lower, count = float(bounds.elbo_k(log_v)), len(log_v)
    ratios = np.exp(log_v - lower)
    jackknife = (count - 1) * bounds.log_mean_of_others(log_v).var()  # The delta method underestimates this variance.
    with np.errstate(over="ignore", invalid="ignore"):
        upper_variance = np.nan_to_num(upper_by_order.var(ddof=1) / count, nan=np.inf, posinf=np.inf)
    return Tally(
        lower=lower,
        upper=float(upper_by_order.mean()),
        elbo=float(bounds.elbo(log_v)),
        lower_variance=float(jackknife),
        upper_variance=float(upper_variance),
        states=states,
        blocks=1,
        sampled_blocks=1,
        unreliable_blocks=int(count / np.square(ratios).mean() < MIN_EFFECTIVE_ORDERS),
    )
