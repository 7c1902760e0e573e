"""Builds the model inputs for the states of blocks and for causal windows, and collects the token statistics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from ..models.common.padding import additive_mask, pad_ids
from ..models.lmtools.masks import PADDING, TokenPositions, dense_mask, locate
from .bounds import Floats
from .estimates import Request
from .lattice import Bools, Ints
from .network import Network
from .windows import Block, Window

# Noisy copies of blocks share a row so as to share one copy of the KV cache. Longer rows waste more attention.
MIN_ROW_TOKENS, MAX_ROW_TOKENS = 64, 512


class StateSlice(NamedTuple):
    """Holds some states of one block, and the array into which their statistics are written."""

    block: Block
    shown: Bools
    wanted: Bools
    stats: Floats

    def states(self, which: slice) -> "StateSlice":
        return StateSlice(self.block, self.shown[which], self.wanted[which], self.stats[which])


def in_batches(parts: Sequence[StateSlice], batch_size: Callable[[StateSlice], int]) -> Iterator[list[StateSlice]]:
    """Groups slices into batches, splitting a slice where a batch is full.

    `batch_size` gives the size of a batch from its first slice.
    """
    batch: list[StateSlice] = []
    for part in parts:
        while len(part.shown):
            if not batch:
                free = batch_size(part)
            taken, part = part.states(slice(free)), part.states(slice(free, None))
            batch.append(taken)
            if not (free := free - len(taken.shown)):
                yield batch
                batch = []
    if batch:
        yield batch


class Denoiser(ABC):
    """Evaluates states of blocks with a masked or diffusion model. Each attention pattern has its own subclass."""

    shift = 0
    """The logits for position `i` are read at position `i - shift`."""

    def __init__(self, network: Network, mask_id: int) -> None:
        self.network, self.mask_id = network, mask_id

    def evaluate(self, requests: Sequence[tuple[Sequence[Block], Request]]) -> list[Floats]:
        """Evaluates each request for each of its blocks, and returns `(blocks, states, n, stats)` per request."""
        width, stats, parts = 3 if self.network.with_confidence else 1, [], []
        for blocks, request in requests:
            stats.append(np.zeros((len(blocks), *request.shown.shape, width)))
            parts += [StateSlice(block, *request, out) for block, out in zip(blocks, stats[-1], strict=True)]
        self._fill(parts)
        return stats

    @abstractmethod
    def _fill(self, parts: list[StateSlice]) -> None: ...

    def _forward_states(self, ids: Ints, parts: Sequence[StateSlice], starts: Sequence[Ints], **inputs: Any) -> None:
        """Writes the states into `ids`, runs the model, and stores the statistics in each slice.

        `starts` holds, for each slice, where each of its states begins in the flattened batch.
        """
        positions, targets = [], []
        for part, start in zip(parts, starts, strict=True):
            places = start[:, None] + np.arange(part.block.size)
            tokens = np.broadcast_to(part.block.window.ids[part.block.first : part.block.stop], places.shape)
            ids.put(places, np.where(part.shown, tokens, self.mask_id))
            positions.append(places[part.wanted] - self.shift)
            targets.append(tokens[part.wanted])
        stats = self.network.token_stats(self.network.tensor(ids), positions, np.concatenate(targets), **inputs)
        for part, values in zip(parts, stats, strict=True):
            part.stats[part.wanted] = values


class FullAttention(Denoiser):
    """Runs each state as a whole window, with the later blocks masked and the special tokens around it."""

    def __init__(self, network: Network, mask_id: int, special_ids: tuple[list[int], list[int]], shifts: bool) -> None:
        super().__init__(network, mask_id)
        (self.prefix_ids, self.suffix_ids), self.shift = special_ids, int(shifts)

    def _length(self, part: StateSlice) -> int:
        return len(self.prefix_ids) + part.block.window.stop - part.block.window.start + len(self.suffix_ids)

    def _fill(self, parts: list[StateSlice]) -> None:
        parts.sort(key=self._length, reverse=True)
        groups = [parts] if self.network.can_pad else [list(group) for _, group in groupby(parts, self._length)]
        for group in groups:
            for batch in in_batches(group, lambda part: self.network.rows_per_call(self._length(part))):
                self._run(batch)

    def _run(self, parts: list[StateSlice]) -> None:
        counts, rows, columns = [len(part.shown) for part in parts], [], []
        for window, first, _ in (part.block for part in parts):
            masks = np.full(window.stop - first, self.mask_id)
            rows.append(np.concatenate([self.prefix_ids, window.ids[window.start : first], masks, self.suffix_ids]))
            columns.append(len(self.prefix_ids) + first - window.start)
        ids, mask = (each.numpy().repeat(counts, axis=0) for each in pad_ids(rows, self.mask_id))
        starts = np.arange(len(ids)) * ids.shape[1] + np.repeat(columns, counts)
        padding = {} if mask.all() else {"attention_mask": self.network.tensor(mask)}
        self._forward_states(ids, parts, np.split(starts, np.cumsum(counts)[:-1]), **padding)


def block_attention_mask(ids: Tensor, block_size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Builds the `attention_mask` under which each token sees its own block and all earlier blocks.

    Args:
        ids: unpadded token ids, with shape `(batch, seq)`.
        block_size: the number of tokens per block.
        dtype: the dtype of the model that will read the mask.

    Returns:
        An additive mask with shape `(1, 1, seq, seq)`.
    """
    places = locate(ids[:1], None, None)
    return additive_mask(dense_mask(places, places, block_size), dtype)


class _PrefixLayer(DynamicLayer):
    """Acts as a read-only KV cache layer that gives each row of a batch the keys and values of its window."""

    is_fixed = True

    def __init__(self, layer: DynamicLayer, rows: Tensor, length: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = layer.keys[:, :, :length], layer.values[:, :, :length], True
        self.rows = rows

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return torch.cat([self.keys[self.rows], key_states], 2), torch.cat([self.values[self.rows], value_states], 2)


class BlockCausal(Denoiser):
    """Prefills each window once, and runs each state as a noisy copy of its block that attends to that KV cache."""

    def __init__(self, network: Network, mask_id: int, block_size: int, windows: Sequence[Window]) -> None:
        """Prefills the KV cache. Padding needs no mask: only a window's last block sees it, and its keys go unread."""
        super().__init__(network, mask_id)
        self.block_size = block_size
        rows = [window.ids[window.start : window.stop] for window in windows]
        ids, model = pad_ids(rows, self.mask_id)[0].to(self.network.device), self.network.model
        self.cache, self.row_of = DynamicCache(), {id(window): row for row, window in enumerate(windows)}
        mask = block_attention_mask(ids, self.block_size, model.dtype)
        model.base_model(ids, attention_mask=mask, cache=self.cache, use_cache=True)

    def _prefix(self, part: StateSlice) -> int:
        """Returns the number of tokens in the window before this block."""
        return (part.block.first - part.block.window.start) // self.block_size * self.block_size

    def _fill(self, parts: list[StateSlice]) -> None:
        def copies_per_row(part: StateSlice) -> int:
            return max(min(max(self._prefix(part) // 2, MIN_ROW_TOKENS), MAX_ROW_TOKENS) // self.block_size, 1)

        def window_row(part: StateSlice) -> int:
            return self.row_of[id(part.block.window)]

        parts.sort(key=lambda part: (window_row(part), -part.block.first))
        rows = [row for _, group in groupby(parts, window_row) for row in in_batches(list(group), copies_per_row)]
        rows.sort(key=lambda row: -self._prefix(row[0]))
        start = 0
        while start < len(rows):
            batch = rows[start : start + self.network.rows_per_call(copies_per_row(rows[start][0]) * self.block_size)]
            self._run(batch, self.network.tensor(np.array([window_row(row[0]) for row in batch])))
            start += len(batch)

    def _run(self, rows: list[list[StateSlice]], window_rows: Tensor) -> None:
        size, prefix = self.block_size, self._prefix(rows[0][0])
        copies = max(sum(len(part.shown) for part in row) for row in rows)
        ids, position = np.zeros((2, len(rows), copies, size), dtype=np.int64)
        document, starts = np.full_like(ids, PADDING), []
        for index, row in enumerate(rows):
            used = 0
            for part in row:
                window, own_prefix, count = part.block.window, self._prefix(part), len(part.shown)
                span = window.ids[window.start + own_prefix : part.block.stop]  # The block may start in the prompt.
                place = (index, slice(used, used + count), slice(len(span)))
                ids[place], position[place], document[place] = span, own_prefix + np.arange(len(span)), 0
                starts.append((index * copies + used + np.arange(count)) * size + len(span) - part.block.size)
                used += count

        copy = np.broadcast_to(1 + np.arange(copies)[:, None], ids.shape)
        noisy = TokenPositions(*(self.network.tensor(each.copy()).flatten(1) for each in (document, position, copy)))
        earlier = torch.arange(prefix, device=self.network.device).expand(len(rows), -1)
        keys = TokenPositions(torch.zeros_like(earlier), earlier, torch.zeros_like(earlier)).followed_by(noisy)
        mask = additive_mask(dense_mask(noisy, keys, size), self.network.model.dtype)
        cache = Cache(layers=[_PrefixLayer(layer, window_rows, prefix) for layer in self.cache.layers])
        inputs = {"attention_mask": mask, "position_ids": noisy.position, "cache": cache}
        self._forward_states(ids.reshape(len(rows), -1), [part for row in rows for part in row], starts, **inputs)


def causal_stats(network: Network, start_ids: list[int], windows: Sequence[Window]) -> list[Floats]:
    """Runs a causal model, and returns the statistics `(scored tokens, stats)` of each window.

    Every window begins with `start_ids`, because many models predict badly without their start token.
    """
    rows = [np.concatenate([start_ids, each.ids[each.start : each.stop - 1]]) for each in windows]
    counts, results = [window.stop - window.first for window in windows], [np.empty(0)] * len(windows)
    pending = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    while pending:
        batch = [pending.pop() for _ in range(min(network.rows_per_call(len(rows[pending[-1]])), len(pending)))]
        ids, _ = pad_ids([rows[index] for index in batch], 0)  # Causal attention never sees right padding.
        ends = [row * ids.shape[1] + len(rows[index]) for row, index in enumerate(batch)]
        positions = [np.arange(end - counts[index], end) for end, index in zip(ends, batch, strict=True)]
        targets = np.concatenate([windows[index].ids[windows[index].first : windows[index].stop] for index in batch])
        stats = network.token_stats(ids.to(network.device), positions, targets, use_cache=False)
        for index, values in zip(batch, stats, strict=True):
            results[index] = values
    return results
