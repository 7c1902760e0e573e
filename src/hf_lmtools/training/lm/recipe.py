"""All that a small model's training depends on. Defaults live here; YAML files and flags hold only what differs."""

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
    """Trains a small language model from scratch.

    Args:
        output_dir: where the model and its tokenizer are saved. An interrupted run in it is resumed.
        data: a text file, a folder of .txt files, a table (JSONL, CSV, Parquet) or hub:owner/name[:subset][@split].
        validation_data: like data; by default, the end of data is held out.
        document: what a document is in a text file: a line, a paragraph or the file. None sees another.
        text_column: a table's column of text.
        tokenizer: bpe or word to train one; else the model id or folder of one to reuse.
        vocab_size: the most tokens of a trained tokenizer.
        objective: causal, masked or block_diffusion.
        model: fields of LMToolsConfig. The default shape is 4 layers of width 256.
        sequence_length: tokens a row.
        batch_size: rows an optimiser step, over all devices.
        device_batch_size: the most rows on one device at once; gradients accumulate to make up the rest.
        epochs: passes over the data.
        max_steps: optimiser steps, in place of epochs.
        learning_rate: the peak rate.
        weight_decay: many passes over little text want more.
        training: further fields of LMTrainingArguments.
        seed: for the weights, the order of the data and the noise.
        overwrite: replaces what output_dir holds of an earlier run.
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
        check_positive(
            self, "sequence_length", "batch_size", "device_batch_size", "epochs", "max_steps", "learning_rate"
        )
        check_names("model", self.model, LMToolsConfig)
        refused = {
            "num_train_epochs": "Set `epochs`.",
            "train_sampling_strategy": "Rows are equally long, and are shuffled anew in each pass.",
        }
        if self.training.get("muon", LMTrainingArguments.muon):
            refused |= dict.fromkeys(("optim", "optim_args", "optim_target_modules"), "Set `training.muon` to false.")
        check_training(self.training, LMTrainingArguments, refused)
        if self.objective not in TASK_CLASSES:
            raise ValueError(f"`objective` is {self.objective!r}. Use one of {list(TASK_CLASSES)}.")
        if taken := sorted(self.model.keys() & {"objective", "vocab_size", *TOKEN_FIELDS}):
            raise ValueError(f"`model` cannot set {taken[0]!r}. The recipe's `objective` and its tokenizer decide it.")
        check_row_length(self.sequence_length, self.model_config())  # a bad shape shows before any text is read

    def unused_options(self) -> dict[str, str]:
        """The options that this run has no use for, each with the reason."""
        reasons = {
            ("epochs",): self.max_steps is not None and "`max_steps` decides the run's length; set that to null",
            ("vocab_size",): self.tokenizer not in MIN_VOCABULARY and "the tokenizer is reused as it is",
            ("model.block_size", "model.canvas_length"): self.objective != "block_diffusion" and "it is for diffusion",
            ("model.mask_probability",): self.objective != "masked" and "it is for the masked objective",
        }
        unused = {name: reason for names, reason in reasons.items() if reason for name in names}
        return unused | unused_reading_options(self.text_column, self.data, self.validation_data)

    def model_config(self, tokenizer: PreTrainedTokenizerBase | None = None) -> LMToolsConfig:
        fields: dict[str, Any] = DEFAULT_SHAPE | {"max_position_embeddings": self.sequence_length} | self.model
        fields["objective"] = self.objective
        return LMToolsConfig(**fields) if tokenizer is None else LMToolsConfig.for_tokenizer(tokenizer, **fields)
