"""Cross-entropy over a large vocabulary that never holds more than one chunk of logits."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Head = Callable[[Tensor], Tensor]

# Rows of logits at a time: enough to keep a GPU's matrix units busy, few enough to stay near a CPU's caches.
CPU_CHUNK_ROWS = 256
GPU_CHUNK_ROWS = 1024


def chunked_cross_entropy(
    head: Head, hidden: Tensor, targets: Tensor, head_parameters: Iterable[Tensor] = (), chunk_rows: int | None = None
) -> Tensor:
    """Returns the summed fp32 cross-entropy of `head(hidden)`.

    Args:
        head: turns states `(rows, hidden)` into logits `(rows, vocab)`.
        hidden: the states of the labelled positions only.
        targets: `(rows,)`.
        head_parameters: the head's weights, so that those in training get their gradient.
        chunk_rows: rows of logits held at once; the default suits the device.
    """
    chunk_rows = chunk_rows or (CPU_CHUNK_ROWS if hidden.is_cpu else GPU_CHUNK_ROWS)
    trained = [parameter for parameter in head_parameters if parameter.requires_grad]
    if torch.is_grad_enabled() and (hidden.requires_grad or trained):
        return _GradientInForward.apply(head, targets, chunk_rows, hidden, *trained)
    chunks = zip(hidden.split(chunk_rows), targets.split(chunk_rows), strict=True)
    return torch.stack([_chunk_loss(head, *chunk) for chunk in chunks]).sum()


def _chunk_loss(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(head(hidden).float(), targets, reduction="sum")


class _GradientInForward(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither stored nor computed twice."""

    @staticmethod
    def forward(ctx: Any, head: Head, targets: Tensor, chunk_rows: int, hidden: Tensor, *weights: Tensor) -> Tensor:
        losses, hidden_gradients = [], []
        weight_gradients = [torch.zeros_like(weight) for weight in weights]
        for states, chunk_targets in zip(hidden.split(chunk_rows), targets.split(chunk_rows), strict=True):
            with torch.enable_grad():
                states = states.detach().requires_grad_()
                loss = _chunk_loss(head, states, chunk_targets)
            state_gradient, *gradients = torch.autograd.grad(loss, [states, *weights])
            losses.append(loss.detach())
            hidden_gradients.append(state_gradient)
            for total, gradient in zip(weight_gradients, gradients, strict=True):
                total += gradient
        ctx.save_for_backward(torch.cat(hidden_gradients), *weight_gradients)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(gradient * upstream for gradient in ctx.saved_tensors)
