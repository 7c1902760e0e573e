"""The LLM's input: a prompt with slots for the mapped text, and the same rows laid end to end without padding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.ragged import length_mask, unflatten

SOURCE_SLOT = -1
"""Stands in `prompt_ids` for one mapped encoder state, or for the boundary vector after the last of them."""
# Larger activations leave a CPU's cache, and the allocator hands them back to the system after each layer.
CPU_GROUP_TOKENS, MIN_GROUP_OVER_SHARED = 1024, 16


def as_context(ids: Any) -> Any:
    """Marks tokens of a system prompt or of earlier turns, which the prompt's offsets pass over. Its own inverse."""
    return SOURCE_SLOT - 1 - ids


def token_ids(prompt_ids: Tensor) -> Tensor:
    """The LLM's own ids, with any in the slots."""
    return prompt_ids.where(prompt_ids >= 0, as_context(prompt_ids).clamp(min=0))


def fill_slots(ids: Tensor, embedding: nn.Module, mapped: Tensor, prompt_offsets: Tensor | None) -> Tensor:
    """Embeds `ids`, puts `mapped` `(slots, hidden)` in their slots, and moves the tokens just before by the offsets."""
    slots = ids == SOURCE_SLOT
    embeds = embedding(token_ids(ids))
    embeds = embeds.masked_scatter(slots[..., None], mapped.to(embeds.dtype))
    if prompt_offsets is not None:
        count, is_template = len(prompt_offsets), (ids >= 0) & (slots.cumsum(1) == 0)
        index = is_template.cumsum(1) - is_template.sum(1, keepdim=True) + count - 1
        index = index.where(is_template & (index >= 0), count)
        embeds = embeds + nn.functional.embedding(index, nn.functional.pad(prompt_offsets, (0, 0, 0, 1))).to(embeds)
    return embeds


def unread_mask(like: Tensor) -> Tensor:
    """For attention that knows its own mask. Transformers passes a 4D one on untouched, instead of building one."""
    return like.new_zeros(1, 1, 1, 1)


@dataclass
class Rows:
    """The LLM's ids, padded on the right."""

    ids: Tensor
    mask: Tensor

    @classmethod
    def of(cls, ids: Tensor, real: Tensor) -> "Rows":
        """Drops the padding, wherever it was."""
        mask = length_mask(real.sum(1))
        return cls(unflatten(ids[real.bool()], mask), mask)

    def __getitem__(self, group: slice) -> "Rows":
        return Rows(self.ids[group], self.mask[group])

    def groups(self) -> list[slice]:
        """Which prompts to read at once. Each group reads the shared start anew."""
        if not self.ids.is_cpu:
            return [slice(None)]
        shared, rows = self.shared_length(), len(self.ids)
        count = int(self.mask[:, shared:].sum()) // max(CPU_GROUP_TOKENS, MIN_GROUP_OVER_SHARED * shared)
        size = -(-rows // max(count, 1))
        return [slice(start, start + size) for start in range(0, rows, size)]

    def shared_length(self) -> int:
        """How many tokens before the mapped text are the same in every row, and so need computing only once."""
        slots = self.ids == SOURCE_SLOT
        agree = ((self.ids == self.ids[:1]) & ~slots)[:, :-1] & self.mask[:, 1:]  # each row keeps a token of its own
        length = agree.all(0).cumprod(0).sum()
        # A token's offset depends on how far the slots are, so these must start at one place.
        return int(length * (slots[:, length].all() | ~slots.any()))


@dataclass
class Packing:
    """Index maps between a grid `(batch, seq)` and its distinct real tokens."""

    to_packed: Tensor
    """For each packed token, its place in the flattened grid."""
    to_grid: Tensor
    """For each place in the grid, its packed token. Padding repeats the token before it."""
    mask: Tensor
    is_causal: bool
    starts: Tensor
    """Where each row's own tokens start among the packed ones, and then their number."""
    keys: Tensor | None
    """The packed tokens of each whole row, row after row, if rows share their start."""
    key_starts: Tensor

    @classmethod
    def of(cls, rows: Rows) -> "Packing":
        return cls.of_mask(rows.mask, is_causal=True, shared=rows.shared_length())

    @classmethod
    def of_mask(cls, mask: Tensor, is_causal: bool, shared: int = 0) -> "Packing":
        """Causal rows must be padded on the right. The first `shared` tokens are the same in all, and kept once."""
        distinct = mask.clone()
        distinct[1:, :shared] = False
        to_grid = (distinct.flatten().cumsum(0) - 1).clamp(min=0).view_as(distinct)
        to_grid[:, :shared] = torch.arange(shared, device=to_grid.device)
        starts, key_starts = (nn.functional.pad(each.sum(1).cumsum(0), (1, 0)).int() for each in (distinct, mask))
        keys = to_grid[mask] if shared else None
        return cls(distinct.flatten().nonzero()[:, 0], to_grid, mask, is_causal, starts, keys, key_starts)

    def pack(self, grid: Tensor) -> Tensor:
        # Not a view of the result: a compiled layer would need a second graph for it.
        return grid.flatten(0, 1)[None].index_select(1, self.to_packed)

    def unpack(self, packed: Tensor) -> Tensor:
        return packed[0].index_select(0, self.to_grid.flatten()).unflatten(0, self.to_grid.shape)

    def whole_rows(self, tokens: Tensor) -> Tensor:
        """Packed `(tokens, ...)`, with the shared start put before each row again."""
        return tokens if self.keys is None else tokens.index_select(0, self.keys)

    def model_inputs(self, embeds: Tensor) -> dict[str, Any]:
        return {
            "inputs_embeds": self.pack(embeds),
            "position_ids": (self.to_packed % self.to_grid.shape[1])[None],
            "attention_mask": unread_mask(embeds),
            "packing": self,
        }
