"""Views of a model: they share its weights and hooks but differ in a part, and the model itself stays as it is."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def _view(module: Module) -> Module:
    view = copy.copy(module)
    view.__dict__.pop("forward", None)  # Accelerate's hooks bind `forward` to the original
    return view


def with_module(root: Module, path: str, replacement: nn.Module) -> Module:
    """Copies only the modules on the way down to `path`."""
    child, _, rest = path.partition(".")
    view = _view(root)
    view._modules = root._modules | {
        child: with_module(getattr(root, child), rest, replacement) if rest else replacement
    }
    return view


def with_forward(module: Module, forward: Callable[..., Any]) -> Module:
    view = _view(module)
    view.forward = forward
    return view


def in_dtype(module: Module, dtype: torch.dtype) -> Module:
    """Has converted copies of the weights, and so is for inference only."""
    view: Any = _view(module)
    view._parameters = {name: each if each is None else each.to(dtype) for name, each in module._parameters.items()}
    view._modules = {name: in_dtype(child, dtype) for name, child in module.named_children()}
    return view
