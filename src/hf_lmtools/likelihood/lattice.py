"""Exact values from a block's full table.

A state is a number whose bit `i` says that position `i` is shown. `log_w[..., state, i]` is the log-probability of
the true token at a hidden position `i`. The state with all positions shown is not needed, and may be left out.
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


def shown_in(states: Ints, size: int) -> Bools:
    return (states[..., None] >> np.arange(size) & 1).astype(bool)


class Level(NamedTuple):
    """The states with equally many shown positions."""

    states: Ints
    """`(states, 1)`."""
    hidden: Ints
    """`(states, hidden positions)`."""
    children: Ints
    """The state after revealing each of those."""


@functools.lru_cache(maxsize=16)
def levels(size: int) -> list[Level]:
    states = np.arange(2**size)
    shown, found = shown_in(states, size), []
    for count in range(size):
        members = states[shown.sum(1) == count]
        hidden = np.nonzero(~shown[members])[1].reshape(len(members), -1)
        found.append(Level(members[:, None], hidden, members[:, None] | 1 << hidden))
    return found


def log_sum(values: Floats) -> Floats:
    """Over the last axis; several times faster than `np.logaddexp.reduce`."""
    largest = values.max(-1)
    return largest + np.log(np.exp(values - largest[..., None]).sum(-1))


def log_sum_by(group: Ints, values: Floats, groups: int) -> Floats:
    """The log of the sum of `exp(values)` in each group; minus infinity for an empty one."""
    largest = np.full(groups, np.finfo(np.float64).min)
    np.maximum.at(largest, group, values)
    with np.errstate(divide="ignore"):
        return largest + np.log(np.bincount(group, np.exp(values - largest[group]), groups))


@functools.lru_cache(maxsize=16)
def _levels_on(device: torch.device, size: int) -> list[list[Tensor]]:
    return [[torch.as_tensor(each, device=device) for each in level] for level in levels(size)]


def log_mass_to_come(log_w: Tensor) -> Floats:
    """For each state, the sum over the orders of its hidden positions of their probability, `(..., 2^n)`."""
    size = log_w.shape[-1]
    mass = log_w.new_zeros(*log_w.shape[:-2], 2**size)
    for states, hidden, children in reversed(_levels_on(log_w.device, size)):
        mass[..., states[:, 0]] = (log_w[..., states, hidden] + mass[..., children]).logsumexp(-1)
    return mass.numpy(force=True)


def exact_log_likelihood(log_w: Floats, steps: int | None = None) -> Floats:
    """Of the any-order model, or of diffusion in `steps` steps."""
    log_w = np.asarray(log_w, dtype=np.float64)
    size = log_w.shape[-1]
    if steps is None:
        return log_mass_to_come(torch.tensor(log_w))[..., 0] - math.lgamma(size + 1)
    most = min(steps, size)
    log_choices = np.array([math.log(math.comb(steps, used)) for used in range(1, most + 1)])
    by_steps_used = _log_mass_by_steps_used(log_w.reshape(-1, *log_w.shape[-2:]), most)
    return log_sum(by_steps_used + log_choices).reshape(log_w.shape[:-2]) - size * math.log(steps)


def _log_mass_by_steps_used(log_w: Floats, most: int) -> Floats:
    """The summed probability of the ways to reveal each block in exactly `1..most` non-empty steps."""
    blocks, _, size = log_w.shape
    reached = np.full((most + 1, blocks, 2**size), -np.inf)
    reached[0, :, 0] = 0
    for count, level in enumerate(levels(size)):
        subsets = shown_in(np.arange(1, 2 ** (size - count)), size - count).T
        revealed = log_w[:, level.states, level.hidden] @ subsets
        targets = (np.arange(blocks)[:, None, None] * 2**size + level.states + (1 << level.hidden) @ subsets).ravel()
        for used in range(min(count, 1), min(count + 1, most)):
            mass = log_sum_by(targets, (reached[used][:, level.states] + revealed).ravel(), blocks * 2**size)
            reached[used + 1] = np.logaddexp(reached[used + 1], mass.reshape(blocks, -1))
    return reached[1:, :, -1].T


def exact_elbo(log_w: Floats, steps: int | None = None) -> Floats:
    """The mean of `log v` over all orders, or over all assignments to `steps` steps."""
    log_w = np.asarray(log_w, dtype=np.float64)
    size, total = log_w.shape[-1], np.zeros(log_w.shape[:-2])
    for count, level in enumerate(levels(size)):
        # How likely it is that just these `count` of the other positions are shown when one is revealed.
        if steps is None:
            chance = 1 / ((size - count) * math.comb(size, count))
        else:
            earlier = np.arange(steps) / steps
            chance = (earlier**count * (1 - earlier) ** (size - 1 - count)).mean()
        total += chance * log_w[..., level.states, level.hidden].sum((-1, -2))
    return total
