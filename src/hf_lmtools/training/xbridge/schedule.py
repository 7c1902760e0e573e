"""Which rows each training batch holds, as a pure function of the batch's number, so that a resumed run repeats it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset


@dataclass(frozen=True)
class Visit:
    block: tuple[int, int]
    """The round over the data, and the block within it."""
    slots: list[int]
    """The batch's rows, as positions in the block."""
    turn: int
    """How often these rows were visited before."""


@dataclass(frozen=True)
class Schedule:
    """Shuffles the rows, cuts them into blocks, and passes over each block several times before the next.

    With one pass this is ordinary shuffling. With more, what was computed for a block can be used again, and each
    process keeps its own part of a block throughout.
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

    def visit(self, number: int) -> Visit:
        round_number, offset = divmod(number, self.batches_per_epoch * self.passes)
        block, offset = divmod(offset, self.block_batches * self.passes)
        size = len(self.block_rows((round_number, block)))
        pass_number, batch = divmod(offset, math.ceil(size / self.batch_size))
        order = _permutation(size, self.seed, round_number, block, pass_number) if pass_number else np.arange(size)
        slots = order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()
        return Visit((round_number, block), slots, round_number * self.passes + pass_number)

    def block_rows(self, block: tuple[int, int]) -> np.ndarray:
        round_number, index = block
        own_rows = math.ceil(self.num_rows / self.world_size)  # the last few wrap around, so that no process idles
        size = self.block_batches * self.batch_size
        places = np.arange(index * size, min((index + 1) * size, own_rows)) * self.world_size + self.rank
        return _permutation(self.num_rows, self.seed, round_number)[places % self.num_rows]


@lru_cache(maxsize=4)
def _permutation(size: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)


class ScheduledBatches(Dataset):
    """Batch `n` of a schedule, with its number under `"batch_number"`."""

    def __init__(self, schedule: Schedule, rows: Any, collate: Callable[..., dict[str, Any]]) -> None:
        self.schedule, self.rows, self.collate = schedule, rows, collate

    def __getitem__(self, number: int) -> dict[str, Any]:
        visit = self.schedule.visit(number)
        indices = self.schedule.block_rows(visit.block)[visit.slots].tolist()
        return {**self.collate([self.rows[index] for index in indices], turn=visit.turn), "batch_number": number}


class BatchNumbers:
    """A batch sampler that counts on from one epoch to the next."""

    def __init__(self, batches_per_epoch: int) -> None:
        self.batches_per_epoch, self.epoch = batches_per_epoch, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.batches_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return ([self.epoch * len(self) + index] for index in range(len(self)))


class ScheduledLoader(DataLoader):
    def set_epoch(self, epoch: int) -> None:
        assert isinstance(self.batch_sampler, BatchNumbers)
        self.batch_sampler.set_epoch(epoch)
