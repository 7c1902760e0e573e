"""Finds the least time that a job could take, from the machine's best rates for matrix products and memory."""

import os
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_lmtools.models.common.loading import default_device, fast_dtype
from hf_lmtools.runtime.onednn import fast_linear


@dataclass(frozen=True)
class Work:
    flops: float
    dtype: torch.dtype
    bytes_read: float = 0

    def times(self, count: float) -> "Work":
        return replace(self, flops=self.flops * count, bytes_read=self.bytes_read * count)


def weights_in(model: nn.Module) -> int:
    """Counts the weights of a model's linear layers, without the head."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head)
    return sum(layer.weight.numel() for layer in layers)


def head_of(model: Any) -> int:
    return model.get_output_embeddings().weight.numel()


def decoding(weights: int, rows: int, steps: int, dtype: torch.dtype) -> Work:
    return Work(2 * weights * rows, dtype, weights * dtype.itemsize).times(steps)


@dataclass
class Limits:
    flops_per_second: dict[torch.dtype, float]
    bytes_per_second: float

    @classmethod
    def measure(cls) -> "Limits":
        device, rates = default_device(), {}
        size, seconds_each = (
            (16_384 if device.type == "cuda" else 1536, 2) if not os.environ.get("BENCHMARK_TINY") else (8, 1e-9)
        )

        def best(operation: Callable[[], torch.Tensor]) -> float:
            """Returns the best time within two seconds, since a shared machine has slow spells."""
            timer, times = timeit.Timer(lambda: operation().flatten()[0].item()), []
            while sum(times) < seconds_each:
                times.append(timer.timeit(1))
            return min(times)

        for dtype in {torch.float32, fast_dtype()}:
            matrix = torch.randn(size, size, device=device, dtype=dtype)
            product = partial(nn.functional.linear, matrix, matrix)
            with torch.no_grad(), fast_linear(device):
                seconds = best(product)
            rates[dtype] = 2 * size**3 / min(seconds, best(product))
        beyond_caches = torch.ones(2**27, device=device)
        return cls(rates, beyond_caches.nbytes / best(beyond_caches.sum))

    def seconds(self, work: Sequence[Work]) -> float:
        return sum(
            max(each.flops / self.flops_per_second[each.dtype], each.bytes_read / self.bytes_per_second)
            for each in work
        )

    def __str__(self) -> str:
        rates = (f"{rate / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, rate in self.flops_per_second.items())
        return ", ".join([*rates, f"{self.bytes_per_second / 1e9:,.0f} GB/s"]).replace("torch.", "")
