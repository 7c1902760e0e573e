"""Models that Accelerate has spread over devices or offloaded, that FSDP has sharded, or that are quantised."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def is_spread(model: nn.Module) -> bool:
    """Whether hooks carry its states from device to device, or fetch its weights for each pass."""
    return hasattr(model, "_hf_hook")


def is_sharded(model: nn.Module) -> bool:
    return getattr(model, "has_sharded_layers", False)


def is_quantised(model: nn.Module) -> bool:
    return getattr(model, "is_quantized", False)


def is_on_one_device(model: nn.Module) -> bool:
    """And in plain tensors, so that its layers can be compiled and replayed as CUDA graphs."""
    return not (is_spread(model) or is_sharded(model) or is_quantised(model))


def runs_plainly(model: nn.Module) -> bool:
    """On one device, and with no user's hook to record or steer the states, which a CUDA graph would pass over."""
    hooks = (
        hook for part in model.modules() for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
    )
    known = ("transformers.", __name__.partition(".")[0])
    return is_on_one_device(model) and all(str(getattr(hook, "__module__", "")).startswith(known) for hook in hooks)


def execution_device(layer: nn.Module) -> torch.device:
    """Where a layer computes, which is not where an offloaded one's weights are."""
    device = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    return next(layer.parameters()).device if device is None else torch.device(device)


def loaded_parameters(model: nn.Module) -> Iterator[Tensor]:
    """Each parameter's values, with the offloaded ones read one at a time."""
    for name, parameter in model.named_parameters():
        if not parameter.is_meta:
            yield parameter
        elif name not in getattr(model, "all_tied_weights_keys", ()):  # offloading makes two parameters of a tied one
            owner, _, own_name = name.rpartition(".")
            layer: Any = model.get_submodule(owner)
            yield layer._hf_hook.weights_map[own_name]
