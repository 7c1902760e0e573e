"""Cuts a text into windows that fit the model's context, and cuts the windows into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .lattice import Ints


class Text(NamedTuple):
    ids: Ints
    first: int
    """This is the index of the first scored token. The tokens before it are the prompt."""


class Window(NamedTuple):
    """Describes a span that the model reads at once. It shows `ids[start:stop]` and scores `ids[first:stop]`."""

    ids: Ints
    """These are the ids of the whole text, into which the other fields index."""
    start: int
    first: int
    stop: int


class Block(NamedTuple):
    """Describes the tokens `first:stop` of a text, which are unmasked together within `window`."""

    window: Window
    first: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.first


@dataclass(frozen=True)
class Layout:
    """Describes how texts are cut into windows and blocks.

    Args:
        block_size: the number of tokens per block. With `None`, all that a window scores is one block.
        capacity: the number of a text's tokens that fit in a window, or `None` for no limit.
        stride: the number of tokens that each window after the first scores.
        aligned: whether blocks are counted from the text's start, as in a block-causal model, rather than from the
            first scored token.
    """

    block_size: int | None
    capacity: int | None
    stride: int | None
    aligned: bool

    def windows(self, text: Text) -> Iterator[Window]:
        """Yields windows that score each token once, in whole blocks, after as much earlier text as fits."""
        length, size, first = len(text.ids), self.block_size or 1, text.first
        capacity, origin = self.capacity or length, 0 if self.aligned else first
        while first < length:
            block_start = first - (first - origin) % size
            fitting = length if length <= capacity else capacity - (capacity - origin) % size
            stop = min(max(fitting, block_start + (self.stride or 0)), length)
            start = max(stop - capacity, 0)
            yield Window(text.ids, start + (-start % size if self.aligned else 0), first, stop)
            first = stop

    def blocks(self, window: Window) -> list[Block]:
        if self.block_size is None:
            return [Block(window, window.first, window.stop)]
        start = window.first - window.first % self.block_size * self.aligned
        edges = np.clip(range(start, window.stop + self.block_size, self.block_size), window.first, window.stop)
        return [Block(window, *pair) for pair in pairwise(edges.tolist())]
