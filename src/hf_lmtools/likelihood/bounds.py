"""Estimates a block's log-likelihood `log p` from `log v`, its log-probabilities under sampled unmasking orders.

In expectation, `elbo` and `elbo_k` lie below `log p`, and `tube` and `tube_leave_one_out` lie above it. `cubo`,
`tvo_upper` and `is_vg_b` are included for comparison. With finitely many orders they have **no guarantee**, and they
often fall below `log p`.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


def elbo(log_v: ArrayLike) -> Floats:
    """Estimates the evidence lower bound (ELBO), which is the mean of `log v`.

    Args:
        log_v: the log-probability of a block under each sampled order, with shape `(..., orders)`.

    Returns:
        The lower bound in nats, with shape `(...)`.
    """
    return _floats(log_v).mean(-1)


def elbo_k(log_v: ArrayLike) -> Floats:
    """Estimates the importance-weighted lower bound `log p_K`, where `p_K` is the mean of `v` over the orders.

    Args:
        log_v: the log-probability of a block under each sampled order, with shape `(..., orders)`.

    Returns:
        The lower bound in nats, with shape `(...)`.
    """
    log_v = _floats(log_v)
    return np.logaddexp.reduce(log_v, axis=-1) - np.log(log_v.shape[-1])


def tube(log_v: ArrayLike, log_psi: ArrayLike) -> Floats:
    """Estimates the tangent upper bound `log psi + p_K / psi - 1` (Ivanov et al., 2026).

    Args:
        log_v: the log-probability of a block under each sampled order, with shape `(..., orders)`.
        log_psi: a guess of `log p`. It must not depend on the orders in `log_v`, or the result is not a bound.

    Returns:
        The upper bound in nats, with shape `(...)`. It is infinite if `p_K / psi` overflows.
    """
    with np.errstate(over="ignore"):  # An infinite upper bound is still valid, and a clipped one would not be.
        return _floats(log_psi) + np.expm1(elbo_k(log_v) - _floats(log_psi))


def tube_leave_one_out(log_v: ArrayLike) -> Floats:
    """Averages TUBE over the orders, giving each order the mean of all the others as its `psi`.

    This way no order is spent on `psi` alone.

    Args:
        log_v: the log-probability of a block under each sampled order, with shape `(..., orders)`.

    Returns:
        The upper bound in nats, with shape `(...)`.

    Raises:
        ValueError: if there are fewer than two orders.
    """
    return tube(_floats(log_v)[..., None], log_mean_of_others(log_v)).mean(-1)


def log_mean_of_others(log_v: ArrayLike) -> Floats:
    """Computes, for each order, the log of the mean of `v` over all the other orders.

    It adds a prefix sum to a suffix sum, because subtracting a dominant order from the total would round the others
    away.

    Args:
        log_v: the log-probability of a block under each sampled order, with shape `(..., orders)`.

    Returns:
        An array with the shape of `log_v`.

    Raises:
        ValueError: if there are fewer than two orders.
    """
    log_v = _floats(log_v)
    if log_v.shape[-1] < 2:
        raise ValueError(f"`log_v` has the shape {log_v.shape}. Pass at least two orders along its last axis.")
    nothing = np.full_like(log_v[..., :1], -np.inf)
    before, after = (
        np.logaddexp.accumulate(np.concatenate([nothing, each[..., :-1]], -1), axis=-1)
        for each in (log_v, log_v[..., ::-1])
    )
    return np.logaddexp(before, after[..., ::-1]) - np.log(log_v.shape[-1] - 1)


def cubo(log_v: ArrayLike, power: float = 2) -> Floats:
    """Estimates the chi upper bound (Dieng et al., 2017).

    Args:
        log_v: the log-probability of a block under each sampled order, with shape `(..., orders)`.
        power: the moment of `v` that is estimated.

    Returns:
        The estimate in nats, with shape `(...)`. It has no guarantee of lying above `log p`.
    """
    return elbo_k(power * _floats(log_v)) / power


def tvo_upper(log_v: ArrayLike, points: int = 10) -> Floats:
    """Estimates the upper Riemann sum of the thermodynamic integral (Masrani et al., 2019).

    Args:
        log_v: the log-probability of a block under each sampled order, with shape `(..., orders)`.
        points: the number of evenly spaced inverse temperatures in the sum.

    Returns:
        The estimate in nats, with shape `(...)`. It has no guarantee of lying above `log p`.
    """
    log_v = _floats(log_v)[..., None, :]
    tempered = np.arange(1, points + 1)[:, None] / points * log_v
    weights = np.exp(tempered - np.logaddexp.reduce(tempered, axis=-1, keepdims=True))
    return (weights * log_v).sum(-1).mean(-1)


def is_vg_b(log_v: ArrayLike, pairs: int = 2) -> Floats:
    """Estimates `mean log X + log mean(Y / X)`, where `X` and `Y` are group means of `v` (Struski et al., 2022).

    Args:
        log_v: the log-probability of a block under each sampled order, with shape `(..., orders)`.
        pairs: the number of `(X, Y)` pairs. The orders are split into twice as many equal groups.

    Returns:
        The estimate in nats, with shape `(...)`. It has no guarantee of lying above `log p`.

    Raises:
        ValueError: if there are fewer than `2 * pairs` orders.
    """
    log_v = _floats(log_v)
    if not (size := log_v.shape[-1] // (2 * pairs)):
        raise ValueError(f"{pairs} pairs of groups need at least {2 * pairs} orders. Pass more, or lower `pairs`.")
    groups = elbo_k(log_v[..., : 2 * pairs * size].reshape(*log_v.shape[:-1], 2, pairs, size))
    return groups[..., 0, :].mean(-1) + elbo_k(groups[..., 1, :] - groups[..., 0, :])
