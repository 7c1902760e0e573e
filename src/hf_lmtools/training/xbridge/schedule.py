"""Decides each batch's rows from the batch's number alone, so that a resumed run repeats the same batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset


@dataclass(frozen=True)
class BatchPlan:
    """Says which rows one batch holds."""

    block: tuple[int, int]
    """The number of the round, and of the block within it. A round goes through all the blocks once."""
    positions: list[int]
    """The batch's rows, as positions in the block."""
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
        block, offset = divmod(offset, self.block_batches * self.passes)
        size = len(self.block_rows((round_number, block)))
        pass_number, batch = divmod(offset, math.ceil(size / self.batch_size))
        order = _permutation(size, self.seed, round_number, block, pass_number) if pass_number else np.arange(size)
        positions = order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()
        return BatchPlan((round_number, block), positions, round_number * self.passes + pass_number)

    def block_rows(self, block: tuple[int, int]) -> np.ndarray:
        """Returns the dataset indices of this process's rows in a block."""
        round_number, index = block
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
        indices = self.schedule.block_rows(plan.block)[plan.positions].tolist()
        return {**self.collate([self.rows[index] for index in indices], turn=plan.turn), "batch_number": number}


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


class ScheduledLoader(DataLoader):
    """Passes the epoch, which `Trainer` sets on the loader, on to its `BatchNumbers`."""

    def set_epoch(self, epoch: int) -> None:
        assert isinstance(self.batch_sampler, BatchNumbers)
        self.batch_sampler.set_epoch(epoch)
