"""Logs a model's likelihood bracket at each evaluation."""

import inspect
from typing import Any

from transformers import Trainer, TrainerCallback

from ..likelihood.corpus import checked_texts
from ..likelihood.scoring import log_likelihood

LOGGED = ("perplexity_lower", "perplexity_upper", "bits_per_byte_lower", "bits_per_byte_upper")


class LikelihoodCallback(TrainerCallback):
    """Use as `trainer.add_callback(LikelihoodCallback(trainer, texts))`. All the trainer's processes share the work.

    It logs `eval_perplexity_lower` and `_upper`, and for strings `eval_bits_per_byte_lower` and `_upper`. Each can be
    `metric_for_best_model`, with `greater_is_better=False`.

    Args:
        options: for `log_likelihood`. The tokenizer is by default the trainer's `processing_class`.
    """

    def __init__(self, trainer: Trainer, texts: Any, **options: Any) -> None:
        inspect.signature(log_likelihood).bind(trainer.model, texts, **options)  # a misspelt option shows now
        self.trainer, self.texts = trainer, checked_texts(texts)
        self.options = {"tokenizer": trainer.processing_class, "accelerator": trainer.accelerator} | options

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        result = log_likelihood(self.trainer.model, self.texts, **self.options)
        logs = {f"eval_{name}": value for name in LOGGED if (value := getattr(result, name)) is not None}
        metrics.update(logs)
        self.trainer.log(logs)
