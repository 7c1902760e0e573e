"""Views of a model: they share its weights and hooks but differ in a part, and the model itself stays as it is."""

from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def unwrapped(module: Module) -> Module:
    """Runs its class's own `forward`. Accelerate's wrappers are bound to the original, and would bypass any view."""
    view = object.__new__(type(module))  # FSDP's classes cannot be copied
    vars(view).update(vars(module))
    vars(view).pop("forward", None)
    if hasattr(view, "_hf_hook"):
        view.forward = update_wrapper(partial(_placed_forward, view), view.forward)
    return view


def _placed_forward(view: Any, *args: Any, **kwargs: Any) -> Any:
    """As a `device_map` would have it: with the inputs and any offloaded weights brought to the module's device."""
    args, kwargs = view._hf_hook.pre_forward(view, *args, **kwargs)
    return view._hf_hook.post_forward(view, type(view).forward(view, *args, **kwargs))


def with_module(root: Module, path: str, replacement: nn.Module) -> Module:
    return with_modules(root, {path: replacement})


def with_modules(root: Module, replacements: Mapping[str, nn.Module]) -> Module:
    """Copies only the modules on the way down to each path."""
    below: dict[str, dict[str, nn.Module]] = {}
    for path, replacement in replacements.items():
        child, _, rest = path.partition(".")
        below.setdefault(child, {})[rest] = replacement
    view = unwrapped(root)
    view._modules = root._modules | {
        child: paths[""] if "" in paths else with_modules(getattr(root, child), paths) for child, paths in below.items()
    }
    return view


def with_forward(module: Module, forward: Callable[..., Any]) -> Module:
    view = unwrapped(module)
    view.forward = forward
    return view


def in_dtype(module: Module, dtype: torch.dtype) -> Module:
    """Has converted copies of the weights, and so is for inference only."""
    view: Any = unwrapped(module)
    view._parameters = {name: each if each is None else each.to(dtype) for name, each in module._parameters.items()}
    view._modules = {name: in_dtype(child, dtype) for name, child in module.named_children()}
    return view
