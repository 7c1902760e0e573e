"""Decides each batch's rows from the batch's number alone, so that a resumed run repeats the same batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch.utils.data import Dataset


@dataclass(frozen=True)
class BatchPlan:
    """Says which rows one batch holds."""

    block: np.ndarray
    """The dataset indices of this process's rows in the batch's block."""
    rows: list[int]
    """The dataset indices of the batch's rows."""
    turn: int
    """How many passes have used these rows before, which selects their target language."""


@dataclass(frozen=True)
class Schedule:
    """Shuffles the rows, cuts them into blocks, and passes over each block several times before the next.

    With one pass, this is ordinary shuffling. With more, the LLM's hidden states for a block can be reused, because
    each process has the same rows of the block in every pass.
    """

    num_rows: int
    batch_size: int
    block_batches: int
    passes: int
    seed: int
    world_size: int = 1
    rank: int = 0

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(self.num_rows / (self.batch_size * self.world_size))

    def plan(self, number: int) -> BatchPlan:
        round_number, offset = divmod(number, self.batches_per_epoch * self.passes)
        index, offset = divmod(offset, self.block_batches * self.passes)
        block = self._block_rows(round_number, index)
        pass_number, batch = divmod(offset, math.ceil(len(block) / self.batch_size))
        order = block[_permutation(len(block), self.seed, round_number, index, pass_number)] if pass_number else block
        rows = order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()
        return BatchPlan(block, rows, round_number * self.passes + pass_number)

    def _block_rows(self, round_number: int, index: int) -> np.ndarray:
        """Returns the dataset indices of this process's rows in a block. A round goes through all the blocks once."""
        own_rows = math.ceil(self.num_rows / self.world_size)  # The last few wrap around, so that no process idles.
        size = self.block_batches * self.batch_size
        indices = np.arange(index * size, min((index + 1) * size, own_rows)) * self.world_size + self.rank
        return _permutation(self.num_rows, self.seed, round_number)[indices % self.num_rows]


@lru_cache(maxsize=4)
def _permutation(size: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)


class ScheduledBatches(Dataset):
    """Serves the schedule's collated batch `n` as item `n`, with `n` under `"batch_number"`."""

    def __init__(self, schedule: Schedule, rows: Any, collate: Callable[..., dict[str, Any]]) -> None:
        self.schedule, self.rows, self.collate = schedule, rows, collate

    def __getitem__(self, number: int) -> dict[str, Any]:
        plan = self.schedule.plan(number)
        return {**self.collate([self.rows[index] for index in plan.rows], turn=plan.turn), "batch_number": number}


class BatchNumbers:
    """Yields batch numbers as a batch sampler, continuing the count from one epoch to the next."""

    def __init__(self, batches_per_epoch: int) -> None:
        self.batches_per_epoch, self.epoch = batches_per_epoch, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.batches_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return ([self.epoch * len(self) + index] for index in range(len(self)))
