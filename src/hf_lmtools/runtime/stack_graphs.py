"""Replays the forward and backward passes of a translator's layers as CUDA graphs.

On a small batch, launching their kernels takes several times as long as running them. A graph has fixed shapes, so a
batch is padded with extra rows to one of a few sizes.
"""

import copy
import functools
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from ..models.common.modules import with_forward
from .cuda_graphs import GraphPool
from .fallback import has_user_hooks, turned_off, works
from .packing import Packing

STACK_GRAPHS = "Replaying a translator's layers as CUDA graphs"
DEVICES = ("cuda",)
MAX_TOKENS = 4096  # A larger batch keeps the GPU busy without a graph.
# No multiple of this is a model's width, which `torch.compile` would take for the same dimension.
TOKEN_STEP = 248
ROW_STEP, MIN_EXTRA_ROWS = 16, 8

_by_first_weight = WeakTensorKeyDictionary()
_lock = threading.Lock()


class Rows(NamedTuple):
    """Packed states `(1, tokens, hidden)`, and the rows that they belong to."""

    states: Tensor
    packing: Packing

    def tensors(self) -> list[Tensor]:
        return [self.states, *(each for each in vars(self.packing).values() if isinstance(each, Tensor))]


type Stack = Callable[..., Tensor]


def replay_stack(layers: nn.Module, fast: Stack, plain: Stack, inputs: Sequence[Rows]) -> Tensor:
    """Returns `fast(*inputs)`, from a graph where that is safe and gains. Each new graph is checked against `plain`."""
    if STACK_GRAPHS in turned_off or not _suits(layers, inputs):
        return fast(*inputs)
    weights = dict(layers.named_parameters())
    trained = {name: each for name, each in weights.items() if each.requires_grad and torch.is_grad_enabled()}
    first, addresses = next(iter(weights.values())), [each.data_ptr() for each in weights.values()]
    if first not in _by_first_weight or _by_first_weight[first].addresses != addresses:
        _by_first_weight[first] = _StackGraphs(addresses, first.device)
    graphs, padded = _by_first_weight[first], _padded(inputs)
    kinds = [(each.shape, each.dtype, each.requires_grad) for rows in padded for each in rows.tensors()]
    key = *kinds, *trained, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")

    def replay() -> Tensor:
        if key not in graphs.passes:
            graphs.passes[key] = _Passes(graphs, with_forward(layers, fast), padded, trained)
        differentiable = *(rows.states for rows in padded), *trained.values()
        return _Replayed.apply(graphs, graphs.passes[key], padded, *differentiable)[:, : inputs[0].states.shape[1]]

    is_ready = key in graphs.passes or works(STACK_GRAPHS, object(), replay, partial(plain, *inputs))
    return replay() if is_ready else fast(*inputs)


def _suits(layers: nn.Module, inputs: Sequence[Rows]) -> bool:
    """A graph runs no Python, so it would miss a hook, a switched adapter or activation checkpointing."""
    if not all(rows.states.device.type in DEVICES and rows.states.shape[1] <= MAX_TOKENS for rows in inputs):
        return False
    return not (torch.is_inference_mode_enabled() or has_user_hooks(layers)) and all(
        type(part).__module__.startswith(("torch.nn.", "transformers."))
        and not (part.training or "_hf_hook" in vars(part) or vars(part).get("gradient_checkpointing"))
        for part in layers.modules()
    )


def _padded(inputs: Sequence[Rows]) -> list[Rows]:
    """Pads the decoder's tokens and its memory to one size, which keeps the graphs few. No extra row is empty."""
    real_rows, counts = len(inputs[0].packing.mask), [rows.states.shape[1] for rows in inputs]
    extra_rows = MIN_EXTRA_ROWS + -(real_rows + MIN_EXTRA_ROWS) % ROW_STEP
    tokens = math.ceil((max(counts) + extra_rows) / TOKEN_STEP) * TOKEN_STEP
    longest = max(math.ceil((tokens - min(counts)) / extra_rows), *(rows.packing.mask.shape[1] for rows in inputs))
    size = real_rows + extra_rows, 2 ** longest.bit_length() - 1, tokens
    return [Rows(F.pad(states, (0, 0, 0, tokens - states.shape[1])), each.padded_to(*size)) for states, each in inputs]


class _StackGraphs:
    """The graphs of one stack, which are valid while its weights stay at these addresses."""

    def __init__(self, addresses: list[int], device: torch.device) -> None:
        self.addresses, self.pool = addresses, GraphPool(device)
        self.passes: dict[Any, _Passes] = {}
        # All sizes share the buffer for the weights' gradients, and the pool holds the activations of one call.
        self.buffer_of_size = functools.cache(partial(torch.empty, dtype=torch.float32, device=device))
        self.last_inputs: list[Rows] | None = None


class _Passes:
    """The forward and the backward graph for one size. They read their own `inputs` and `upstream`."""

    def __init__(self, graphs: _StackGraphs, stack: nn.Module, inputs: list[Rows], trained: dict[str, Any]) -> None:
        self.inputs = [Rows(states.detach().clone(), copy.deepcopy(packing)) for states, packing in inputs]
        self.weight_gradients = graphs.buffer_of_size(sum(map(Tensor.numel, trained.values())))
        has_backward = bool(trained) or any(rows.states.requires_grad for rows in inputs)
        recorded: list[Tensor] = []

        def forward() -> Tensor:
            # Autograd ties a leaf to the stream that first used it, so each pass gets new aliases.
            weights: dict[str, Any] = {name: nn.Parameter(weight.detach()) for name, weight in trained.items()}
            own = [Rows(states.detach().requires_grad_(has_backward), packing) for states, packing in self.inputs]
            recorded[:] = functional_call(stack, weights, tuple(own)), *(rows.states for rows in own), *weights.values()
            return recorded[0].detach()

        def backward() -> Sequence[Tensor]:
            gradients = torch.autograd.grad(recorded[0], recorded[1:], self.upstream, materialize_grads=True)
            if trained:
                torch.cat([each.flatten() for each in gradients[len(inputs) :]], out=self.weight_gradients)
            return gradients[: len(inputs)]

        self.upstream = torch.zeros_like(forward())  # This first run compiles, which a capture cannot.
        if has_backward:
            backward()
        self.forward, self.output = graphs.pool.capture(forward)
        if has_backward:
            self.backward, self.state_gradients = graphs.pool.capture(backward)

    def run_forward(self, graphs: _StackGraphs, inputs: list[Rows]) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            for target, source in zip(own.tensors(), given.tensors(), strict=True):
                target.copy_(source)
        self.forward()
        graphs.last_inputs = inputs


class _Replayed(torch.autograd.Function):
    """Copies each result out of the pool at once, since the next replay overwrites it."""

    @staticmethod
    def forward(ctx: Any, graphs: _StackGraphs, passes: _Passes, inputs: list[Rows], *differentiable: Tensor) -> Tensor:
        ctx.graphs, ctx.passes = graphs, passes
        ctx.inputs = [Rows(states.detach(), packing) for states, packing in inputs]
        ctx.shapes = [weight.shape for weight in differentiable[len(inputs) :]]
        with _lock:
            passes.run_forward(graphs, ctx.inputs)
            return passes.output.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        graphs, passes = ctx.graphs, ctx.passes
        with _lock:
            if graphs.last_inputs is not ctx.inputs:  # Another pass has overwritten this one's activations.
                passes.run_forward(graphs, ctx.inputs)
            passes.upstream.copy_(upstream)
            passes.backward()
            graphs.last_inputs = None
            *of_states, flat = (each.clone() for each in (*passes.state_gradients, passes.weight_gradients))
        of_weights = map(Tensor.view, flat.split_with_sizes([shape.numel() for shape in ctx.shapes]), ctx.shapes)
        return None, None, None, *of_states, *of_weights
