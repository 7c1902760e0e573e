"""Defines the settings for training a small model. YAML files and flags hold only what differs from the defaults."""

from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...data.documents import unused_reading_options
from ...data.packed_text import check_row_length
from ...data.tokenization import DEFAULT_VOCAB_SIZE, MIN_VOCABULARY
from ...models.lmtools.configuration_lmtools import TASK_CLASSES, TOKEN_FIELDS, LMToolsConfig
from ..options import check_names, check_positive, check_training
from .trainer import LMTrainingArguments

DEFAULT_SHAPE = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}


@dataclass
class LMRecipe:
    """Describes how to train a small language model from scratch.

    Args:
        output_dir: the folder that the model and its tokenizer are saved in. An interrupted run in it is resumed.
        data: a text file, a folder of .txt files, a table (JSONL, CSV, Parquet) or hub:owner/name[:subset][@split].
        validation_data: validation text, in the same forms as data. By default, the end of data is held out.
        document: what counts as one document in a text file: line, paragraph or file. Documents do not attend to each
            other.
        text_column: the column that holds the text in a table.
        tokenizer: bpe or word to train a new tokenizer, or the model id or folder of one to reuse.
        vocab_size: the maximum vocabulary size of a new tokenizer.
        objective: causal, masked or block_diffusion.
        model: fields of LMToolsConfig. The default shape is 4 layers of width 256.
        sequence_length: the number of tokens per row.
        batch_size: the number of rows per optimiser step, over all devices.
        device_batch_size: the maximum number of rows on one device at once. Gradient accumulation makes up the rest.
        epochs: the number of passes over the data.
        max_steps: the number of optimiser steps. It overrides epochs.
        learning_rate: the peak learning rate.
        weight_decay: the weight decay. Raise it for many epochs over little text.
        training: further fields of LMTrainingArguments.
        seed: the seed for the initial weights, the order of the data and the masking noise.
        overwrite: whether to replace an earlier run in output_dir.

    Raises:
        ValueError: if a setting is unknown, out of range, or would have no effect.
    """

    output_dir: str
    data: Any
    validation_data: Any = None
    document: str = "line"
    text_column: str = "text"
    tokenizer: str = "bpe"
    vocab_size: int = DEFAULT_VOCAB_SIZE
    objective: str = "causal"
    model: dict[str, Any] = field(default_factory=dict)
    sequence_length: int = 128
    batch_size: int = 32
    device_batch_size: int = 32
    epochs: float = 1.0
    max_steps: int | None = None
    learning_rate: float = LMTrainingArguments.learning_rate
    weight_decay: float = LMTrainingArguments.weight_decay
    training: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_positive(self, "sequence_length", "batch_size", "device_batch_size")
        check_positive(self, "epochs", "max_steps", "learning_rate")
        check_names("model", self.model, LMToolsConfig)
        unsupported = {
            "num_train_epochs": "Set `epochs`.",
            "train_sampling_strategy": "Rows are equally long, and are shuffled anew in each pass.",
        }
        if self.training.get("muon", LMTrainingArguments.muon):
            optimizer_fields = ("optim", "optim_args", "optim_target_modules")
            unsupported |= dict.fromkeys(optimizer_fields, "Set `training.muon` to false.")
        check_training(self.training, LMTrainingArguments, unsupported)
        if self.objective not in TASK_CLASSES:
            raise ValueError(f"`objective` is {self.objective!r}. Use one of {list(TASK_CLASSES)}.")
        if taken := sorted(self.model.keys() & {"objective", "vocab_size", *TOKEN_FIELDS}):
            raise ValueError(f"`model` cannot set {taken[0]!r}. The recipe's `objective` and its tokenizer decide it.")
        check_row_length(self.sequence_length, self.model_config())  # This rejects a bad shape before text is read.

    def unused_options(self) -> dict[str, str]:
        """Returns the options that have no effect on this run, each with the reason."""
        reasons = {
            ("epochs",): self.max_steps is not None and "`max_steps` decides the run's length; set that to null",
            ("vocab_size",): self.tokenizer not in MIN_VOCABULARY and "the tokenizer is reused as it is",
            ("model.block_size", "model.canvas_length"): self.objective != "block_diffusion" and "it is for diffusion",
            ("model.mask_probability",): self.objective != "masked" and "it is for the masked objective",
        }
        unused = {name: reason for names, reason in reasons.items() if reason for name in names}
        return unused | unused_reading_options(self.text_column, self.data, self.validation_data)

    def model_config(self, tokenizer: PreTrainedTokenizerBase | None = None) -> LMToolsConfig:
        """Builds the config of the model that this recipe trains.

        Args:
            tokenizer: the tokenizer that sets the vocabulary size and the special token ids, if there is one yet.

        Returns:
            The default shape, with the recipe's `model` fields and objective applied.
        """
        fields: dict[str, Any] = DEFAULT_SHAPE | {"max_position_embeddings": self.sequence_length} | self.model
        fields["objective"] = self.objective
        return LMToolsConfig(**fields) if tokenizer is None else LMToolsConfig.for_tokenizer(tokenizer, **fields)
