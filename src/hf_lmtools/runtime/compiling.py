"""Decides when a job is long enough to earn back compiling, and runs a layer compiled or checkpointed."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from ..models.common.modules import with_forward
from .attention import attention_for_any_shape
from .fallback import turned_off, works

COMPILING = "`torch.compile`"
# This is one to two minutes of uncompiled work on an H100, where compiling takes 20 to 60 seconds.
BREAK_EVEN_FLOPS = 2e16
# This is about seven minutes on a CPU, where compiling takes up to one and saves a sixth.
CPU_BREAK_EVEN_FLOPS_PER_THREAD = 1e14
MAX_GRAPHS_PER_FUNCTION = 64  # One function serves several models, with and without gradients.


@dataclass
class Compiling:
    """Decides whether a model's layers run compiled. By default only long training is, and serving never.

    Attributes:
        enabled: `True` or `False` settles the matter; `None` leaves it to the size of the job.
        expected_flops: the size of a trainer's whole run. It decides alone, so that a resumed run decides the same.
        trained_flops: the training done so far, which decides in any other training loop.
    """

    enabled: bool | None = None
    expected_flops: float | None = None
    trained_flops: float = 0.0

    def add_work(self, flops: float) -> None:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.trained_flops += flops

    def is_on(self, device: torch.device) -> bool:
        if torch.compiler.is_compiling() or COMPILING in turned_off:  # The caller may compile the whole model.
            return False
        if self.enabled is not None:
            return self.enabled
        enough = {"cuda": BREAK_EVEN_FLOPS, "cpu": CPU_BREAK_EVEN_FLOPS_PER_THREAD * torch.get_num_threads()}
        flops = self.expected_flops or self.trained_flops * torch.is_grad_enabled()
        return flops >= enough.get(device.type, torch.inf) and not torch.is_inference_mode_enabled()


@functools.cache
def compiled(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """Returns `function` under `torch.compile`, with settings that hold for it alone, or plain if that fails.

    Args:
        function: may be called twice with its first arguments, and must allow that.
        dynamic: makes the first graph serve all sizes, where by default the second does.
    """
    graphs = torch.compile(function, dynamic=dynamic)

    def run(*args: Any, **kwargs: Any) -> Any:
        # Without the guards, a graph from a layer with no hooks would skip those of another layer.
        with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS_PER_FUNCTION, skip_nnmodule_hook_guards=False):
            return graphs(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        fast, plain = partial(run, *args, **kwargs), partial(function, *args, **kwargs)
        variant = function, dynamic, type(args[0]), torch.is_grad_enabled()
        return fast() if works(COMPILING, variant, fast, plain) else plain()

    return call


def call_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer. One graph of this serves all of a model's layers, so depth adds no compile time."""
    return layer.forward(*args, **kwargs)


def fast_layer(
    layer: nn.Module, compile: bool, dynamic: bool | None = True, cache_index: int | None = None, offload: bool = False
) -> nn.Module:
    """Returns a view of a layer that is compiled if asked, and checkpointed if it is frozen and marked for that.

    Transformers checkpoints a layer only in training mode, which frozen ones are never in. The layer's own hooks stay
    outside both the graph and the checkpoint.

    Args:
        cache_index: hands the layer only this part of a KV cache, so that its graph does not depend on its number.
        offload: keeps a checkpoint's inputs in the CPU's memory.
    """
    recomputes = not layer.training and torch.is_grad_enabled() and getattr(layer, "gradient_checkpointing", False)
    if not (compile or recomputes):
        return layer
    call = compiled(call_layer, dynamic) if compile else call_layer

    def own(value: Any) -> Any:
        return value.layers[cache_index] if cache_index is not None and isinstance(value, Cache) else value

    def forward(*args: Any, **kwargs: Any) -> Any:
        run = partial(call, layer, **{name: own(value) for name, value in kwargs.items()})
        if not recomputes:
            return run(*map(own, args))
        with save_on_cpu(pin_memory=args[0].is_cuda) if offload else nullcontext():
            # The backward pass runs outside the caller's choice of attention kernel, and must repeat that kernel.
            return checkpoint(attention_for_any_shape()(run), *args, use_reentrant=False)

    return with_forward(layer, forward)
