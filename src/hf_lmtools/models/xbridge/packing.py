"""The LLM's input: a prompt with slots for the mapped text, and the same rows laid end to end without padding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...nn.ragged import length_mask, unflatten

SOURCE_SLOT = -1
"""Stands in `prompt_ids` for one mapped encoder state, or for the boundary vector after the last of them."""

PACKED_ATTENTION = "packed_sdpa"


def fill_slots(ids: Tensor, embedding: nn.Module, mapped: Tensor, prompt_offsets: Tensor | None) -> Tensor:
    """Embeds `ids`, puts `mapped` `(slots, hidden)` in their slots, and moves the tokens just before by the offsets."""
    slots = ids == SOURCE_SLOT
    embeds = embedding(ids.clamp(min=0))
    embeds = embeds.masked_scatter(slots[..., None], mapped.to(embeds.dtype))
    if prompt_offsets is not None:
        count = len(prompt_offsets)
        index = torch.arange(ids.shape[1], device=ids.device) - _first_slot(ids)[:, None] + count
        index = index.where((index >= 0) & (index < count), count)
        embeds = embeds + nn.functional.embedding(index, nn.functional.pad(prompt_offsets, (0, 0, 0, 1))).to(embeds)
    return embeds


def _first_slot(ids: Tensor) -> Tensor:
    return (ids == SOURCE_SLOT).int().argmax(1)


@dataclass
class Rows:
    """Prompts followed by their answers, padded on the right."""

    ids: Tensor
    mask: Tensor
    predicts_answer: Tensor
    """Marks the positions from the prompt's last to the one that predicts the answer's last token."""

    @classmethod
    def join(cls, prompt_ids: Tensor, prompt_mask: Tensor, answer_ids: Tensor, answer_mask: Tensor) -> "Rows":
        # An answer's last token is predicted but never read.
        real = torch.cat([prompt_mask.bool(), answer_mask[:, 1:]], dim=1)
        mask = length_mask(real.sum(1))
        ids = unflatten(torch.cat([prompt_ids, answer_ids[:, :-1]], dim=1)[real], mask)
        return cls(ids, mask, mask & (mask.cumsum(1) >= prompt_mask.sum(1, keepdim=True)))

    def shared_length(self) -> int:
        """How many tokens before the mapped text are the same in every row, and so need computing only once."""
        length = int(_first_slot(self.ids)[0])
        return length if bool((self.ids[:, : length + 1] == self.ids[:1, : length + 1]).all()) else 0


@dataclass
class Packing:
    """Index maps between a grid `(batch, seq)` and its distinct real tokens."""

    to_packed: Tensor
    """For each packed token, its place in the flattened grid."""
    to_grid: Tensor
    """For each place in the grid, its packed token. Padding repeats the token before it."""

    @classmethod
    def of(cls, rows: Rows) -> "Packing":
        shared = rows.shared_length()
        distinct = rows.mask.clone()
        distinct[1:, :shared] = False
        to_grid = (distinct.flatten().cumsum(0) - 1).view_as(distinct)
        to_grid[:, :shared] = torch.arange(shared, device=to_grid.device)
        return cls(distinct.flatten().nonzero()[:, 0], to_grid)

    def pack(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, 1).index_select(0, self.to_packed)[None]

    def unpack(self, packed: Tensor) -> Tensor:
        return packed[0].index_select(0, self.to_grid.flatten()).unflatten(0, self.to_grid.shape)

    def model_inputs(self, embeds: Tensor) -> dict[str, Any]:
        return {
            "inputs_embeds": self.pack(embeds),
            "position_ids": (self.to_packed % self.to_grid.shape[1])[None],
            # Transformers passes a 4D mask on untouched, instead of building one of the packed length squared.
            "attention_mask": embeds.new_zeros(1, 1, 1, 1),
            "packing": self,
        }


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """SDPA, for which packed rows are spread out again: the rest of a layer, where the work is, sees no padding."""
    if packing is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    query, key, value = (packing.unpack(states.transpose(1, 2)).transpose(1, 2) for states in (query, key, value))
    output, _ = sdpa_attention_forward(module, query, key, value, None, **kwargs | {"is_causal": True})
    return packing.pack(output), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, sdpa_mask)


def enable_packing(llm: PreTrainedModel) -> None:
    """Switches to packed attention if tokens meet nowhere but in SDPA. Unpacked input is treated as before."""
    layer_types = set(getattr(llm.config.get_text_config(), "layer_types", None) or ())
    if (
        llm.config._attn_implementation == "sdpa"
        and llm._supports_attention_backend
        and layer_types <= {"full_attention", "sliding_attention"}
    ):
        llm.set_attn_implementation(PACKED_ATTENTION)


def can_pack(llm: PreTrainedModel, longest: int) -> bool:
    config = llm.config.get_text_config()
    window = getattr(config, "sliding_window", None) or longest
    return config._attn_implementation == PACKED_ATTENTION and longest <= window
