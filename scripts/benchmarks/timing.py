"""Clocks that wait for the device."""

import gc
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.utils import counters
from transformers import Trainer, TrainerCallback

from hf_lmtools.nn.precision import default_device

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"


@dataclass
class Measurement:
    value: float
    unit: str
    peak_gib: float | None
    """Allocated on the GPU during the timed part."""
    warm_up_seconds: float
    """Of the untimed first calls, which do any compiling."""


Case = tuple[str, Callable[[], Measurement]]


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def free_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()


class Stopwatch:
    def __init__(self) -> None:
        self.created = now()

    def warmed_up(self) -> None:
        self.started = now()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()

    def stop(self) -> None:
        self.seconds = now() - self.started

    def measurement(self, value: float, unit: str) -> Measurement:
        peak = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None
        return Measurement(value, unit, peak, self.started - self.created)


def timed(warm_up: Callable[[], object], work: Callable[[], object]) -> Stopwatch:
    """A run in which a new shape had to be compiled counts as warm-up too."""
    watch, graphs = Stopwatch(), None
    warm_up()
    while graphs != (graphs := counters["stats"]["unique_graphs"]):
        watch.warmed_up()
        work()
        watch.stop()
    return watch


def timed_training(make_trainer: Callable[[dict[str, Any]], Trainer], warm_up_steps: int, steps: int) -> Stopwatch:
    """Times the last `steps` of a run. `make_trainer` gets the training arguments that all runs share."""
    watch = Stopwatch()

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step == warm_up_steps:
                watch.warmed_up()
            elif state.global_step == state.max_steps:
                watch.stop()

    with tempfile.TemporaryDirectory() as folder:
        shared = {"output_dir": folder, "max_steps": warm_up_steps + steps, "use_cpu": not ON_GPU}
        trainer = make_trainer(shared | {"save_strategy": "no", "report_to": "none", "disable_tqdm": True})
        trainer.add_callback(Clock())
        trainer.train()
    return watch
