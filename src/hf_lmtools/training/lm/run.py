"""Runs a small model's recipe: reads the text, makes a tokenizer, trains the model and saves it."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase, default_data_collator, set_seed

from ...data.cache import digest
from ...data.documents import cleaned_as_in_first_release, hold_out, read_documents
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

CHECKPOINTS_PER_RUN, MIN_STEPS_BETWEEN_CHECKPOINTS, LOGS_PER_RUN = 10, 50, 50


@dataclass
class LMTrainingResult:
    """Holds what `train_lm` returns."""

    model: LMToolsWithHead
    tokenizer: PreTrainedTokenizerBase
    scores: dict[str, float]
    """The validation `loss` in nats per token and its `perplexity`. It is empty if no text was held out."""
    history: list[dict[str, float]]
    """The trainer's `log_history`."""


def train_lm(recipe: LMRecipe) -> LMTrainingResult:
    """Trains a small language model from scratch, and saves it with its tokenizer in `recipe.output_dir`.

    If the folder holds an interrupted run with the same settings, that run is resumed.

    Args:
        recipe: the data, the model's shape and the training settings.

    Returns:
        An object with the trained `model`, its `tokenizer`, the validation `scores` (`loss` and `perplexity`), and the
        trainer's log as `history`.

    Raises:
        FileExistsError: if the folder already holds a model and `overwrite` is not set, or another run is using it.
        ValueError: if the data is unusable, an interrupted run had other settings, or training diverges.

    Example:
        ```python
        from hf_lmtools import LMRecipe, train_lm

        shape = {"hidden_size": 64, "num_hidden_layers": 2}
        recipe = LMRecipe("small-lm", data="text.txt", model=shape, sequence_length=32, batch_size=8, max_steps=10)
        print(train_lm(recipe).scores)
        ```
    """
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

    not_compared = ("output_dir", "overwrite", "data", "validation_data", "tokenizer")
    settings = {name: value for name, value in vars(recipe).items() if name not in not_compared}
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
    model.config.use_cache = config.use_cache  # Trainer turns it off.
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
    """Returns the training and validation documents, cleaned as the first release did if it started this run."""
    sources = [source for source in (recipe.data, recipe.validation_data) if source is not None]
    parts = [read_documents(source, recipe.document, recipe.text_column) for source in sources]

    def split(parts: list[list[str]]) -> tuple[list[str], list[str]]:
        return hold_out(parts[0]) if len(parts) == 1 else (parts[0], parts[1])

    if earlier_settings is not None:
        pairs = zip(parts, sources, strict=True)
        cleaned = split([cleaned_as_in_first_release(part, source, recipe.text_column) for part, source in pairs])
        if digest(cleaned) == earlier_settings["data"]:
            return cleaned
    return split(parts)


def _arguments(recipe: LMRecipe, folder: RunFolder, steps: int, validates: bool) -> LMTrainingArguments:
    between_checkpoints = max(steps // CHECKPOINTS_PER_RUN, MIN_STEPS_BETWEEN_CHECKPOINTS)
    arguments: dict[str, Any] = {
        "output_dir": str(folder.work / "lm"),
        "max_steps": steps,
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
        "eval_strategy": "steps" if validates else "no",
        "eval_steps": between_checkpoints,
        "save_steps": between_checkpoints,
        "logging_steps": max(steps // LOGS_PER_RUN, 1),
        **batch_arguments(recipe.batch_size, recipe.device_batch_size),
    }
    return LMTrainingArguments(**arguments | trainer_arguments(recipe))
