"""Runs stock Transformers models on packed rows: laid end to end, with no padding and their shared prefix only once."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..models.common.modules import body_of, with_forward, with_module
from ..models.xbridge.executor import TokenType
from .attention import attend
from .fallback import relative_error, tolerance, works
from .row_attention import row_attention

PACKED_ATTENTION = "packed_sdpa"
MAX_FLASH_WIDTH = 256
HAS_FLASH_KERNEL = torch.backends.cuda.is_flash_attention_available()  # Builds for Windows have none.
# On a CPU, shorter rows are not worth a call each, and on longer ones in fp32 the fused kernel wins.
MIN_ROW_LENGTH, MAX_FP32_ROW_LENGTH = 96, 1024


def unread_mask(like: Tensor) -> Tensor:
    """Returns a mask for attention that knows its own. Transformers passes a 4D mask on, instead of building one."""
    return like.new_zeros(1, 1, 1, 1)


def with_stack(model: Any, path: str, stack: Any) -> Any:
    """Returns a view in which `stack` does the work of all the layers at `path`, from their input states alone."""
    return with_module(model, path, nn.ModuleList([with_forward(nn.Module(), lambda hidden, *_, **__: stack(hidden))]))


def shared_length(ids: Tensor, token_types: Tensor, mask: Tensor) -> int:
    """Returns how many tokens before the mapped text are the same in all rows, which are padded on the right."""
    slots = token_types == TokenType.SOURCE
    is_alike = (ids == ids[:1]) & (token_types == token_types[:1]) & ~slots
    length = (is_alike[:, :-1] & mask[:, 1:]).all(0).cumprod(0).sum()  # Each row keeps a token of its own.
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
    """The packed tokens of each whole row, row after row, if rows share a prefix."""
    key_starts: Tensor

    @classmethod
    def of(cls, mask: Tensor, is_causal: bool, shared: int = 0) -> "Packing":
        """Packs a mask's rows, and keeps their first `shared` tokens once. Causal rows must be padded on the right."""
        distinct = mask.clone()
        distinct[1:, :shared] = False
        to_grid = (distinct.flatten().cumsum(0) - 1).clamp(min=0).view_as(distinct)
        to_grid[:, :shared] = torch.arange(shared, device=to_grid.device)
        starts, key_starts = (nn.functional.pad(each.sum(1).cumsum(0), (1, 0)).int() for each in (distinct, mask))
        keys = to_grid[mask] if shared else None
        return cls(distinct.flatten().nonzero()[:, 0], to_grid, mask, is_causal, starts, keys, key_starts)

    def pack(self, grid: Tensor) -> Tensor:
        # The batch dimension comes first, since a compiled layer would need a second graph for a view.
        return grid.flatten(0, 1)[None].index_select(1, self.to_packed)

    def unpack(self, packed: Tensor) -> Tensor:
        return packed[0].index_select(0, self.to_grid.flatten()).unflatten(0, self.to_grid.shape)

    def whole_rows(self, tokens: Tensor) -> Tensor:
        """Returns packed `(tokens, ...)` with the shared prefix repeated before each row."""
        return tokens if self.keys is None else tokens.index_select(0, self.keys)

    def model_inputs(self, embeds: Tensor) -> dict[str, Any]:
        return {
            "inputs_embeds": self.pack(embeds),
            "position_ids": (self.to_packed % self.to_grid.shape[1])[None],
            "attention_mask": unread_mask(embeds),
            "packing": self,
        }


@torch.no_grad()
def enable_packing(llm: PreTrainedModel) -> None:
    """Switches an LLM to packed attention if that gives its own states. Unpacked input works as before."""
    layer_types = set(getattr(llm.config.get_text_config(), "layer_types", None) or ())
    is_plain = llm.is_backend_compatible() and layer_types <= {"full_attention", "sliding_attention"}
    if not (is_plain and llm.config._attn_implementation == "sdpa"):
        return
    # Some architectures that claim the above drop our argument on the way, or count positions in their own way.
    ids = torch.linspace(0, len(llm.get_input_embeddings().weight) - 1, 10, device=llm.device).long()[1:-1].view(2, 4)
    embeds, packing = (
        llm.get_input_embeddings()(ids),
        Packing.of(torch.ones_like(ids, dtype=torch.bool), is_causal=True),
    )
    expected = body_of(llm)(inputs_embeds=embeds, use_cache=False)[0]
    llm.set_attn_implementation(PACKED_ATTENTION)
    with suppress(Exception):
        found = packing.unpack(body_of(llm)(**packing.model_inputs(embeds), use_cache=False)[0])
        if relative_error(found, expected) <= tolerance(llm) / 2:
            return
    llm.set_attn_implementation("sdpa")


def can_pack(model: PreTrainedModel, longest: int = 0) -> bool:
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or longest
    return config._attn_implementation == PACKED_ATTENTION and longest <= window


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    memory_packing: Packing | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Keeps packed rows apart. The rest of a layer, where the work is, sees no padding.

    Args:
        packing: of the queries, and of the keys too, except in a decoder's cross-attention.
        memory_packing: of the keys there.
    """
    is_plain = not kwargs.get("dropout") and all(kwargs.get(name) is None for name in ("position_bias", "softcap"))
    if packing is None:
        if not is_plain or query.shape[2] > 1:
            return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
        return attend(query, key, value, attention_mask, scale=kwargs.get("scaling")).transpose(1, 2).contiguous(), None
    keys = packing if memory_packing is None or module.is_causal else memory_packing

    def padded() -> Tensor:
        sides = zip((packing, keys, keys), (query, key, value), strict=True)
        q, k, v = (side.unpack(states.transpose(1, 2)).transpose(1, 2) for side, states in sides)
        mask = None if keys.is_causal else keys.mask[:, None, None]
        if is_plain:
            return packing.pack(attend(q, k, v, mask, keys.is_causal, kwargs.get("scaling")).transpose(1, 2))
        return packing.pack(sdpa_attention_forward(module, q, k, v, mask, **kwargs | {"is_causal": keys.is_causal})[0])

    ragged = partial(_ragged_attention, query, key, value, packing, keys, kwargs.get("scaling"))
    has_kernel = is_plain and (_has_flash_kernel(query, value) or _is_faster_by_row(value, keys.mask.shape[1]))
    variant = value.device.type, value.dtype, keys.is_causal, keys.keys is None
    return ragged() if has_kernel and works("Attention over packed rows", variant, ragged, padded) else padded(), None


def _is_faster_by_row(value: Tensor, longest: int) -> bool:
    fused_wins = value.dtype != torch.bfloat16 and longest > MAX_FP32_ROW_LENGTH
    return value.is_cpu and longest >= MIN_ROW_LENGTH and not fused_wins


def _has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    fits = value.dtype == torch.bfloat16 and width == value.shape[-1] and width % 8 == 0 and width <= MAX_FLASH_WIDTH
    return fits and query.is_cuda and HAS_FLASH_KERNEL and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _ragged_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Packing, keys: Packing, scaling: float | None
) -> Tensor:
    """Attends without padding. The causal mask is aligned to a row's last key, so the shared prefix can come first."""
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    inputs = (query, keys.whole_rows(key), keys.whole_rows(value), queries.starts, keys.key_starts)
    if key.is_cpu:
        return row_attention(*inputs, keys.is_causal, scaling or query.shape[-1] ** -0.5)[None]
    # This is the kernel under `varlen_attn`, whose arguments for grouped-query attention differ between torch versions.
    attention, longest = torch.ops.aten._flash_attention_forward, (queries.mask.shape[1], keys.mask.shape[1])
    return attention(*inputs, *longest, 0.0, keys.is_causal, False, scale=scaling)[0][None]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, sdpa_mask)
