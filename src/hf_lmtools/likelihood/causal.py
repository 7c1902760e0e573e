"""A causal model's exact log-probabilities."""

from collections.abc import Sequence

import numpy as np

from ..models.common.padding import pad_ids
from .bounds import Floats
from .network import Network
from .windows import Window


def token_answers(network: Network, start_ids: list[int], windows: Sequence[Window]) -> list[Floats]:
    """For each window, `(scored tokens, answers)`. Each begins with `start_ids`: many models fail without theirs."""
    rows = [np.concatenate([start_ids, each.ids[each.start : each.stop - 1]]) for each in windows]
    counts, found = [window.stop - window.first for window in windows], [np.empty(0)] * len(windows)
    waiting = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    while waiting:
        batch = [waiting.pop() for _ in range(min(network.rows_per_call(len(rows[waiting[-1]])), len(waiting)))]
        ids, _ = pad_ids([rows[index] for index in batch], 0)  # no token sees the padding on its right
        read = [row * ids.shape[1] + len(rows[index]) + np.arange(-counts[index], 0) for row, index in enumerate(batch)]
        targets = np.concatenate([windows[index].ids[windows[index].first : windows[index].stop] for index in batch])
        answers = network.answers(ids.to(network.device), read, targets, use_cache=False)
        for index, values in zip(batch, answers, strict=True):
            found[index] = values
    return found
