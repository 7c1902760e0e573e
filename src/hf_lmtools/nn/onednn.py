"""fp32 linear layers on oneDNN. Torch gives them to MKL, which runs at under half that speed on AMD's processors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

MIN_ROWS = 64  # oneDNN builds a kernel for each new shape, which a small product does not earn back


def onednn_linear(device: torch.device) -> AbstractContextManager:
    """A context for inference. It changes only the rounding."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    return _OneDNNLinear() if device.type == "cpu" and is_x86 and torch.backends.mkldnn.enabled else nullcontext()


class _OneDNNLinear(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kwargs or types):
            if function is F.linear and _suits(*args):
                return _linear(*args)
            if function is torch.addmm and _suits(args[1], args[2], args[0]):  # GPT-2's layers
                return _linear(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


def _suits(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_plain = states.dtype == weight.dtype == torch.float32 and weight.ndim == 2 and (bias is None or bias.ndim == 1)
    is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return is_plain and is_inference and states.is_cpu and states.shape[:-1].numel() >= MIN_ROWS


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")  # what `torch.compile` emits
