"""Runs linear layers on an x86 CPU through oneDNN, where torch's own choice of kernel is slower."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..models.common.loading import fast_dtype
from ..models.common.modules import unwrapped, with_modules
from ..models.lmtools.heads import Head
from .fallback import runs_plainly, works

MIN_ROWS = 64  # oneDNN builds a kernel for each new shape, which a smaller product does not earn back.
MIN_WEIGHTS = 256 * 256  # A smaller product takes less time than oneDNN's call.
MAX_COPY_BYTES = 2 * 2**30
_HAS_X86_ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()

_copies = WeakTensorKeyDictionary()  # Making them takes as long as several decoding steps.


def onednn_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")


def runs_onednn(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    if not (device.type == "cpu" and _HAS_X86_ONEDNN and torch.backends.mkldnn.enabled):
        return False
    states, weight = torch.arange(512.0, device=device).sin().to(dtype).view(2, 8, 32)

    def fast() -> Tensor:
        return onednn_linear(states, weight) + onednn_linear(states, torch.ops.mkldnn._reorder_linear_weight(weight))

    has_kernel = dtype in (torch.float32, fast_dtype(device)) and not torch.is_autocast_enabled("cpu")
    return has_kernel and works("oneDNN's linear kernel", dtype, fast, lambda: 2 * F.linear(states, weight))


def fast_linear(device: torch.device) -> AbstractContextManager:
    """Returns a context for inference in fp32. Torch gives that to MKL, which has half of oneDNN's speed on AMD."""
    return _OneDNNLinear() if runs_onednn(device) else nullcontext()


class _OneDNNLinear(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kwargs or types or torch.compiler.is_compiling()):
            if function is F.linear and _suits(*args):
                return onednn_linear(*args)
            if function is torch.addmm and _suits(args[1], args[2], args[0]):  # GPT-2's layers call this.
                return onednn_linear(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


def _suits(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_plain = states.dtype == weight.dtype == torch.float32 and weight.ndim == 2 and (bias is None or bias.ndim == 1)
    is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return is_plain and is_inference and states.is_cpu and states.shape[:-1].numel() >= MIN_ROWS


def with_blocked_weights[Module: nn.Module](model: Module) -> Module:
    """Returns a view for one call of `generate`, or the model itself where that would not gain.

    The view reads a copy of the weights in oneDNN's blocked layout, which each decoding step would otherwise make anew.
    """
    first, parts = next(model.parameters()), dict(model.named_modules())
    if not runs_onednn(first.device, first.dtype):
        return model
    layers = {
        name: part
        for name, part in parts.items()
        if _is_blockable(part, first.dtype) and "encoder" not in name.split(".")
    }
    if not 0 < sum(layer.weight.nbytes for layer in layers.values()) <= MAX_COPY_BYTES:
        return model
    # A view would pass over a patched `forward`, and a user's hook would be handed a module that it does not know.
    if any("forward" in vars(part) for part in parts.values()) or not runs_plainly(model):
        return model
    return with_modules(model, {name: _blocked(layer) for name, layer in layers.items()})


def _is_blockable(part: Any, dtype: torch.dtype) -> bool:
    is_linear = type(part) in (nn.Linear, Head) and type(part.weight) in (nn.Parameter, Tensor)
    return is_linear and part.weight.dtype == dtype and part.weight.numel() >= MIN_WEIGHTS


@torch.no_grad()
def _blocked(layer: Any) -> nn.Module:
    # One product shows whether the weights have changed. A version counter misses writes to `.data`, such as PEFT's.
    weight = layer.weight
    product = F.linear(torch.arange(1, weight.shape[1] + 1).sin().to(weight), weight)
    earlier, blocked = _copies.get(weight, (None, None))
    if earlier is None or earlier.dtype != product.dtype or not earlier.equal(product):
        blocked = torch.ops.mkldnn._reorder_linear_weight(weight)
        _copies[weight] = product, blocked
    view = unwrapped(layer)
    if isinstance(layer, Head):
        view.project = lambda states, bias: onednn_linear(states, blocked, bias)
    else:
        view.forward = partial(onednn_linear, weight=blocked, bias=layer.bias)
    return view
