"""Finds where a module's weights are, and makes views: copies of a module that share weights but differ in a part."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def is_dispatched(model: nn.Module) -> bool:
    """Returns whether a `device_map` has spread the model over several devices or offloaded some of its weights."""
    return hasattr(model, "_hf_hook")


def is_sharded(model: nn.Module) -> bool:
    return getattr(model, "has_sharded_layers", False)


def is_quantised(model: nn.Module) -> bool:
    return getattr(model, "is_quantized", False)


def is_on_one_device(model: nn.Module) -> bool:
    """Returns whether the weights are plain tensors on one device, as compiling and CUDA graphs require."""
    return not (is_dispatched(model) or is_sharded(model) or is_quantised(model))


def execution_device(layer: nn.Module) -> torch.device:
    """Returns the device on which a layer computes. An offloaded layer keeps its weights elsewhere."""
    device = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    return next(layer.parameters()).device if device is None else torch.device(device)


def loaded_parameters(model: nn.Module) -> Iterator[Tensor]:
    """Yields each parameter's values, and reads the offloaded ones one at a time."""
    for name, parameter in model.named_parameters():
        if not parameter.is_meta:
            yield parameter
        elif name not in getattr(model, "all_tied_weights_keys", ()):  # Offloading splits a tied parameter in two.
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
    """Runs a view under Accelerate's hook, which brings the inputs and any offloaded weights to its device."""
    args, kwargs = view._hf_hook.pre_forward(view, *args, **kwargs)
    return view._hf_hook.post_forward(view, type(view).forward(view, *args, **kwargs))


def with_module[Module: nn.Module](root: Module, path: str, replacement: nn.Module) -> Module:
    """Returns a view of `root` in which the submodule at `path` is replaced."""
    return with_modules(root, {path: replacement})


def with_modules[Module: nn.Module](root: Module, replacements: Mapping[str, nn.Module]) -> Module:
    """Returns a view of `root` with several submodules replaced. Only the modules along each path are copied."""
    below: dict[str, dict[str, nn.Module]] = {}
    for path, replacement in replacements.items():
        child, _, rest = path.partition(".")
        below.setdefault(child, {})[rest] = replacement
    view = unwrapped(root)
    for child, paths in below.items():
        view.add_module(child, paths[""] if "" in paths else with_modules(getattr(root, child), paths))
    return view


def with_forward[Module: nn.Module](module: Module, forward: Callable[..., Any]) -> Module:
    """Returns a view of the module that runs `forward` in place of its own."""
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
