"""Cases, and clocks that wait for the device."""

import gc
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from limits import Work
from torch._dynamo.utils import counters
from transformers import Trainer, TrainerCallback

from hf_lmtools.nn.precision import default_device

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"


@dataclass
class Measurement:
    rate: float
    unit: str
    seconds: float
    peak_gib: float
    """On a GPU, allocated during the timed part; on a CPU, the most that the case's process ever held."""
    warm_up_seconds: float
    """Of the untimed first calls, which do any compiling."""
    work: Sequence[Work]


Run = Callable[[], Measurement]


@dataclass
class Case:
    name: str
    run: Run
    baseline: str | None = None
    """The name of an earlier case."""
    tenth: Run | None = None
    """The same job at a tenth of the size."""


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

    def measurement(self, items: float, unit: str, *work: Work) -> Measurement:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = (torch.cuda.max_memory_allocated() if ON_GPU else resident) / 2**30
        return Measurement(items / self.seconds, f"{unit}/s", self.seconds, peak, self.started - self.created, work)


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
