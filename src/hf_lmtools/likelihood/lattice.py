"""Computes a block's exact log-likelihood and ELBO from its full table, by dynamic programming over its states.

A state is an integer whose bit `i` is set if position `i` is shown. `log_w[..., state, i]` is the log-probability of
the true token at the masked position `i`. The state with all positions shown is not needed, and may be left out.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .bounds import Floats

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def shown_positions(states: Ints, size: int) -> Bools:
    """Unpacks integer states into boolean masks of their shown positions, with shape `(..., size)`."""
    return (states[..., None] >> np.arange(size) & 1).astype(bool)


class Level(NamedTuple):
    """Holds all the states that have the same number of shown positions."""

    states: Ints
    """Lists the states, with shape `(states, 1)`."""
    hidden: Ints
    """Lists the masked positions of each state, with shape `(states, masked positions)`."""
    children: Ints
    """Gives the state that results from unmasking each of those positions."""


@functools.lru_cache(maxsize=16)
def levels(size: int) -> list[Level]:
    states = np.arange(2**size)
    shown, found = shown_positions(states, size), []
    for count in range(size):
        members = states[shown.sum(1) == count]
        hidden = np.nonzero(~shown[members])[1].reshape(len(members), -1)
        found.append(Level(members[:, None], hidden, members[:, None] | 1 << hidden))
    return found


def log_sum(values: Floats) -> Floats:
    """Computes log-sum-exp over the last axis, several times faster than `np.logaddexp.reduce`."""
    largest = values.max(-1)
    return largest + np.log(np.exp(values - largest[..., None]).sum(-1))


def log_sum_by(group: Ints, values: Floats, groups: int) -> Floats:
    """Computes the log-sum-exp of `values` within each group. An empty group gets minus infinity."""
    largest = np.full(groups, np.finfo(np.float64).min)
    np.maximum.at(largest, group, values)
    with np.errstate(divide="ignore"):
        return largest + np.log(np.bincount(group, np.exp(values - largest[group]), groups))


@functools.lru_cache(maxsize=16)
def _levels_on(device: torch.device, size: int) -> list[list[Tensor]]:
    return [[torch.as_tensor(each, device=device) for each in level] for level in levels(size)]


def log_remaining_mass(log_w: Tensor) -> Floats:
    """Returns, for each state, the log-probability of its masked tokens summed over their orders: `(..., 2^n)`."""
    size = log_w.shape[-1]
    mass = log_w.new_zeros(*log_w.shape[:-2], 2**size)
    for states, hidden, children in reversed(_levels_on(log_w.device, size)):
        mass[..., states[:, 0]] = (log_w[..., states, hidden] + mass[..., children]).logsumexp(-1)
    return mass.numpy(force=True)


def exact_log_likelihood(log_w: Floats, steps: int | None = None) -> Floats:
    """Computes a block's exact log-likelihood by summing over all unmasking orders.

    This works on a table that you already have. To score texts with a model, use `log_likelihood`.

    Args:
        log_w: the table of a block of `n` tokens, with shape `(..., 2^n, n)`. `log_w[..., state, i]` is the
            log-probability of the true token at the masked position `i`, where bit `j` of `state` is set if position
            `j` is shown. Entries at shown positions are ignored, and the last state may be left out.
        steps: the number of diffusion steps, from which each position draws its own uniformly. With `None`, the tokens
            are unmasked one at a time in a uniformly random order.

    Returns:
        The log-likelihood in nats, with shape `(...)`.

    Example:
        ```python
        import numpy as np
        from hf_lmtools import exact_log_likelihood

        # The rows are the states of a block of two tokens. A shown position's entry is ignored.
        log_w = np.log([[0.5, 0.2], [1.0, 0.6], [0.9, 1.0]])  # none shown, first shown, second shown
        assert np.isclose(np.exp(exact_log_likelihood(log_w)), (0.5 * 0.6 + 0.2 * 0.9) / 2)
        assert np.isclose(np.exp(exact_log_likelihood(log_w, steps=1)), 0.5 * 0.2)
        ```
    """
    log_w = np.asarray(log_w, dtype=np.float64)
    size = log_w.shape[-1]
    if steps is None:
        return log_remaining_mass(torch.tensor(log_w))[..., 0] - math.lgamma(size + 1)
    max_used = min(steps, size)
    log_choices = np.array([math.log(math.comb(steps, used)) for used in range(1, max_used + 1)])
    by_steps_used = _log_mass_by_steps_used(log_w.reshape(-1, *log_w.shape[-2:]), max_used)
    return log_sum(by_steps_used + log_choices).reshape(log_w.shape[:-2]) - size * math.log(steps)


def _log_mass_by_steps_used(log_w: Floats, max_used: int) -> Floats:
    """Returns the log of the summed probability of all schedules with exactly `1..max_used` non-empty steps."""
    blocks, _, size = log_w.shape
    reached = np.full((max_used + 1, blocks, 2**size), -np.inf)
    reached[0, :, 0] = 0
    for count, level in enumerate(levels(size)):
        subsets = shown_positions(np.arange(1, 2 ** (size - count)), size - count).T
        revealed = log_w[:, level.states, level.hidden] @ subsets
        targets = (np.arange(blocks)[:, None, None] * 2**size + level.states + (1 << level.hidden) @ subsets).ravel()
        for used in range(min(count, 1), min(count + 1, max_used)):
            mass = log_sum_by(targets, (reached[used][:, level.states] + revealed).ravel(), blocks * 2**size)
            reached[used + 1] = np.logaddexp(reached[used + 1], mass.reshape(blocks, -1))
    return reached[1:, :, -1].T


def exact_elbo(log_w: Floats, steps: int | None = None) -> Floats:
    """Computes a block's exact ELBO, which is its mean log-probability over all unmasking orders.

    Args:
        log_w: the table of a block of `n` tokens, with shape `(..., 2^n, n)`. `log_w[..., state, i]` is the
            log-probability of the true token at the masked position `i`, where bit `j` of `state` is set if position
            `j` is shown. Entries at shown positions are ignored, and the last state may be left out.
        steps: the number of diffusion steps, from which each position draws its own uniformly. With `None`, the tokens
            are unmasked one at a time in a uniformly random order.

    Returns:
        The ELBO in nats, with shape `(...)`. It is never above `exact_log_likelihood`.
    """
    log_w = np.asarray(log_w, dtype=np.float64)
    size, total = log_w.shape[-1], np.zeros(log_w.shape[:-2])
    for count, level in enumerate(levels(size)):
        # This is the probability that exactly one given set of `count` positions is shown when another is unmasked.
        if steps is None:
            probability = 1 / ((size - count) * math.comb(size, count))
        else:
            earlier = np.arange(steps) / steps
            probability = (earlier**count * (1 - earlier) ** (size - 1 - count)).mean()
        total += probability * log_w[..., level.states, level.hidden].sum((-1, -2))
    return total
