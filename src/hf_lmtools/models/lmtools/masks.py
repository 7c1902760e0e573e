"""Who sees whom, in training, sampling and scoring alike."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from ...nn.compiling import compiled

PADDING = -(2**31)
"""The document of padding, which so sees only padding."""
CLEAN = 0


class Places(NamedTuple):
    """Where each token stands, as tensors `(batch, seq)`."""

    document: Tensor
    position: Tensor
    copy: Tensor
    """`CLEAN`, or the number of a noisy copy of the text."""

    @property
    def is_real(self) -> Tensor:
        return self.document != PADDING

    def blocks(self, block_size: int | None) -> Tensor:
        return self.position // block_size if block_size else torch.zeros_like(self.position)

    def labels(self, block_size: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """What `sees` goes by."""
        return self.document, self.blocks(block_size), self.copy

    def followed_by(self, other: "Places") -> "Places":
        return Places(*(torch.cat(pair, dim=1) for pair in zip(self, other, strict=True)))

    def as_noisy_copy(self) -> "Places":
        return self._replace(copy=self.copy + 1)


def sees(query: Sequence[Tensor], key: Sequence[Tensor]) -> Tensor:
    """The one rule: within a document, a token sees its own copy of its block, and the clean blocks before it."""
    (document, block, copy), (key_document, key_block, key_copy) = query, key
    own_block = (key_block == block) & (key_copy == copy)
    earlier_block = (key_block < block) & (key_copy == CLEAN)
    return (key_document == document) & (own_block | earlier_block)


def locate(
    tokens: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cached: Tensor | int = 0
) -> Places:
    """Padding takes no position, and a document begins wherever `position_ids` do not count on.

    Args:
        tokens: the new tokens' ids or embeddings.
        attention_mask: over the cached and the new tokens. A 4D mask says nothing about places.
        position_ids: of the new tokens.
        cached: how many tokens came before them.
    """
    batch, length = tokens.shape[:2]
    if attention_mask is None or attention_mask.ndim != 2:
        count = (torch.arange(length, device=tokens.device) + cached).expand(batch, -1)
        is_real = torch.ones_like(count, dtype=torch.bool)
    elif isinstance(cached, int) and attention_mask.shape[1] != cached + length:
        raise ValueError(
            f"`attention_mask` covers {attention_mask.shape[1]} tokens. Pass one over all {cached} cached and "
            f"{length} new tokens."
        )
    else:
        count, is_real = attention_mask.long().cumsum(1)[:, -length:] - 1, attention_mask[:, -length:].bool()
    position = count if position_ids is None else position_ids
    # A document is named by how many real tokens come before its position 0.
    return Places((count - position).where(is_real, PADDING), position.where(is_real, 0), torch.zeros_like(count))


def locate_keys(new: Places, attention_mask: Tensor | None, cached: Tensor | int, slots: int) -> Places:
    """The places of all that a cache holds once it has the `new` tokens. A static cache has unused slots too."""
    index = torch.arange(slots, device=new.position.device).expand(len(new.position), -1)
    is_real = index < cached
    if attention_mask is not None:
        is_real = is_real & F.pad(attention_mask.bool(), (0, slots - attention_mask.shape[1]))
    document = new.document.where(new.is_real, -PADDING).amin(1, keepdim=True)  # the one that the new tokens continue
    position = is_real.cumsum(1) - 1 - document
    old = Places(document.where(is_real & (position >= 0), PADDING), position, torch.zeros_like(index))
    new_slots = index[:, : new.position.shape[1]] + cached
    return Places(*(field.scatter(1, new_slots, update) for field, update in zip(old, new, strict=True)))


def dense_mask(queries: Places, keys: Places, block_size: int | None) -> Tensor:
    """Boolean, `(batch, 1, queries, keys)`."""
    rows = [label[:, None, :, None] for label in queries.labels(block_size)]
    return sees(rows, [label[:, None, None] for label in keys.labels(block_size)])


def sparse_mask(places: Places, block_size: int | None) -> BlockMask:
    """The same for FlexAttention, which skips the tiles where nobody sees anybody."""
    batch, length = places.position.shape
    # `allows` must capture tensors alone: a number that differs between two models breaks its compilation.
    labels = [label.int().contiguous() for label in places.labels(block_size)]

    def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees([label[row, query] for label in labels], [label[row, key] for label in labels])

    return compiled(create_block_mask)(allows, batch, None, length, length, device=places.position.device)
