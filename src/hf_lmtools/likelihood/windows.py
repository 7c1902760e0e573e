"""Cuts a text into windows that fit a model, and those into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .lattice import Ints


class Text(NamedTuple):
    ids: Ints
    first: int
    """The first token that is scored. Those before it are the prompt."""


class Window(NamedTuple):
    """A stretch of a text. It scores `first..stop`, and shows the tokens from `start` on."""

    ids: Ints
    """Of the whole text."""
    start: int
    first: int
    stop: int


class Block(NamedTuple):
    window: Window
    first: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.first


@dataclass(frozen=True)
class Layout:
    """How texts are cut.

    Args:
        block_size: `None` makes all that a window scores one block.
        room: a text's tokens in a window; `None` for no limit.
        stride: tokens that each window after the first scores.
        aligned: whether blocks are counted from the text's start, as a block-causal model's are, and not from the
            first scored token.
    """

    block_size: int | None
    room: int | None
    stride: int | None
    aligned: bool

    def windows(self, text: Text) -> Iterator[Window]:
        """Each token is scored once, in a window of whole blocks that is filled up with the text before it."""
        length, size, first = len(text.ids), self.block_size or 1, text.first
        room, origin = self.room or length, 0 if self.aligned else first
        while first < length:
            block_start = first - (first - origin) % size
            fitting = length if length <= room else room - (room - origin) % size
            stop = min(max(fitting, block_start + (self.stride or 0)), length)
            start = max(stop - room, 0)
            yield Window(text.ids, start + (-start % size if self.aligned else 0), first, stop)
            first = stop

    def blocks(self, window: Window) -> list[Block]:
        if self.block_size is None:
            return [Block(window, window.first, window.stop)]
        start = window.first - window.first % self.block_size * self.aligned
        edges = np.clip(
            range(start, window.stop + self.block_size, self.block_size), window.first, window.stop
        ).tolist()
        return [Block(window, *pair) for pair in pairwise(edges)]
