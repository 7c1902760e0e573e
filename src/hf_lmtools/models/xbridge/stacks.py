"""Runs the layers of NLLB, M2M100 and mBART without their padding, and the rest of those models as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.compiling import compiled
from ...nn.recomputing import recomputed
from ...nn.views import Module, with_forward, with_module
from .packing import Packing, unread_mask


def with_stack(model: Module, path: str, stack: Callable[[Tensor], Tensor]) -> Module:
    """A view in which `stack` does the work of all the layers at `path`, from their input states alone."""
    return with_module(model, path, nn.ModuleList([with_forward(nn.Module(), lambda hidden, *_, **__: stack(hidden))]))


def encode_packed(encoder: Any, input_ids: Tensor, mask: Tensor, compile: bool) -> Tensor:
    packing = Packing.of_mask(mask.bool(), is_causal=False)
    # A frozen encoder is then compiled once, and not once more with gradients on.
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(each.requires_grad for each in encoder.parameters())):
        return _run_packed(encoder, input_ids, packing, compile)


def decode_packed(
    decoder: Any, input_ids: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor, compile: bool
) -> Tensor:
    packing, memory_packing = Packing.of_mask(mask, is_causal=True), Packing.of_mask(memory_mask, is_causal=False)
    memory_inputs = {"encoder_hidden_states": memory_packing.pack(memory), "memory_packing": memory_packing}
    return _run_packed(decoder, input_ids, packing, compile, **memory_inputs, use_cache=False)


def _run_packed(model: Any, input_ids: Tensor, packing: Packing, compile: bool, **inputs: Any) -> Tensor:
    run = compiled(_call_layer, dynamic=True) if compile else _call_layer

    def stack(hidden: Tensor) -> Tensor:
        hidden = packing.pack(hidden)
        if compile and inputs and torch.is_grad_enabled():
            hidden.requires_grad_()  # as it is for the decoder's later layers, so that one graph serves the first too
        for layer in model.layers:
            hidden = recomputed(run, layer, hidden, packing, inputs)
        return packing.unpack(hidden)

    view = with_stack(model, "layers", stack)
    return view(input_ids=input_ids, attention_mask=unread_mask(input_ids), use_cache=False).last_hidden_state


def _call_layer(layer: nn.Module, hidden: Tensor, packing: Packing, inputs: dict[str, Any]) -> Tensor:
    return layer(hidden, None, packing=packing, **inputs)
