"""Moving between rows of unequal length laid end to end and the same rows padded."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def length_mask(lengths: Tensor) -> Tensor:
    """The mask `(batch, longest)` of rows padded on the right."""
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]


def unflatten(flat: Tensor, mask: Tensor) -> Tensor:
    """The inverse of `padded[mask]`, with zeros as padding."""
    return flat.new_zeros(*mask.shape, *flat.shape[1:]).index_put((mask,), flat)


def pad_ids(rows: Sequence[Sequence[int] | np.ndarray], value: int, left: bool = False) -> tuple[Tensor, Tensor]:
    """Returns padded ids and their 0/1 attention mask."""
    mask = length_mask(torch.tensor([len(row) for row in rows]))
    mask = mask.flip(1) if left else mask
    flat = torch.from_numpy(np.concatenate(rows).astype(np.int64))
    return torch.full(mask.shape, value).masked_scatter(mask, flat), mask.long()


def batches_by_length(texts: Sequence[str], batch_size: int) -> list[list[int]]:
    """Indices in batches of similar length; the longest come first, so that a lack of memory shows at once."""
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
