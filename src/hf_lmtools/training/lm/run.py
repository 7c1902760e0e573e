"""Carries out a recipe: reads the text, makes a tokenizer, trains, and saves the model."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from accelerate import PartialState
from transformers import PreTrainedTokenizerBase, default_data_collator, set_seed

from ...data.cache import digest
from ...data.documents import hold_out, read_documents
from ...data.packed_text import PackedText, ShuffledPasses
from ...data.tokenization import tokenizer_for
from ...models.lmtools.modeling_lmtools import LMToolsWithHead, model_for
from ..options import as_typed, batch_arguments, uses_cpu
from ..run_folder import RunFolder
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
    folder = RunFolder(recipe.output_dir, recipe.overwrite)
    state = PartialState(cpu=uses_cpu(recipe.training))
    documents = read_documents(recipe.data, recipe.document, recipe.text_column)
    if recipe.validation_data is None:
        documents, held_out = hold_out(documents)
    else:
        held_out = read_documents(recipe.validation_data, recipe.document, recipe.text_column)
    tokenizer = tokenizer_for(recipe.objective, documents, recipe.tokenizer, recipe.vocab_size)
    config = recipe.model_config(tokenizer)
    tokenizer.model_max_length = config.max_position_embeddings
    text = PackedText(documents, tokenizer, config, recipe.sequence_length)
    validation = PackedText(held_out, tokenizer, config, recipe.sequence_length) if held_out else None
    steps = recipe.max_steps or math.ceil(recipe.epochs * len(text) / recipe.batch_size)
    arguments = _arguments(recipe, folder, steps, validation is not None, state.num_processes)

    by_content = ("output_dir", "overwrite", "data", "validation_data", "tokenizer")
    settings = {name: value for name, value in vars(recipe).items() if name not in by_content}
    contents = {"data": digest([documents, held_out]), "tokenizer": digest(tokenizer.get_vocab())}
    folder.open(settings | contents | {"number of processes": state.num_processes})

    set_seed(recipe.seed)
    model = model_for(config)
    logger.info(f"Training {model.num_parameters():,} parameters on {text.num_tokens:,} tokens for {steps:,} steps")
    rows = ShuffledPasses(text, arguments.max_steps * recipe.batch_size, recipe.seed)
    trainer = LMTrainer(model, arguments, default_data_collator, rows, validation, tokenizer)
    trainer.train(resume_from_checkpoint=folder.last_checkpoint("checkpoints"))
    model = trainer.trained_model().eval()
    model.config.use_cache = config.use_cache  # Trainer turns it off
    scores = {}
    if validation is not None:
        loss = loss_per_token(model, validation, recipe.device_batch_size)
        scores = {"loss": loss, "perplexity": math.exp(loss)}
    folder.finish(scores, tokenizer, model)
    return LMTrainingResult(model, tokenizer, scores, trainer.state.log_history)


def _arguments(recipe: LMRecipe, folder: RunFolder, steps: int, validates: bool, processes: int) -> LMTrainingArguments:
    between_checkpoints = max(steps // CHECKPOINTS, MIN_STEPS_BETWEEN_CHECKPOINTS)
    arguments: dict[str, Any] = {
        "output_dir": str(folder.work / "checkpoints"),
        "max_steps": steps,
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
        "seed": recipe.seed,
        "use_cpu": uses_cpu(recipe.training),
        "eval_strategy": "steps" if validates else "no",
        "eval_steps": between_checkpoints,
        "save_steps": between_checkpoints,
        "save_total_limit": 2,
        "logging_steps": max(steps // LOGS, 1),
        "report_to": "none",
        **batch_arguments(recipe.batch_size, recipe.device_batch_size, processes),
    }
    return LMTrainingArguments(**arguments | as_typed(recipe.training))
