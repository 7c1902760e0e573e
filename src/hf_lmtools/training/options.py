"""Checks a recipe's settings and turns them into a trainer's arguments."""

import dataclasses
import math
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainingArguments

from ..models.common.loading import default_device

# A recipe cannot honour these fields of `TrainingArguments`. Each maps to the remedy that its error gives.
NOT_IN_RECIPES = {
    "output_dir": "Set the recipe's own `output_dir`.",
    "resume_from_checkpoint": "The same command resumes an interrupted run, and `start_from` continues a bridge.",
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "A recipe always trains; set `eval_strategy` instead."),
    **dict.fromkeys(("include_for_metrics", "batch_eval_metrics"), "Use a trainer with `compute_metrics` for it."),
}
# Settings whose names start like these affect only how a run uses the machine and what it reports.
MAY_CHANGE_ON_RESUMING = (
    *("device_batch_size", "number of processes", "state_buffer_", "shard_llm", "activation_checkpointing"),
    *("gradient_checkpointing", "compile_layers", "use_cpu", "dataloader_", "ddp_", "torch_empty_cache_steps"),
    *("per_device_eval_batch_size", "eval_", "save_", "log_", "logging_", "report_to", "disable_tqdm", "run_name"),
    *("scored_rows", "shown_rows", "route_rows", "metric", "hub_", "push_to_hub"),
)


def option(default: Any, help_text: str) -> Any:
    """Declares a field of `TrainingArguments`, with its help text where `HfArgumentParser` looks for it."""
    return dataclasses.field(default=default, metadata={"help": help_text})


def uses_cpu(training: dict[str, Any]) -> bool:
    return training.get("use_cpu", default_device().type == "cpu")


def start_processes(training: dict[str, Any]) -> PartialState:
    """Initialises the process group as `Trainer` would. Only the first call sets the backend and the timeout."""
    timeout = timedelta(seconds=training.get("ddp_timeout", TrainingArguments.ddp_timeout))
    backend = {"backend": training["ddp_backend"]} if training.get("ddp_backend") else {}
    return PartialState(cpu=uses_cpu(training), timeout=timeout, **backend)


def fixed_on_resuming(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that must be unchanged for an interrupted run to resume."""
    return {
        name: fixed_on_resuming(value) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if not name.startswith(MAY_CHANGE_ON_RESUMING) and name not in NOT_IN_RECIPES
    }


def check_training(training: dict[str, Any], options_class: type, unsupported: Mapping[str, str]) -> None:
    """Validates a recipe's `training`. `unsupported` maps further fields that would have no effect to remedies."""
    check_names("training", training, options_class)
    for name, remedy in (NOT_IN_RECIPES | dict(unsupported)).items():
        if name in training:
            raise ValueError(f"`training.{name}` would have no effect in this recipe. {remedy}")
    if not training.get("push_to_hub") and (name := next((name for name in training if name.startswith("hub_")), "")):
        raise ValueError(f"`training.{name}` needs `training.push_to_hub`. Set that too, or leave it out.")


def trainer_arguments(recipe: Any) -> dict[str, Any]:
    """Returns the recipe's `training`, merged over the defaults that all recipes share."""
    shared = {"seed": recipe.seed, "use_cpu": uses_cpu(recipe.training), "save_total_limit": 2, "report_to": "none"}
    if recipe.training.get("push_to_hub"):  # Trainer would name the repository after the phase's folder.
        shared["hub_model_id"] = Path(recipe.output_dir).resolve().name
    # YAML reads the `no` of `save_strategy: no` as false.
    strategies = {key: "no" for key, value in recipe.training.items() if key.endswith("_strategy") and value is False}
    return shared | recipe.training | strategies


def check_names(section: str, options: dict[str, Any], options_class: type) -> None:
    if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(options_class)}):
        raise ValueError(f"`{section}` has no option {unknown[0]!r}. It takes the fields of {options_class.__name__}.")


def check_positive(settings: object, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and value <= 0:
            raise ValueError(f"`{name}` is {value}; it must be above 0.")


def batch_arguments(batch_size: int, device_batch_size: int) -> dict[str, int]:
    """Returns the per-device batch size and the accumulation steps that add up to exactly `batch_size`."""
    processes = PartialState().num_processes
    rows, remainder = divmod(batch_size, processes)
    if remainder:
        raise ValueError(f"A `batch_size` of {batch_size} is not divisible by {processes} processes. Use a multiple.")
    accumulation = next(steps for steps in range(math.ceil(rows / device_batch_size), rows + 1) if rows % steps == 0)
    return {
        "per_device_train_batch_size": rows // accumulation,
        "per_device_eval_batch_size": device_batch_size,
        "gradient_accumulation_steps": accumulation,
    }
