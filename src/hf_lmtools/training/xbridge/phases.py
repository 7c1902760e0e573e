"""Turns a recipe's phases into runs of the trainer."""

import gc
from pathlib import Path
from typing import Any

from ...data.collator import XBridgeCollator
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ..divergence import check_losses
from ..options import batch_arguments, trainer_arguments, uses_cpu
from ..run_folder import RunFolder
from .recipe import Phase, Recipe
from .recipe_data import Split
from .trainer import XBridgeTrainer, XBridgeTrainingArguments

DECODER_PHASES = ("stage1_decoder", "stage3")
SHARED_ARGUMENTS: dict[str, Any] = {"adam_beta2": 0.98, "warmup_steps": 0.03, "logging_steps": 25}


def plan_phases(
    recipe: Recipe, has_decoder: bool, folder: RunFolder, processes: int
) -> dict[str, tuple[str, XBridgeTrainingArguments]]:
    """Returns the task and the arguments of each phase that runs. Building them up front reports mistakes early."""
    stages = {"stage1": (1, None if recipe.joint else "encoder"), "stage1_decoder": (1, "decoder")}
    phases = {}
    for name, (stage, side) in (stages | {"stage2": (2, None), "stage3": (3, None)}).items():
        phase: Phase = getattr(recipe, name)
        if not recipe.why_skipped(name) and phase.max_steps != 0 and (has_decoder or name not in DECODER_PHASES):
            arguments: dict[str, Any] = {
                "output_dir": str(folder.work / name),
                "stage": stage,
                "side": side,
                "eval_strategy": "steps",
                "fp16": recipe.dtype == "float16" and not uses_cpu(recipe.training),  # It needs loss scaling.
                "learning_rate": phase.learning_rate,
                **batch_arguments(phase.batch_size, phase.device_batch_size, processes),
                "num_train_epochs": phase.epochs,
                "max_steps": phase.max_steps or -1,
                "state_passes": phase.state_passes,
                "eval_steps": phase.eval_steps,
                "save_steps": phase.save_steps,
                "decoder_warm_start_steps": recipe.warm_start.decoder_steps if name == "stage1_decoder" else 0,
            }
            task = "translate" if stage == 1 else "answer"
            phases[name] = task, XBridgeTrainingArguments(**SHARED_ARGUMENTS | arguments | trainer_arguments(recipe))
    return phases


def train_phase(
    model: Bridge, processor: XBridgeProcessor, args: XBridgeTrainingArguments, split: Split, checkpoint: str | None
) -> dict[str, float]:
    """Trains one phase, from `checkpoint` if there is one, and returns its last validation scores."""
    if not len(split.validation):
        args.eval_strategy = "no"
    trainer = XBridgeTrainer(model, args, XBridgeCollator(processor), split.training, split.validation)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_state()
    evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    del trainer
    gc.collect()  # This frees the optimiser and the kept states, and removes DDP's hooks from the model.
    scores = {
        name.removeprefix("eval_"): value
        for name, value in (evaluations or [{}])[-1].items()
        if name.endswith(("loss", "bleu", "chrf"))
    }
    check_losses(scores, f"in {Path(args.output_dir).name}")
    return scores
