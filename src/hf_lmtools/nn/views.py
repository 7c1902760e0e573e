"""Views of a model: they share its weights and hooks but differ in a part, and the model itself stays as it is."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def unwrapped(module: Module) -> Module:
    """Runs its class's own `forward`. Accelerate's wrappers are bound to the original, and would bypass any view."""
    view = copy.copy(module)
    view.__dict__.pop("forward", None)
    return view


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
