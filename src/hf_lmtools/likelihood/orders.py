"""Brackets from uniformly sampled orders, which work for a block of any size and for any number of steps."""

import numpy as np

from . import bounds
from .bounds import Floats
from .estimates import LOG_W, Estimator, Request, Tally

MIN_EFFECTIVE_ORDERS = 2


def affordable_orders(size: int, steps: int | None, budget: int) -> int:
    """All orders share the empty state. Others that happen to be shared buy no more orders, which would bias them."""
    return (budget - 1) // max(min(steps or size, size) - 1, 1)


def states_for(orders: int, size: int, steps: int | None) -> int:
    return 1 + orders * (min(steps or size, size) - 1)


def sample_orders(
    size: int, steps: int | None, count: int, random: np.random.Generator
) -> Estimator[tuple[Floats, int]]:
    """Returns each order's `log v`, and how many states that took. No state is evaluated twice."""
    times = random.random((count, size)).argsort(1) if steps is None else random.integers(steps, size=(count, size))
    span = steps or size
    moments, moment = np.unique(times + span * np.arange(count)[:, None], return_inverse=True)  # the non-empty steps
    before = times[moments // span] < moments[:, None] % span
    packed = np.packbits(before, axis=1)
    _, first, state = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    wanted, entries = np.zeros((len(first), size), dtype=bool), (state[moment], np.arange(size))
    wanted[entries] = True
    log_w = (yield Request(before[first], wanted))[0, ..., LOG_W]
    return log_w[entries].sum(1), len(first)


def leave_one_out(size: int, steps: int | None, budget: int, random: np.random.Generator) -> Estimator[list[Tally]]:
    """Both ends from all orders, for about half the width that two halves give."""
    log_v, states = yield from sample_orders(size, steps, affordable_orders(size, steps, budget), random)
    return [_tally(log_v, bounds.tube(log_v[:, None], bounds.log_mean_of_others(log_v)), states)]


def as_in_the_paper(
    size: int, steps: int | None, budget: int, random: np.random.Generator, log_psi: float | None = None
) -> Estimator[list[Tally]]:
    """Half of the orders give `psi`, unless a causal model does, and the rest give both ends."""
    every, states = yield from sample_orders(size, steps, affordable_orders(size, steps, budget), random)
    log_v = every
    if log_psi is None:
        log_v, log_psi = every[len(every) // 2 :], float(bounds.elbo_k(every[: len(every) // 2]))
    tally = _tally(log_v, bounds.tube(log_v[:, None], log_psi), states)
    estimates = {"cubo": bounds.cubo(every), "tvo": bounds.tvo_upper(every), "is_vg_b": bounds.is_vg_b(every)}
    tally.comparisons = {name: float(value) for name, value in estimates.items()}
    return [tally]


def _tally(log_v: Floats, upper_by_order: Floats, states: int) -> Tally:
    lower, count = float(bounds.elbo_k(log_v)), len(log_v)
    ratios = np.exp(log_v - lower)
    jackknife = (count - 1) * bounds.log_mean_of_others(log_v).var()  # the first-order formula runs too small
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
        shaky_blocks=int(count / np.square(ratios).mean() < MIN_EFFECTIVE_ORDERS),
    )
