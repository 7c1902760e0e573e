"""When a job is long enough to earn back compiling, and the compiled forms of functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._triton import has_triton

# About a minute of uncompiled work on an H100. Compiling saves a third of that, and takes about as long.
BREAK_EVEN_FLOPS = 2e16


class Compiling:
    """Decides whether a model's layers run compiled.

    A trainer that knows the job's size says so at the start. Otherwise compiling begins once the work done would have
    paid for it, which never costs more than twice the better choice.

    Attributes:
        enabled: `True` or `False` settles the matter; `None` leaves it to the work done.
    """

    def __init__(self) -> None:
        self.enabled: bool | None = None
        self._flops = 0.0

    def plan(self, flops: float, device: torch.device) -> None:
        if self.enabled is None:
            self.enabled = _pays(flops, device)

    def add_work(self, flops: float, device: torch.device) -> bool:
        """Returns whether to do this work compiled."""
        if torch.compiler.is_compiling():  # the caller compiles the whole model
            return False
        self._flops += flops
        return _pays(self._flops, device) if self.enabled is None else self.enabled


def _pays(flops: float, device: torch.device) -> bool:
    return device.type == "cuda" and flops >= BREAK_EVEN_FLOPS and has_triton()


@functools.cache
def compiled(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    return torch.compile(function, dynamic=dynamic)


def call_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Compiled, this serves every layer of a stack with one graph, and leaves the layers as they are."""
    return layer(*args, **kwargs)
