"""Activation checkpointing that repeats the same attention kernel, and that works on frozen layers too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .attention import attention_for_any_shape


def recomputed(call: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """`call(layer, ...)`, run again in the backward pass if `activation_checkpointing_enable` has marked the layer."""
    # Transformers sees to this itself only in training mode, which frozen layers are never in.
    if layer.training or not (torch.is_grad_enabled() and getattr(layer, "gradient_checkpointing", False)):
        return call(layer, *args, **kwargs)
    return on_same_kernel(layer._gradient_checkpointing_func, partial(call, layer, **kwargs), *args)


def on_same_kernel(checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any) -> Any:
    """The backward pass runs outside the caller's choice of attention kernel, and must repeat the same operations."""
    return checkpoint(function if torch.compiler.is_compiling() else attention_for_any_shape()(function), *args)
