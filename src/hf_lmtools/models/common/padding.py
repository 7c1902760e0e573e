"""Converts between padded rows and the same rows concatenated without padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

IGNORE_INDEX = -100


def length_mask(lengths: Tensor) -> Tensor:
    """Returns the boolean mask `(batch, longest)` for rows of these lengths that are padded on the right."""
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]


def unflatten(flat: Tensor, mask: Tensor) -> Tensor:
    """Inverts `padded[mask]`, with zeros as padding."""
    return flat.new_zeros(*mask.shape, *flat.shape[1:]).index_put((mask,), flat)


def pad_right(padded: Tensor, mask: Tensor) -> Tensor:
    """Moves each row's real entries to its start, wherever its padding was."""
    return unflatten(padded[mask.bool()], length_mask(mask.sum(1)))


def pad_ids(rows: Sequence[Sequence[int] | np.ndarray], value: int, left: bool = False) -> tuple[Tensor, Tensor]:
    """Returns padded ids and their 0/1 attention mask."""
    mask = length_mask(torch.tensor([len(row) for row in rows]))
    mask = mask.flip(1) if left else mask
    flat = torch.from_numpy(np.concatenate(rows).astype(np.int64))
    return torch.full(mask.shape, value).masked_scatter(mask, flat), mask.long()


def split_numbered(values: Tensor, numbers: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """Gives each numbered segment, such as a sentence, a row of its own, and returns those rows and their mask.

    `numbers` holds each value's segment. It counts from 1 in each row and is 0 at padding.
    """
    counts = numbers.amax(1)
    runs = (numbers + (counts.cumsum(0) - counts)[:, None] - 1)[numbers > 0]
    mask = length_mask(runs.bincount())
    return values.new_full(mask.shape, padding).masked_scatter(mask, values[numbers > 0]), mask


def pad_numbered(rows: Sequence[Sequence[Sequence[int]]], value: int) -> tuple[Tensor, Tensor]:
    """Concatenates each row's segments, and returns the padded ids and the segment numbers for `split_numbered`."""
    ids, _ = pad_ids([[each for run in runs for each in run] for runs in rows], value)
    numbers, _ = pad_ids([[number for number, run in enumerate(runs, 1) for _ in run] for runs in rows], 0)
    return ids, numbers


def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a boolean mask, in which true means visible, to the form that every attention implementation reads."""
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask == 0, torch.finfo(dtype).min)
