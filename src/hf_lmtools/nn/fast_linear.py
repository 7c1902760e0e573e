"""Takes any model's linear layers off the slow kernels that torch picks for some of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

MIN_ROWS = 64  # oneDNN builds a kernel for each new shape, which a small product does not earn back
MIN_GPU_ROWS, ALIGNED_COLUMNS = 512, 8  # fewer rows do not earn back a copy of the weights
_HAS_X86_ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()


def fast_linear(device: torch.device) -> AbstractContextManager:
    """A context for inference. It changes only the rounding."""
    if device.type == "cuda":
        return _AlignedLinear()
    return _OneDNNLinear() if runs_onednn(device) else nullcontext()


def runs_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and _HAS_X86_ONEDNN and bool(torch.backends.mkldnn.enabled)


class _AlignedLinear(TorchFunctionMode):
    """A GPU runs at a fraction of its speed on an odd number of columns, such as GPT-2's 50,257 logits."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not (kwargs or types) and args[1].ndim == 2:
            states, weight, *bias = args
            if (extra := -len(weight) % ALIGNED_COLUMNS) and states.shape[:-1].numel() >= MIN_GPU_ROWS:
                bias = [F.pad(each, (0, extra)) for each in bias if each is not None]
                return F.linear(states, F.pad(weight, (0, 0, 0, extra)), *bias)[..., :-extra]
        return function(*args, **kwargs or {})


class _OneDNNLinear(TorchFunctionMode):
    """Torch gives fp32 to MKL, which runs at under half of oneDNN's speed on AMD's processors."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kwargs or types or torch.compiler.is_compiling()):
            if function is F.linear and _suits(*args):
                return onednn_linear(*args)
            if function is torch.addmm and _suits(args[1], args[2], args[0]):  # GPT-2's layers
                return onednn_linear(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


def _suits(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_plain = states.dtype == weight.dtype == torch.float32 and weight.ndim == 2 and (bias is None or bias.ndim == 1)
    is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return is_plain and is_inference and states.is_cpu and states.shape[:-1].numel() >= MIN_ROWS


def onednn_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")  # as `torch.compile` emits
