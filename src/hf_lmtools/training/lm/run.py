"""Carries out a recipe: reads the text, makes a tokenizer, trains, and saves the model."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from accelerate import PartialState
from transformers import PreTrainedTokenizerBase, default_data_collator, set_seed

from ...data.cache import digest
from ...data.documents import hold_out, read_documents, tidied
from ...data.packed_text import PackedText, ShuffledPasses
from ...data.tokenization import tokenizer_for
from ...models.lmtools.modeling_lmtools import LMToolsWithHead, model_for
from ..divergence import check_losses
from ..options import batch_arguments, start_processes, trainer_arguments
from ..run_folder import RunFolder
from ..trainer import publish_if_asked
from .recipe import LMRecipe
from .trainer import LMTrainer, LMTrainingArguments
from .validation import loss_per_token

logger = logging.getLogger(__name__)

CHECKPOINTS, MIN_STEPS_BETWEEN_CHECKPOINTS, LOGS = 10, 50, 50


@dataclass
class LMTrainingResult:
    model: LMToolsWithHead
    tokenizer: PreTrainedTokenizerBase
    scores: dict[str, float]
    """The validation `loss` in nats a token, and its exponential, `perplexity`. Empty if no text was held out."""
    history: list[dict[str, float]]
    """Trainer's log."""


def train_lm(recipe: LMRecipe) -> LMTrainingResult:
    """Trains the model that `recipe` describes and saves it in `recipe.output_dir`, resuming any earlier attempt."""
    start_processes(recipe.training)
    with RunFolder(recipe.output_dir, recipe.overwrite).claimed() as folder:
        result = _train(recipe, folder)
    publish_if_asked(recipe, result.model, result.tokenizer, result.scores)
    return result


def _train(recipe: LMRecipe, folder: RunFolder) -> LMTrainingResult:
    documents, held_out = _read(recipe, folder.earlier_settings)
    tokenizer = tokenizer_for(recipe.objective, documents, recipe.tokenizer, recipe.vocab_size)
    config = recipe.model_config(tokenizer)
    tokenizer.model_max_length = config.max_position_embeddings
    text = PackedText(documents, tokenizer, config, recipe.sequence_length)
    validation = PackedText(held_out, tokenizer, config, recipe.sequence_length) if held_out else None
    steps = recipe.max_steps or math.ceil(recipe.epochs * len(text) / recipe.batch_size)
    arguments = _arguments(recipe, folder, steps, validation is not None)

    by_content = ("output_dir", "overwrite", "data", "validation_data", "tokenizer")
    settings = {name: value for name, value in vars(recipe).items() if name not in by_content}
    contents = {"data": digest([documents, held_out]), "tokenizer": digest(tokenizer.get_vocab())}
    folder.open(settings | contents, tokenizer, config)

    set_seed(recipe.seed)
    model = model_for(config)
    logger.info(f"Training {model.num_parameters():,} parameters on {text.num_tokens:,} tokens for {steps:,} steps")
    data_seed = recipe.seed if arguments.data_seed is None else arguments.data_seed
    rows = ShuffledPasses(text, arguments.max_steps * recipe.batch_size, data_seed)
    trainer = LMTrainer(model, arguments, default_data_collator, rows, validation, tokenizer)
    trainer.train(resume_from_checkpoint=folder.last_checkpoint("lm"))
    trainer.save_state()
    model = trainer.trained_model().eval()
    model.config.use_cache = config.use_cache  # Trainer turns it off
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    check_losses({"loss": losses[-1]} if losses else {}, "by its end")
    scores = {}
    if validation is not None:
        loss = loss_per_token(model, validation, recipe.device_batch_size)
        check_losses({"validation loss": loss}, "by its end")
        scores = {"loss": loss, "perplexity": math.exp(loss)}
    folder.finish(recipe, scores, tokenizer, model)
    return LMTrainingResult(model, tokenizer, scores, trainer.state.log_history)


def _read(recipe: LMRecipe, earlier_settings: dict[str, Any] | None) -> tuple[list[str], list[str]]:
    """Returns the training and the held-out documents. A run that the first release began gets them as it had them."""
    sources = [source for source in (recipe.data, recipe.validation_data) if source is not None]
    parts = [read_documents(source, recipe.document, recipe.text_column) for source in sources]

    def split(parts: list[list[str]]) -> tuple[list[str], list[str]]:
        return hold_out(parts[0]) if len(parts) == 1 else (parts[0], parts[1])

    if earlier_settings is not None:
        as_then = split([tidied(part, source, recipe.text_column) for part, source in zip(parts, sources, strict=True)])
        if digest(as_then) == earlier_settings["data"]:
            return as_then
    return split(parts)


def _arguments(recipe: LMRecipe, folder: RunFolder, steps: int, validates: bool) -> LMTrainingArguments:
    between_checkpoints = max(steps // CHECKPOINTS, MIN_STEPS_BETWEEN_CHECKPOINTS)
    arguments: dict[str, Any] = {
        "output_dir": str(folder.work / "lm"),
        "max_steps": steps,
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
        "eval_strategy": "steps" if validates else "no",
        "eval_steps": between_checkpoints,
        "save_steps": between_checkpoints,
        "logging_steps": max(steps // LOGS, 1),
        **batch_arguments(recipe.batch_size, recipe.device_batch_size, PartialState().num_processes),
    }
    return LMTrainingArguments(**arguments | trainer_arguments(recipe))
