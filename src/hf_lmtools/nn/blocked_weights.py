"""A CPU decodes from a copy of the weights in oneDNN's blocked layout, which each step would make anew."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from .fast_linear import onednn_linear, runs_onednn
from .placement import runs_plainly
from .views import Module, unwrapped, with_modules

MIN_WEIGHTS = 256 * 256  # a smaller product takes less time than oneDNN's call
MAX_COPY_BYTES = 2 * 2**30

_copies = WeakTensorKeyDictionary()  # making them takes as long as several steps


class BlockableLinear(nn.Linear):
    """A subclass gains from the copy by calling `project`."""

    blocked: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        return self.project(input, self.bias)

    def project(self, input: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() or self.blocked is None:
            return F.linear(input, self.weight, bias)
        return onednn_linear(input, self.blocked, bias)


def with_blocked_weights(model: Module) -> Module:
    """A view for one call of `generate`, which changes only the rounding. Where that cannot be had, the model."""
    if not runs_onednn(next(model.parameters()).device) or torch.is_autocast_enabled("cpu"):
        return model
    parts = dict(model.named_modules())
    layers = {name: part for name, part in parts.items() if _suits(part) and "encoder" not in name.split(".")}
    if not 0 < sum(layer.weight.nbytes for layer in layers.values()) <= MAX_COPY_BYTES:
        return model
    # A view would pass over a patched `forward`, and a user's hook would be handed a module that it does not know.
    if any("forward" in vars(part) for part in parts.values()) or not runs_plainly(model):
        return model
    return with_modules(model, {name: _blocked(layer) for name, layer in layers.items()})


def _suits(part: Any) -> bool:
    is_linear = type(part) is nn.Linear or isinstance(part, BlockableLinear)
    if not is_linear or type(part.weight) not in (nn.Parameter, Tensor):
        return False
    has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported
    has_kernel = part.weight.dtype == torch.float32 or (part.weight.dtype == torch.bfloat16 and has_bf16())
    return has_kernel and part.weight.numel() >= MIN_WEIGHTS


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
    view.__class__, view.blocked = BlockableLinear if type(layer) is nn.Linear else type(layer), blocked
    return view
