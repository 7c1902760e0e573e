"""From a model to table entries: what it says of a block's hidden tokens in each state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from ..models.common.padding import additive_mask, pad_ids
from ..models.lmtools.masks import PADDING, Places, dense_mask, locate
from .bounds import Floats
from .estimates import Request
from .lattice import Bools, Ints
from .network import Network
from .windows import Block, Window

# Copies of blocks share a row, and with it one copy of the cache. A longer row wastes more attention between them.
MIN_ROW_TOKENS, MAX_ROW_TOKENS = 64, 512


class Piece(NamedTuple):
    """Some states of one block, and the array that takes their answers."""

    block: Block
    shown: Bools
    wanted: Bools
    answers: Floats

    def states(self, which: slice) -> "Piece":
        return Piece(self.block, self.shown[which], self.wanted[which], self.answers[which])


def in_batches(pieces: Sequence[Piece], states_per_batch: Callable[[Piece], int]) -> Iterator[list[Piece]]:
    """Cuts pieces where a batch is full. `states_per_batch` gives a batch's size from its first piece."""
    batch: list[Piece] = []
    for piece in pieces:
        while len(piece.shown):
            if not batch:
                room = states_per_batch(piece)
            taken, piece = piece.states(slice(room)), piece.states(slice(room, None))
            batch.append(taken)
            if not (room := room - len(taken.shown)):
                yield batch
                batch = []
    if batch:
        yield batch


class Denoiser(ABC):
    shift = 0
    """How many places before a token its logits come out."""

    def __init__(self, network: Network, mask_id: int) -> None:
        self.network, self.mask_id = network, mask_id

    def prepare(self, windows: Sequence[Window]) -> None:  # noqa: B027
        """Says which windows the next questions are about."""

    def answer(self, questions: Sequence[tuple[Sequence[Block], Request]]) -> list[Floats]:
        """For each question, the same states of each of its blocks: `(blocks, states, n, answers)`."""
        width = 3 if self.network.with_confidence else 1
        answers = [np.zeros((len(blocks), *request.shown.shape, width)) for blocks, request in questions]
        pairs = zip(questions, answers, strict=True)
        self._fill(
            [
                Piece(block, *request, out)
                for (blocks, request), outs in pairs
                for block, out in zip(blocks, outs, strict=True)
            ]
        )
        return answers

    @abstractmethod
    def _fill(self, pieces: list[Piece]) -> None: ...

    def _write(self, ids: Ints, pieces: Sequence[Piece], starts: Sequence[Ints], **inputs: Any) -> None:
        """Shows each state in `ids`, from its start in the flattened batch on, then runs it and stores the answers."""
        read, targets = [], []
        for piece, start in zip(pieces, starts, strict=True):
            places = start[:, None] + np.arange(piece.block.size)
            tokens = np.broadcast_to(piece.block.window.ids[piece.block.first : piece.block.stop], places.shape)
            ids.put(places, np.where(piece.shown, tokens, self.mask_id))
            read.append(places[piece.wanted] - self.shift)
            targets.append(tokens[piece.wanted])
        answers = self.network.answers(self.network.tensor(ids), read, np.concatenate(targets), **inputs)
        for piece, part in zip(pieces, answers, strict=True):
            piece.answers[piece.wanted] = part


class FullAttention(Denoiser):
    """A state is a whole window, with the later blocks masked, between the tokenizer's special tokens."""

    def __init__(self, network: Network, mask_id: int, frame: tuple[list[int], list[int]], shifts: bool) -> None:
        super().__init__(network, mask_id)
        (self.before, self.after), self.shift = frame, int(shifts)

    def _length(self, piece: Piece) -> int:
        return len(self.before) + piece.block.window.stop - piece.block.window.start + len(self.after)

    def _fill(self, pieces: list[Piece]) -> None:
        pieces.sort(key=self._length, reverse=True)
        groups = [pieces] if self.network.can_pad else [list(group) for _, group in groupby(pieces, self._length)]
        for group in groups:
            for batch in in_batches(group, lambda piece: self.network.rows_per_call(self._length(piece))):
                self._run(batch)

    def _run(self, pieces: list[Piece]) -> None:
        counts, rows, columns = [len(piece.shown) for piece in pieces], [], []
        for window, first, _ in (piece.block for piece in pieces):
            masks = np.full(window.stop - first, self.mask_id)
            rows.append(np.concatenate([self.before, window.ids[window.start : first], masks, self.after]))
            columns.append(len(self.before) + first - window.start)
        ids, mask = (each.numpy().repeat(counts, axis=0) for each in pad_ids(rows, self.mask_id))
        starts = np.arange(len(ids)) * ids.shape[1] + np.repeat(columns, counts)
        padding = {} if mask.all() else {"attention_mask": self.network.tensor(mask)}
        self._write(ids, pieces, np.split(starts, np.cumsum(counts)[:-1]), **padding)


def block_attention_mask(ids: Tensor, block_size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The `attention_mask` under which each token of unpadded `ids` sees its own block and the earlier ones."""
    places = locate(ids[:1], None, None)
    return additive_mask(dense_mask(places, places, block_size), dtype)


class _PrefixLayer(DynamicLayer):
    """Lends each row of a batch its window's keys and values, and keeps nothing."""

    is_fixed = True

    def __init__(self, layer: DynamicLayer, rows: Tensor, length: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = layer.keys[:, :, :length], layer.values[:, :, :length], True
        self.rows = rows

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return torch.cat([self.keys[self.rows], key_states], 2), torch.cat([self.values[self.rows], value_states], 2)


class BlockCausal(Denoiser):
    """Reads each window once. A state is then only a noisy copy of its block, which sees the cache of those before."""

    def __init__(self, network: Network, mask_id: int, block_size: int) -> None:
        super().__init__(network, mask_id)
        self.block_size = block_size

    def prepare(self, windows: Sequence[Window]) -> None:
        """Padding needs no mask: only a window's last block sees it, and no block reads that one's cache."""
        rows = [window.ids[window.start : window.stop] for window in windows]
        ids, model = pad_ids(rows, self.mask_id)[0].to(self.network.device), self.network.model
        self.cache, self.row_of = DynamicCache(), {id(window): row for row, window in enumerate(windows)}
        mask = block_attention_mask(ids, self.block_size, model.dtype)
        model.base_model(ids, attention_mask=mask, cache=self.cache, use_cache=True)

    def _prefix(self, piece: Piece) -> int:
        """The window's tokens before this block."""
        return (piece.block.first - piece.block.window.start) // self.block_size * self.block_size

    def _fill(self, pieces: list[Piece]) -> None:
        def copies_per_row(piece: Piece) -> int:
            return max(min(max(self._prefix(piece) // 2, MIN_ROW_TOKENS), MAX_ROW_TOKENS) // self.block_size, 1)

        def window_row(piece: Piece) -> int:
            return self.row_of[id(piece.block.window)]

        pieces.sort(key=lambda piece: (window_row(piece), -piece.block.first))
        rows = [row for _, group in groupby(pieces, window_row) for row in in_batches(list(group), copies_per_row)]
        rows.sort(key=lambda row: -self._prefix(row[0]))
        start = 0
        while start < len(rows):
            batch = rows[start : start + self.network.rows_per_call(copies_per_row(rows[start][0]) * self.block_size)]
            self._run(batch, self.network.tensor(np.array([window_row(row[0]) for row in batch])))
            start += len(batch)

    def _run(self, rows: list[list[Piece]], window_rows: Tensor) -> None:
        size, prefix = self.block_size, self._prefix(rows[0][0])
        copies = max(sum(len(piece.shown) for piece in row) for row in rows)
        ids, position = np.zeros((2, len(rows), copies, size), dtype=np.int64)
        document, starts = np.full_like(ids, PADDING), []
        for index, row in enumerate(rows):
            used = 0
            for piece in row:
                window, own_prefix, count = piece.block.window, self._prefix(piece), len(piece.shown)
                span = window.ids[window.start + own_prefix : piece.block.stop]  # a prompt's end may share the block
                place = (index, slice(used, used + count), slice(len(span)))
                ids[place], position[place], document[place] = span, own_prefix + np.arange(len(span)), 0
                starts.append((index * copies + used + np.arange(count)) * size + len(span) - piece.block.size)
                used += count

        copy = np.broadcast_to(1 + np.arange(copies)[:, None], ids.shape)
        noisy = Places(
            *(self.network.tensor(each.reshape(len(rows), -1).copy()) for each in (document, position, copy))
        )
        earlier = torch.arange(prefix, device=self.network.device).expand(len(rows), -1)
        keys = Places(torch.zeros_like(earlier), earlier, torch.zeros_like(earlier)).followed_by(noisy)
        mask = additive_mask(dense_mask(noisy, keys, size), self.network.model.dtype)
        cache = Cache(layers=[_PrefixLayer(layer, window_rows, prefix) for layer in self.cache.layers])
        inputs = {"attention_mask": mask, "position_ids": noisy.position, "cache": cache}
        self._write(ids.reshape(len(rows), -1), [piece for row in rows for piece in row], starts, **inputs)
