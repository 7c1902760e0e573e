"""The attention function that lets stock Transformers models run on packed rows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...nn.attention import matmul_attention, matmuls_are_faster
from ...nn.row_attention import row_attention
from .packing import Packing, Rows

PACKED_ATTENTION = "packed_sdpa"
PROBE_TOLERANCE = 5e-3
MAX_FLASH_WIDTH = 256
HAS_FLASH_KERNEL = torch.backends.cuda.is_flash_attention_available()  # Builds for Windows have none.
# On a CPU, shorter rows are not worth a call each, and on longer ones in fp32 the fused kernel wins.
MIN_ROW_LENGTH, MAX_FP32_ROW_LENGTH = 96, 1024


@torch.no_grad()
def enable_packing(llm: PreTrainedModel, body: nn.Module) -> None:
    """Switches to packed attention if that gives the LLM's own states. Unpacked input works as before."""
    layer_types = set(getattr(llm.config.get_text_config(), "layer_types", None) or ())
    if not (
        llm.config._attn_implementation == "sdpa"
        and llm._supports_attention_backend
        and layer_types <= {"full_attention", "sliding_attention"}
    ):
        return
    # Some architectures that claim the above drop our argument on the way, or count positions in their own way.
    ids = torch.linspace(0, len(llm.get_input_embeddings().weight) - 1, 10, device=llm.device).long()[1:-1].view(2, 4)
    embeds, packing = llm.get_input_embeddings()(ids), Packing.of(Rows(ids, torch.ones_like(ids, dtype=torch.bool)))
    expected = body(inputs_embeds=embeds, use_cache=False)[0].float()
    llm.set_attn_implementation(PACKED_ATTENTION)
    try:
        found = packing.unpack(body(**packing.model_inputs(embeds), use_cache=False)[0]).float()
        agrees = (found - expected).norm() <= expected.norm() * max(PROBE_TOLERANCE, 8 * torch.finfo(llm.dtype).eps)
    except RuntimeError:  # shapes that do not fit
        agrees = False
    if not agrees:
        llm.set_attn_implementation("sdpa")


def can_pack(llm: PreTrainedModel, longest: int) -> bool:
    config = llm.config.get_text_config()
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
    is_ours, is_causal = packing is not None or query.shape[2] == 1, False
    if packing is not None:
        key_packing = packing if memory_packing is None or module.is_causal else memory_packing
        if is_plain and (_has_flash_kernel(query, value) or _is_faster_by_row(value, key_packing.mask.shape[1])):
            return _ragged_attention(query, key, value, packing, key_packing, kwargs.get("scaling")), None
        query = packing.unpack(query.transpose(1, 2)).transpose(1, 2)
        key, value = (key_packing.unpack(states.transpose(1, 2)).transpose(1, 2) for states in (key, value))
        kwargs["is_causal"] = is_causal = key_packing.is_causal
        attention_mask = None if is_causal else key_packing.mask[:, None, None]
    if is_ours and is_plain and matmuls_are_faster(key):
        output, _ = matmul_attention(query, key, value, attention_mask, is_causal, kwargs.get("scaling"))
        output = output.transpose(1, 2).contiguous()
    elif (
        is_plain
        and packing is None
        and query.shape[2] == 1
        and (attention_mask is None or attention_mask.shape[1] == 1)
    ):
        # Heads that share keys become rows of one query. Compiled, the stock function copies the keys for each head.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
        output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=kwargs.get("scaling"))
        output = output.reshape(len(query), 1, query.shape[1], -1)
    else:
        output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    return output if packing is None else packing.pack(output), None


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
    """On the packed rows as they are. A causal mask ends at a row's last key, so a shared start may lead."""
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    inputs = (query, keys.whole_rows(key), keys.whole_rows(value), queries.starts, keys.key_starts)
    if key.is_cpu:
        return row_attention(*inputs, keys.is_causal, scaling or query.shape[-1] ** -0.5)[None]
    # The kernel under `varlen_attn`, whose arguments for heads that share keys differ between torch versions.
    attention, longest = torch.ops.aten._flash_attention_forward, (queries.mask.shape[1], keys.mask.shape[1])
    return attention(*inputs, *longest, 0.0, keys.is_causal, False, scale=scaling)[0][None]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, sdpa_mask)
