"""From a recipe's settings to a trainer's arguments."""

import dataclasses
import math
from typing import Any

from ..nn.precision import default_device


def option(default: Any, help_text: str) -> Any:
    """A field of `TrainingArguments`, with its help where `HfArgumentParser` looks for it."""
    return dataclasses.field(default=default, metadata={"help": help_text})


def uses_cpu(training: dict[str, Any]) -> bool:
    return training.get("use_cpu", default_device().type == "cpu")


def as_typed(training: dict[str, Any]) -> dict[str, Any]:
    """YAML reads the `no` of `save_strategy: no` as false."""
    return training | {name: "no" for name, value in training.items() if name.endswith("_strategy") and value is False}


def check_names(section: str, options: dict[str, Any], holder: type) -> None:
    if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(holder)}):
        raise ValueError(f"`{section}` has no option {unknown[0]!r}. It takes the fields of {holder.__name__}.")


def check_positive(settings: object, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and value <= 0:
            raise ValueError(f"`{name}` is {value}; it must be above 0.")


def batch_arguments(batch_size: int, device_batch_size: int, processes: int) -> dict[str, int]:
    """Rows a device and accumulation steps that make exactly `batch_size`."""
    rows, rest = divmod(batch_size, processes)
    if rest:
        raise ValueError(f"A `batch_size` of {batch_size} cannot be shared by {processes} processes. Use a multiple.")
    accumulation = next(steps for steps in range(math.ceil(rows / device_batch_size), rows + 1) if rows % steps == 0)
    return {
        "per_device_train_batch_size": rows // accumulation,
        "per_device_eval_batch_size": device_batch_size,
        "gradient_accumulation_steps": accumulation,
    }
