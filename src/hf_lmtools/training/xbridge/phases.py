"""Turns a recipe's phases into runs of the trainer."""

import gc
from collections.abc import Sequence
from typing import Any

from ...data.corpus import Row
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ..options import as_typed, batch_arguments, check_names, uses_cpu
from ..run_folder import RunFolder
from .recipe import Phase, Recipe
from .trainer import XBridgeTrainer, XBridgeTrainingArguments

SHARED_ARGUMENTS: dict[str, Any] = {
    "adam_beta2": 0.98,
    "warmup_steps": 0.03,
    "logging_steps": 25,
    "save_total_limit": 2,
    "report_to": "none",
}


def plan_phases(
    recipe: Recipe, has_decoder: bool, folder: RunFolder, processes: int
) -> dict[str, tuple[str, XBridgeTrainingArguments]]:
    """The task and the arguments of each phase that runs, made first so that a mistake in them shows at once."""
    check_names("training", recipe.training, XBridgeTrainingArguments)
    is_new = recipe.start_from is None
    # Apart, stage 1's two sides are stages 2 and 3 on translation data.
    table = {
        "stage1": ("translate", 1 if recipe.joint else 2, is_new),
        "stage1_decoder": ("translate", 3, is_new and has_decoder and not recipe.joint),
        "stage2": ("answer", 2, recipe.task_data is not None),
        "stage3": ("answer", 3, recipe.task_data is not None and has_decoder),
    }
    phases = {}
    for name, (task, stage, runs) in table.items():
        phase: Phase = getattr(recipe, name)
        if runs and phase.max_steps != 0:
            arguments: dict[str, Any] = {
                "output_dir": str(folder.work / name),
                "stage": stage,
                "seed": recipe.seed,
                "use_cpu": uses_cpu(recipe.training),
                "learning_rate": phase.learning_rate,
                **batch_arguments(phase.batch_size, phase.device_batch_size, processes),
                "num_train_epochs": phase.epochs,
                "max_steps": phase.max_steps or -1,
                "state_passes": phase.state_passes,
                "eval_steps": phase.eval_steps,
                "save_steps": phase.save_steps,
                "decoder_warm_start_steps": recipe.warm_start.decoder_steps if name == "stage1_decoder" else 0,
            }
            phases[name] = task, XBridgeTrainingArguments(**SHARED_ARGUMENTS | arguments | as_typed(recipe.training))
    return phases


def train_phase(
    model: Bridge,
    processor: XBridgeProcessor,
    arguments: XBridgeTrainingArguments,
    rows: Sequence[Row],
    validation: Sequence[Row],
    checkpoint: str | None,
) -> dict[str, float]:
    arguments.eval_strategy = "steps" if len(validation) else "no"
    trainer = XBridgeTrainer(model, arguments, train_dataset=rows, eval_dataset=validation, processing_class=processor)
    trainer.train(resume_from_checkpoint=checkpoint)
    evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    del trainer
    gc.collect()  # frees the optimiser and the kept states, and takes DDP's hooks off the model
    return {
        name.removeprefix("eval_"): value
        for name, value in (evaluations or [{}])[-1].items()
        if name.endswith(("loss", "bleu", "chrf"))
    }
