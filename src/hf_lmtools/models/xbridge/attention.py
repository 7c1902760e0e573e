"""The attention function that lets a stock Transformers LLM run on packed rows."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from .packing import Packing, Rows

PACKED_ATTENTION = "packed_sdpa"
# On a CPU, plain matrix products beat the fused kernel severalfold in bf16, but their memory grows quadratically.
MAX_MATMUL_LENGTH = 512
PROBE_TOLERANCE = 5e-3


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
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Spreads packed rows out for attention alone: the rest of a layer, where the work is, sees no padding."""
    if packing is not None:
        query, key, value = (packing.unpack(states.transpose(1, 2)).transpose(1, 2) for states in (query, key, value))
        attention_mask, kwargs["is_causal"] = None, True
    is_plain = not kwargs.get("dropout") and all(kwargs.get(name) is None for name in ("position_bias", "softcap"))
    is_ours = packing is not None or query.shape[2] == 1
    if is_ours and is_plain and query.is_cpu and key.shape[2] <= MAX_MATMUL_LENGTH:
        output = _matmul_attention(query, key, value, attention_mask, kwargs.get("scaling"))
    else:
        output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    return output if packing is None else packing.pack(output), None


def _matmul_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float | None) -> Tensor:
    """Causal unless given a mask. Heads that share keys are stacked, so that the keys need no copying."""
    batch, heads, length, width = query.shape
    groups, keys = key.shape[1:3]
    if mask is None:
        mask = torch.ones(length, keys, dtype=torch.bool).tril(keys - length)
    if mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    scores = (query * (scaling or width**-0.5)).reshape(batch, groups, -1, width) @ key.mT
    weights = (scores.view(batch, heads, length, keys) + mask).softmax(-1).to(value.dtype)
    return (weights.view(batch, groups, -1, keys) @ value).view(batch, heads, length, -1).transpose(1, 2).contiguous()


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, sdpa_mask)
