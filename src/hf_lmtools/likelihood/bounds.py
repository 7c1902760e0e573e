"""Estimates of `log p` from `log v`, the log-probabilities of a block under sampled orders, along the last axis.

`elbo` and `elbo_k` lie below `log p` in expectation, and `tube` and `tube_leave_one_out` above. `cubo`, `tvo_upper`
and `is_vg_b` are here for comparison: with finitely many orders they have **no guarantee** and often fall below.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


def elbo(log_v: ArrayLike) -> Floats:
    return _floats(log_v).mean(-1)


def elbo_k(log_v: ArrayLike) -> Floats:
    """`log p_K`, where `p_K` is the mean of `v`."""
    log_v = _floats(log_v)
    return np.logaddexp.reduce(log_v, axis=-1) - np.log(log_v.shape[-1])


def tube(log_v: ArrayLike, log_psi: ArrayLike) -> Floats:
    """`log psi + p_K / psi - 1` (Ivanov et al., 2026). `psi` must not depend on these draws, or this is no bound."""
    with np.errstate(over="ignore"):  # an infinite bound is a true one, and clipping it would not be
        return _floats(log_psi) + np.expm1(elbo_k(log_v) - _floats(log_psi))


def tube_leave_one_out(log_v: ArrayLike) -> Floats:
    """TUBE of each order with the mean of all the others as `psi`, averaged. No order is spent on `psi` alone."""
    return tube(_floats(log_v)[..., None], log_mean_of_others(log_v)).mean(-1)


def log_mean_of_others(log_v: ArrayLike) -> Floats:
    """From the sums before and after each: taking it from the total would lose the others where one dominates."""
    log_v = _floats(log_v)
    if log_v.shape[-1] < 2:
        raise ValueError("Leaving one order out takes at least two. Pass more.")
    nothing = np.full_like(log_v[..., :1], -np.inf)
    before, after = (
        np.logaddexp.accumulate(np.concatenate([nothing, each[..., :-1]], -1), axis=-1)
        for each in (log_v, log_v[..., ::-1])
    )
    return np.logaddexp(before, after[..., ::-1]) - np.log(log_v.shape[-1] - 1)


def cubo(log_v: ArrayLike, power: float = 2) -> Floats:
    """The chi upper bound (Dieng et al., 2017). No guarantee."""
    return elbo_k(power * _floats(log_v)) / power


def tvo_upper(log_v: ArrayLike, points: int = 10) -> Floats:
    """The upper Riemann sum of the thermodynamic integral (Masrani et al., 2019). No guarantee."""
    log_v = _floats(log_v)[..., None, :]
    tempered = np.arange(1, points + 1)[:, None] / points * log_v
    weights = np.exp(tempered - np.logaddexp.reduce(tempered, axis=-1, keepdims=True))
    return (weights * log_v).sum(-1).mean(-1)


def is_vg_b(log_v: ArrayLike, pairs: int = 2) -> Floats:
    """`mean log X + log mean(Y / X)` over pairs of group means (Struski et al., 2022). No guarantee."""
    log_v = _floats(log_v)
    if not (size := log_v.shape[-1] // (2 * pairs)):
        raise ValueError(f"{pairs} pairs of groups take at least {2 * pairs} orders. Pass more, or fewer `pairs`.")
    groups = elbo_k(log_v[..., : 2 * pairs * size].reshape(*log_v.shape[:-1], 2, pairs, size))
    return groups[..., 0, :].mean(-1) + elbo_k(groups[..., 1, :] - groups[..., 0, :])
