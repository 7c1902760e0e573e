"""Tells where a module's weights are, and makes views: modules that share those weights but differ in one part."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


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


def unwrapped[Module: nn.Module](module: Module) -> Module:
    """Returns a view that runs its class's own `forward`. Accelerate's wrapper would run the original module."""
    view = object.__new__(type(module))  # FSDP's classes refuse `copy.copy`.
    vars(view).update({name: each.copy() if isinstance(each, dict) else each for name, each in vars(module).items()})
    vars(view).pop("forward", None)
    if hasattr(view, "_hf_hook"):
        view.forward = update_wrapper(partial(_placed_forward, view), view.forward)
    return view


def _placed_forward(view: Any, *args: Any, **kwargs: Any) -> Any:
    """As a `device_map` would have it: with the inputs and any offloaded weights brought to the module's device."""
    args, kwargs = view._hf_hook.pre_forward(view, *args, **kwargs)
    return view._hf_hook.post_forward(view, type(view).forward(view, *args, **kwargs))


def with_module[Module: nn.Module](root: Module, path: str, replacement: nn.Module) -> Module:
    return with_modules(root, {path: replacement})


def with_modules[Module: nn.Module](root: Module, replacements: Mapping[str, nn.Module]) -> Module:
    """Copies only the modules on the way down to each path."""
    below: dict[str, dict[str, nn.Module]] = {}
    for path, replacement in replacements.items():
        child, _, rest = path.partition(".")
        below.setdefault(child, {})[rest] = replacement
    view = unwrapped(root)
    for child, paths in below.items():
        view.add_module(child, paths[""] if "" in paths else with_modules(getattr(root, child), paths))
    return view


def with_forward[Module: nn.Module](module: Module, forward: Callable[..., Any]) -> Module:
    view = unwrapped(module)
    view.forward = forward
    return view


def in_dtype[Module: nn.Module](module: Module, dtype: torch.dtype) -> Module:
    """Returns a view with converted copies of the weights, for inference only."""
    view = with_modules(module, {name: in_dtype(child, dtype) for name, child in module.named_children()})
    for name, weight in module.named_parameters(recurse=False):
        view.register_parameter(name, nn.Parameter(weight.to(dtype), requires_grad=False))
    return view


def body_of(model: Any) -> nn.Module:
    """Returns a language model without its head. `get_decoder` alone finds the head where that is named `decoder`."""
    body = model.get_decoder()
    return body if isinstance(body, PreTrainedModel) and body is not model else model.base_model


def name_of(part: nn.Module, root: nn.Module) -> str:
    return next(name for name, module in root.named_modules() if module is part)
