"""Builds the attention masks. Training, sampling and scoring all use the one rule in `attends_to`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Cache

from ..common.padding import additive_mask

PADDING = -(2**31)
"""Padding gets this document number, so that it attends only to other padding."""
CLEAN = 0


class TokenPositions(NamedTuple):
    """Holds each token's document, position and copy, as tensors `(batch, seq)`."""

    document: Tensor
    position: Tensor
    copy: Tensor
    """This is `CLEAN` in the original text, and counts from 1 in the noisy copies that block diffusion adds."""

    @property
    def is_real(self) -> Tensor:
        return self.document != PADDING

    def blocks(self, block_size: int | None) -> Tensor:
        return self.position // block_size if block_size else torch.zeros_like(self.position)

    def labels(self, block_size: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each token's document, block and copy, which `attends_to` compares."""
        return self.document, self.blocks(block_size), self.copy

    def followed_by(self, other: "TokenPositions") -> "TokenPositions":
        return TokenPositions(*(torch.cat(pair, dim=1) for pair in zip(self, other, strict=True)))

    def as_noisy_copy(self) -> "TokenPositions":
        return self._replace(copy=self.copy + 1)


def attends_to(query: Sequence[Tensor], key: Sequence[Tensor]) -> Tensor:
    """Returns whether a query attends to a key, given the `TokenPositions.labels` of both.

    Within its document, a token attends to its own copy of its block and to the clean blocks before it.
    """
    (document, block, copy), (key_document, key_block, key_copy) = query, key
    own_block = (key_block == block) & (key_copy == copy)
    earlier_block = (key_block < block) & (key_copy == CLEAN)
    return (key_document == document) & (own_block | earlier_block)


def locate(
    tokens: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cached: Tensor | int = 0
) -> TokenPositions:
    """Finds each new token's document and position.

    Padding takes up no position. A new document begins wherever `position_ids` do not increase by one.

    Args:
        tokens: the new tokens' ids or embeddings.
        attention_mask: the padding mask over the cached and the new tokens. A 4D mask is ignored.
        position_ids: the new tokens' positions.
        cached: the number of tokens in the KV cache.

    Returns:
        The new tokens' places.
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
    # A document's number is the count of real tokens before its position 0.
    document = (count - position).where(is_real, PADDING)
    return TokenPositions(document, position.where(is_real, 0), torch.zeros_like(count))


def locate_keys(new: TokenPositions, attention_mask: Tensor | None, cached: Tensor | int, slots: int) -> TokenPositions:
    """Returns the places of all slots of a KV cache once it holds the `new` tokens. Unused slots count as padding."""
    index = torch.arange(slots, device=new.position.device).expand(len(new.position), -1)
    is_real = index < cached
    if attention_mask is not None:
        is_real = is_real & F.pad(attention_mask.bool(), (0, slots - attention_mask.shape[1]))
    document = new.document.where(new.is_real, -PADDING).amin(1, keepdim=True)  # The new tokens continue this one.
    position = is_real.cumsum(1) - 1 - document
    old = TokenPositions(document.where(is_real & (position >= 0), PADDING), position, torch.zeros_like(index))
    new_slots = index[:, : new.position.shape[1]] + cached
    return TokenPositions(*(field.scatter(1, new_slots, update) for field, update in zip(old, new, strict=True)))


def dense_mask(queries: TokenPositions, keys: TokenPositions, block_size: int | None) -> Tensor:
    """Returns the boolean attention mask `(batch, 1, queries, keys)`, in which true means visible."""
    rows = [label[:, None, :, None] for label in queries.labels(block_size)]
    return attends_to(rows, [label[:, None, None] for label in keys.labels(block_size)])


def cached_length(cache: Cache | None) -> Tensor | int:
    return 0 if cache is None else cache.get_seq_length()


class AttentionPattern(NamedTuple):
    """Holds everything that determines the attention mask of one forward pass."""

    places: TokenPositions
    block_size: int | None
    attention_mask: Tensor | None
    """This is the caller's mask. A 4D mask replaces the pattern."""
    cache: Cache | None
    is_one_document: bool
    """This is true if each row is known to be one unpadded document without reading any tensor."""

    def as_mask(self, dtype: torch.dtype) -> tuple[Tensor | None, bool]:
        """Returns an additive mask if one is needed, and whether its absence means causal attention."""
        places, given, length = self.places, self.attention_mask, self.places.position.shape[1]
        if given is not None and given.ndim == 4:
            return additive_mask(given, dtype), False
        slots = length if self.cache is None else self.cache.get_mask_sizes(length, 0)[0]
        if slots == length and self.block_size in (1, None) and (self.is_one_document or _is_one_document(places)):
            return None, self.block_size == 1
        keys = places if slots == length else locate_keys(places, given, cached_length(self.cache), slots)
        return additive_mask(dense_mask(places, keys, self.block_size), dtype), False


def _is_one_document(places: TokenPositions) -> bool:
    """Returns whether each row is one clean document. It is false under tracing, which cannot branch on data."""
    is_alike = (places.document == places.document[:, :1]) & (places.copy == CLEAN)
    return not torch.compiler.is_compiling() and bool(is_alike.all())
