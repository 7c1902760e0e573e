"""Defines a benchmark case, and times it with clocks that wait for the GPU."""

import contextlib
import gc
import io
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from limits import Work
from torch._dynamo.utils import counters
from transformers import TrainerCallback, trainer

from hf_lmtools.models.common.loading import default_device
from hf_lmtools_command import main

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
IS_TINY = bool(os.environ.get("BENCHMARK_TINY"))
"""Runs every case at a size that only shows whether it works."""


def sized(on_gpu: Any, on_cpu: Any, tiny: Any) -> Any:
    return tiny if IS_TINY else on_gpu if ON_GPU else on_cpu


@dataclass
class Measurement:
    rate: float
    unit: str
    seconds: float
    peak_gib: float | None
    """On a GPU, the most memory allocated during the timed part. On a CPU, the most that the process ever held."""
    warm_up_seconds: float
    """The duration of the first calls, which compile and capture, and do not count."""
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
    work_of: str | None = None
    """The case that counts this job's needed work, if this one cannot."""


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def apart(job: Callable[[], Any]) -> Any:
    """Runs a job. On a CPU it gets a process of its own, so that its peak memory can be measured."""
    gc.collect()
    if ON_GPU or IS_TINY:
        torch.cuda.empty_cache()
        return job()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(job).result()


class Stopwatch:
    def __init__(self) -> None:
        self.created = now()

    def warmed_up(self) -> None:
        self.started = now()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()

    def stop(self) -> None:
        self.seconds = now() - self.started
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.peak_gib = (torch.cuda.max_memory_allocated() if ON_GPU else resident) / 2**30

    def measurement(self, items: float, unit: str, *work: Work) -> Measurement:
        warm_up = self.started - self.created
        return Measurement(items / self.seconds, f"{unit}/s", self.seconds, self.peak_gib, warm_up, work)


def timed(warm_up: Callable[[], object], work: Callable[[], object]) -> Stopwatch:
    """Times `work`. A run in which a new shape had to be compiled counts as warm-up, and is repeated."""
    watch, graphs = Stopwatch(), None
    warm_up()
    while graphs != (graphs := counters["stats"]["unique_graphs"]):
        watch.warmed_up()
        work()
        watch.stop()
    return watch


def timed_training(run: Callable[[dict[str, Any]], object], warm_up_steps: int, steps: int) -> Stopwatch:
    """Times the last `steps` of the Trainer in `run`, which gets the training arguments that all runs share."""
    watch = Stopwatch()

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step == warm_up_steps:
                watch.warmed_up()
            elif state.global_step == state.max_steps:
                watch.stop()

    callbacks = mock.patch.object(trainer, "DEFAULT_CALLBACKS", [Clock, *trainer.DEFAULT_CALLBACKS])
    with tempfile.TemporaryDirectory() as folder, callbacks:
        shared = {"output_dir": folder, "max_steps": warm_up_steps + steps, "use_cpu": not ON_GPU}
        run(shared | {"save_strategy": "no", "report_to": "none", "disable_tqdm": True})
    return watch


def run_command(*words: str, **flags: Any) -> None:
    """Runs a command in this process, since the import is timed in a case of its own."""
    values = (value if isinstance(value, str | Path) else json.dumps(value) for value in flags.values())
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
        assert main([*words, *(f"--{name}={value}" for name, value in zip(flags, values, strict=True))]) == 0
