"""The attention function that lets a stock Transformers LLM run on packed rows."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...nn.attention import matmul_attention, matmuls_are_faster
from .packing import Packing, Rows

PACKED_ATTENTION = "packed_sdpa"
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
    if is_ours and is_plain and matmuls_are_faster(key):
        output, _ = matmul_attention(query, key, value, attention_mask, attention_mask is None, kwargs.get("scaling"))
        output = output.transpose(1, 2).contiguous()
    else:
        output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    return output if packing is None else packing.pack(output), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, sdpa_mask)
