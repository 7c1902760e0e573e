"""A text's likelihood block by block, kept in arrays since a corpus can have millions of blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .estimates import Tally
from .lattice import Ints
from .windows import Block


class BlockScore(NamedTuple):
    """A block's log-likelihood in nats, given the text before it. The ends are equal where it is exact."""

    ids: list[int]
    lower: float
    upper: float


def figures_of(block: Block, tally: Tally) -> list[float]:
    """A block's first place and its two ends; for a causal model, those of each token in turn."""
    if tally.by_token is None:
        return [block.first, tally.lower, tally.upper]
    return np.column_stack([range(block.first, block.stop), tally.by_token, tally.by_token]).ravel().tolist()


class BlockScores(Sequence[BlockScore]):
    """Made of a text's scored ids, and the `figures_of` all its blocks in any order."""

    def __init__(self, ids: Ints, figures: Sequence[float]) -> None:
        rows = np.reshape(figures, (-1, 3))
        rows = rows[rows[:, 0].argsort()]
        self._ids, self._ends = ids, rows[:, 1:]
        self._edges = np.append(rows[:, 0] - rows[:1, 0], len(ids)).astype(int)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return BlockScore(self._ids[slice(*self._edges[chosen : chosen + 2])].tolist(), *self._ends[chosen].tolist())
