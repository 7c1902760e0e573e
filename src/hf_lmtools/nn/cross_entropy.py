"""Cross-entropy over a large vocabulary that never holds more than one chunk of logits."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .compiling import compiled

Head = Callable[[Tensor], Tensor]

IGNORE_INDEX = -100
# Rows of logits at a time: enough to keep a GPU's matrix units busy, few enough to stay near a CPU's caches.
CPU_CHUNK_ROWS = 256
GPU_CHUNK_ROWS = 1024


@torch.compiler.disable  # a whole model's graph cannot hold a gradient taken in the forward pass
def chunked_cross_entropy(
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    head_parameters: Iterable[Tensor] = (),
    chunk_rows: int | None = None,
    *,
    weights: Tensor | None = None,
    compile: bool = False,
) -> Tensor:
    """Returns the summed fp32 cross-entropy of `head(hidden)`.

    Args:
        head: turns states `(rows, hidden)` into logits `(rows, vocab)`.
        hidden: the states of the labelled positions.
        targets: `(rows,)`; those of -100 add nothing.
        head_parameters: the head's weights, so that those in training get their gradient.
        chunk_rows: rows of logits held at once; the default suits the device.
        weights: `(rows,)`, a factor for each row's loss.
        compile: fuses the passes over the logits.
    """
    chunk_rows = chunk_rows or (CPU_CHUNK_ROWS if hidden.is_cpu else GPU_CHUNK_ROWS)
    weights = torch.ones_like(targets, dtype=torch.float32) if weights is None else weights
    chunk_loss = compiled(_chunk_loss) if compile else _chunk_loss
    chunks = zip(targets.split(chunk_rows), weights.split(chunk_rows), strict=True)
    losses = [partial(chunk_loss, head, *chunk) for chunk in chunks]

    trained = [parameter for parameter in head_parameters if parameter.requires_grad]
    if torch.is_grad_enabled() and (hidden.requires_grad or trained):
        return _GradientInForward.apply(losses, chunk_rows, hidden, *trained)
    return torch.stack([loss(states) for loss, states in zip(losses, hidden.split(chunk_rows), strict=True)]).sum()


def _chunk_loss(head: Head, targets: Tensor, weights: Tensor, hidden: Tensor) -> Tensor:
    return (F.cross_entropy(head(hidden).float(), targets, reduction="none") * weights).sum()


class _GradientInForward(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither stored nor computed twice."""

    @staticmethod
    def forward(ctx: Any, chunk_losses: list[Head], chunk_rows: int, hidden: Tensor, *parameters: Tensor) -> Tensor:
        losses, hidden_gradients = [], []
        totals = [torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in parameters]
        for chunk_loss, states in zip(chunk_losses, hidden.split(chunk_rows), strict=True):
            with torch.enable_grad():
                states = states.detach().requires_grad_()
                loss = chunk_loss(states)
            state_gradient, *gradients = torch.autograd.grad(loss, [states, *parameters], materialize_grads=True)
            losses.append(loss.detach())
            hidden_gradients.append(state_gradient)
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient
        ctx.save_for_backward(torch.cat(hidden_gradients), *totals)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * upstream for gradient in ctx.saved_tensors)
