"""Carries out a recipe: reads and checks the data, completes it, trains each phase, and saves the bridge."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from transformers import set_seed

from ...data.cache import digest
from ...data.corpus import Corpus, Row, TranslationRows
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ..options import uses_cpu
from ..run_folder import RunFolder
from .phases import plan_phases, train_phase
from .recipe import Recipe
from .recipe_data import RecipeData
from .warm_start import warm_start_encoder

logger = logging.getLogger(__name__)


@dataclass
class TrainingResult:
    model: Bridge
    processor: XBridgeProcessor
    validation: Corpus
    scores: dict[str, dict[str, float]]
    """The last validation of each phase."""


def train_bridge(recipe: Recipe) -> TrainingResult:
    """Trains the bridge that `recipe` describes and saves it in `recipe.output_dir`, resuming any earlier attempt."""
    folder = RunFolder(recipe.output_dir, recipe.overwrite)
    state = PartialState(cpu=uses_cpu(recipe.training))
    backbones: dict[str, Any] = {"translator": recipe.translator, "llm": recipe.llm, "encoder": recipe.encoder}
    processor = XBridgeProcessor.from_backbones(
        **backbones,
        use_decoder=recipe.bridge.get("use_decoder", True),
        use_chat_template=recipe.use_chat_template,
        prompts=recipe.prompts,
    )
    phases = plan_phases(recipe, processor.use_decoder, folder, state.num_processes)
    data = RecipeData.read(recipe, processor)

    set_seed(recipe.seed)
    dtype = recipe.dtype if recipe.dtype == "auto" else getattr(torch, recipe.dtype)
    model = Bridge.from_backbones(**backbones, dtype=dtype, **recipe.bridge).to(state.device)
    with state.main_process_first():
        corpus, validation = data.complete(recipe, model, processor)
    if state.is_main_process:
        folder.open(_settings(recipe, model, [vars(corpus), data.task_rows], state.num_processes))
    state.wait_for_everyone()

    def finish(step: str, scores: dict[str, float]) -> None:
        if state.is_main_process:
            folder.mark_finished(step, model, scores)
        state.wait_for_everyone()

    if recipe.warm_start.encoder_steps and not folder.load_if_finished("warm_start", model):
        sample = corpus.sample(math.ceil(recipe.warm_start.texts / (len(corpus.sources) + 1)), recipe.seed)
        warm_start_encoder(model, processor, sample, recipe.warm_start.encoder_steps, recipe.seed)
        finish("warm_start", {})

    rows: dict[str, tuple[Sequence[Row], Sequence[Row]]] = {
        "translate": (TranslationRows(corpus), TranslationRows(validation)),
        "answer": data.split_task_rows(recipe),
    }
    for name, (task, arguments) in phases.items():
        processor.task = task
        if not folder.load_if_finished(name, model):
            logger.info("Training %s", name)
            finish(name, train_phase(model, processor, arguments, *rows[task], folder.last_checkpoint(name)))
    scores = {name: folder.scores(name) for name in phases}

    model.set_stage(1).eval()
    if state.is_main_process:
        model.save_pretrained(folder.path)
        processor.save_pretrained(folder.path)
        (folder.path / "validation.json").write_text(json.dumps(scores, indent=2))
    state.wait_for_everyone()
    if state.is_main_process:
        folder.close()
    return TrainingResult(model, processor, validation, scores)


def _settings(recipe: Recipe, model: Bridge, data: object, processes: int) -> dict[str, Any]:
    """What must be the same for a run to resume. Data and backbones count by content, not by name."""
    by_content = ("output_dir", "overwrite", "data", "validation_data", "task_data", "llm", "translator", "encoder")
    settings = {name: value for name, value in vars(recipe).items() if name not in by_content}
    checksums = {role: record["checksum"] for role, record in model.config.backbones.items()}
    return settings | checksums | {"data": digest(data), "number of processes": processes}
