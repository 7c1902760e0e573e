"""Repeats a function as a CUDA graph. Launching a decoding step's kernels one by one takes longer than they run."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .fallback import turn_off, turned_off

CUDA_GRAPHS, MAX_TRIALS = "Replaying a CUDA graph", 3
Step = Callable[[Tensor], Any]

_capture_lock = threading.Lock()
_of_this_thread = threading.local()


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector may destroy an earlier graph at any moment, and CUDA then aborts the capture of this one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Replay:
    """Calls a function plainly until a call has not waited for the GPU, which a graph cannot, and then replays it.

    The input must keep its shape, other tensors that the function reads must change in place only, and each call
    overwrites the last one's outputs. A thread may use only its newest `Replay` on a device, as they share memory.
    The function is the same in every call. It is not kept, so that its owner and the graph are freed without a cycle.
    """

    def __init__(self, enabled: bool = True) -> None:
        self.trials_left = MAX_TRIALS if enabled and CUDA_GRAPHS not in turned_off else 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.can_capture = False

    def __call__(self, function: Step, value: Tensor) -> Any:
        if self.can_capture and self.graph is None:
            with _capture_lock, _no_collection(), torch.cuda.device(value.device):
                try:
                    self._capture(function, value.clone())
                except Exception as error:  # A capture runs no kernel, so the plain call below can take its place.
                    self.can_capture, self.trials_left = False, 0
                    turn_off(CUDA_GRAPHS, error)
        if self.graph is not None:
            self.input.copy_(value)
            self.graph.replay()
            return self.output
        if value.is_cuda and self.trials_left:
            with _capture_lock:
                return self._try(function, value)
        return function(value)

    def _try(self, function: Step, value: Tensor) -> Any:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = function(value)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self.trials_left -= 1
        self.can_capture = not any("called a synchronizing" in str(warning.message) for warning in caught)
        return output

    def _capture(self, function: Step, value: Tensor) -> None:
        # A finished graph's memory goes back only when the allocator is emptied, so each takes over the last one's.
        earlier = vars(_of_this_thread).setdefault("by_device", {})
        stream, last_graph = earlier.get(value.device) or (torch.cuda.Stream(), None)
        self.input, graph = value, torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # `torch.cuda.graph` would empty the allocator, which is slow.
            graph.capture_begin(last_graph and last_graph.pool(), capture_error_mode="thread_local")
            try:
                self.output = function(value)
            finally:
                graph.capture_end()
        self.graph, earlier[value.device] = graph, (stream, graph)
