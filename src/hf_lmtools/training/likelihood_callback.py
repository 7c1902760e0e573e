"""Logs bounds on a model's likelihood at each evaluation."""

import inspect
from typing import Any

from transformers import Trainer, TrainerCallback

from ..likelihood.corpus import checked_texts
from ..likelihood.scoring import log_likelihood

LOGGED_FIELDS = ("perplexity_lower", "perplexity_upper", "bits_per_byte_lower", "bits_per_byte_upper")


class LikelihoodCallback(TrainerCallback):
    """Runs `log_likelihood` at each of a trainer's evaluations, and logs the bounds.

    It logs `eval_perplexity_lower` and `eval_perplexity_upper`. If the texts are strings, it also logs
    `eval_bits_per_byte_lower` and `eval_bits_per_byte_upper`. Any of them can be `metric_for_best_model`, with
    `greater_is_better=False`. All the trainer's processes share the work.

    Add it with `trainer.add_callback(LikelihoodCallback(trainer, texts))`.

    Args:
        trainer: the trainer whose model is scored.
        texts: the texts to score, as strings or lists of token ids.
        options: further arguments of `log_likelihood`. The default tokenizer is the trainer's `processing_class`.

    Raises:
        TypeError: if `log_likelihood` does not take one of the options.
    """

    def __init__(self, trainer: Trainer, texts: Any, **options: Any) -> None:
        inspect.signature(log_likelihood).bind(trainer.model, texts, **options)  # A misspelt option fails right away.
        self.trainer, self.texts = trainer, checked_texts(texts)
        self.options = {"tokenizer": trainer.processing_class, "accelerator": trainer.accelerator} | options

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        result = log_likelihood(self.trainer.model, self.texts, **self.options)
        logs = {f"eval_{name}": value for name in LOGGED_FIELDS if (value := getattr(result, name)) is not None}
        metrics.update(logs)
        self.trainer.log(logs)
