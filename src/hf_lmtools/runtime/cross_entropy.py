"""Computes the cross-entropy over a large vocabulary while holding only one chunk of logits at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.common.padding import IGNORE_INDEX
from .compiling import compiled

Head = Callable[[Tensor], Tensor]

# A chunk has enough rows to keep a GPU's matrix units busy, or few enough to stay near a CPU's caches.
CPU_CHUNK_ROWS = 256
GPU_CHUNK_ROWS = 1024


@torch.compiler.disable  # A whole model's graph cannot hold a gradient that is taken in the forward pass.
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
    chunks = list(zip(*(rows.split(chunk_rows) for rows in (hidden, targets, weights)), strict=True))
    trained = [parameter for parameter in head_parameters if parameter.requires_grad]
    if torch.is_grad_enabled() and (hidden.requires_grad or trained):
        differentiate = compiled(_fused_gradient_and_loss) if compile else _gradient_and_loss
        return _GradientInForward.apply(head, differentiate, chunks, hidden, *trained)
    loss = compiled(_loss) if compile else _loss
    return torch.stack([loss(head(states), *wanted) for states, *wanted in chunks]).sum()


def _loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (F.cross_entropy(logits.float(), targets, reduction="none") * weights).sum()


def _gradient_and_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        loss = _loss(logits.requires_grad_(), targets, weights)
    return torch.autograd.grad(loss, logits)[0], loss.detach()


def _fused_gradient_and_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Writes out the gradient by hand, which compiles to one kernel. A graph cannot hold a call of autograd."""
    total, weights = logits.float().logsumexp(1, keepdim=True), (weights * (targets != IGNORE_INDEX))[:, None]
    is_target = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device) == targets.int()[:, None]
    logit_gradient = ((logits - total).exp() - is_target.float()) * weights
    losses = total - logits.gather(1, targets.clamp(min=0)[:, None])
    return logit_gradient.to(logits.dtype), (losses * weights).sum()


class _GradientInForward(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither stored nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, differentiate: Any, chunks: list[tuple[Tensor, ...]], hidden: Tensor, *parameters: Tensor
    ) -> Tensor:
        losses, hidden_gradients, totals = [], [], list[Tensor]()
        for states, *wanted in chunks:
            with torch.enable_grad():
                logits = head(states := states.detach().requires_grad_())
            logit_gradient, loss = differentiate(logits.detach(), *wanted)
            state_gradient, *gradients = torch.autograd.grad(
                logits, [states, *parameters], logit_gradient, materialize_grads=True
            )
            del logits, logit_gradient  # This frees them before the next chunk's are made.
            losses.append(loss)
            hidden_gradients.append(state_gradient)
            for total, gradient in zip(totals, gradients, strict=False):
                total.add_(gradient)
            totals = totals or [each.to(torch.promote_types(each.dtype, torch.float32)) for each in gradients]
        ctx.save_for_backward(torch.cat(hidden_gradients), *totals)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(gradient * upstream for gradient in ctx.saved_tensors)
