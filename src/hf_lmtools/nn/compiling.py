"""When a job is long enough to earn back compiling, and the compiled forms of functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.utils import logging

logger = logging.get_logger("transformers.hf_lmtools")

# One to two minutes of uncompiled work on an H100, where compiling takes 20 to 60 seconds.
BREAK_EVEN_FLOPS = 2e16
# About seven minutes on a CPU, where compiling takes up to one and saves a sixth.
CPU_BREAK_EVEN_FLOPS_A_THREAD = 1e14
MAX_GRAPHS_A_FUNCTION = 32  # one function serves several models, with and without gradients


class Compiling:
    """Decides whether a model's layers run compiled.

    Compiling begins once the work done would have paid for it, unless a trainer knows the job's size beforehand.

    Attributes:
        enabled: `True` or `False` settles the matter; `None` leaves it to the work.
        expected_flops: of the whole of a running job. It decides alone, so that a resumed run decides the same.
    """

    def __init__(self) -> None:
        self.enabled: bool | None = None
        self.expected_flops: float | None = None
        self._flops = 0.0

    def add_work(self, flops: float) -> None:
        if not torch.compiler.is_compiling():
            self._flops += flops

    def is_on(self, device: torch.device) -> bool:
        if torch.compiler.is_compiling():  # the caller compiles the whole model
            return False
        if self.enabled is not None:
            return self.enabled
        enough = {"cuda": BREAK_EVEN_FLOPS, "cpu": CPU_BREAK_EVEN_FLOPS_A_THREAD * torch.get_num_threads()}
        return (self.expected_flops or self._flops) >= enough.get(device.type, torch.inf) and can_compile(device)

    def is_on_for_inference(self, device: torch.device) -> bool:
        """On a CPU, compiled layers would lose the faster products of `fast_linear` and `with_blocked_weights`."""
        return (device.type != "cpu" or bool(self.enabled)) and self.is_on(device)


@functools.cache
def can_compile(device: torch.device) -> bool:
    """It takes a compiler, Python's headers and on a GPU Triton, and no job should end for want of one."""
    try:
        torch.compile(lambda values: values + 1)(torch.ones(2, device=device))
    except Exception as error:
        logger.warning(f"The layers stay uncompiled, and so slower, since `torch.compile` fails here: {error}")
        return False
    return True


@functools.cache
def compiled(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """`torch.compile`, with settings that hold for this function alone.

    Args:
        dynamic: makes the first graph serve all sizes, where by default the second does.
    """
    from torch._dynamo import config as dynamo  # these take a second to import
    from torch.fx.experimental import _config as shapes

    graphs = torch.compile(function, dynamic=dynamic)

    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            # Or a graph from a layer without hooks would pass over those of another layer.
            dynamo.patch(recompile_limit=MAX_GRAPHS_A_FUNCTION, skip_nnmodule_hook_guards=False),
            # Or two sizes that are equal by chance count as the same one, and it compiles anew when they part.
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return graphs(*args, **kwargs)

    return call
