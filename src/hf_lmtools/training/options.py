"""From a recipe's settings to a trainer's arguments."""

import dataclasses
import math
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainingArguments

from ..models.common.loading import default_device

# Fields of `TrainingArguments` that a recipe could not honour, and what to do instead.
NOT_IN_RECIPES = {
    "output_dir": "Set the recipe's own `output_dir`.",
    "resume_from_checkpoint": "The same command resumes an interrupted run, and `start_from` continues a bridge.",
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "A recipe always trains, and `eval_strategy` evaluates."),
    **dict.fromkeys(("include_for_metrics", "batch_eval_metrics"), "It needs a `compute_metrics`; use a trainer."),
}
# Settings that decide how a run uses the machine and what it reports, by name or by the start of their names.
MAY_CHANGE_ON_RESUMING = (
    *("device_batch_size", "number of processes", "state_buffer_", "shard_llm", "activation_checkpointing"),
    *("gradient_checkpointing", "compile_layers", "use_cpu", "dataloader_", "ddp_", "torch_empty_cache_steps"),
    *("per_device_eval_batch_size", "eval_", "save_", "log_", "logging_", "report_to", "disable_tqdm", "run_name"),
    *("scored_rows", "shown_rows", "route_rows", "metric", "hub_", "push_to_hub"),
)


def option(default: Any, help_text: str) -> Any:
    """A field of `TrainingArguments`, with its help where `HfArgumentParser` looks for it."""
    return dataclasses.field(default=default, metadata={"help": help_text})


def uses_cpu(training: dict[str, Any]) -> bool:
    return training.get("use_cpu", default_device().type == "cpu")


def start_processes(training: dict[str, Any]) -> PartialState:
    """Joins the other processes as Trainer would. Only the first call decides the backend and the time-out."""
    timeout = timedelta(seconds=training.get("ddp_timeout", TrainingArguments.ddp_timeout))
    backend = {"backend": training["ddp_backend"]} if training.get("ddp_backend") else {}
    return PartialState(cpu=uses_cpu(training), timeout=timeout, **backend)


def deciding(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that an interrupted run must keep."""
    return {
        name: deciding(value) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if not name.startswith(MAY_CHANGE_ON_RESUMING) and name not in NOT_IN_RECIPES
    }


def check_training(training: dict[str, Any], holder: type, refused: Mapping[str, str]) -> None:
    """Checks a recipe's `training`. `refused` names further fields that would have no effect, each with its remedy."""
    check_names("training", training, holder)
    for name, remedy in (NOT_IN_RECIPES | dict(refused)).items():
        if name in training:
            raise ValueError(f"`training.{name}` would have no effect in this recipe. {remedy}")
    if not training.get("push_to_hub") and (name := next((name for name in training if name.startswith("hub_")), "")):
        raise ValueError(f"`training.{name}` needs `training.push_to_hub`. Set that too, or leave it out.")


def trainer_arguments(recipe: Any) -> dict[str, Any]:
    """The recipe's `training`, over what all of its trainers share."""
    shared = {"seed": recipe.seed, "use_cpu": uses_cpu(recipe.training), "save_total_limit": 2, "report_to": "none"}
    if recipe.training.get("push_to_hub"):  # Trainer would name the repository after the phase's folder.
        shared["hub_model_id"] = Path(recipe.output_dir).resolve().name
    # YAML reads the `no` of `save_strategy: no` as false.
    typed = {name: "no" for name, value in recipe.training.items() if name.endswith("_strategy") and value is False}
    return shared | recipe.training | typed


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
