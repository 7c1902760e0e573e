"""Implements the harness backends: `tube` scores texts with `log_likelihood`, and `xbridge` generates with a bridge."""

import inspect
import json
from collections import defaultdict
from typing import Any, NoReturn

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from transformers import pipeline

from ..likelihood.loading import load_model, load_tokenizer
from ..likelihood.result import TextScore
from ..likelihood.scoring import log_likelihood
from ..models.common.loading import default_device
from ..models.foreign.conventions import Overrides
from ..models.xbridge.generation_xbridge import DEFAULT_MAX_NEW_TOKENS

HARNESS_DEFAULT_DEVICE = "cuda:0"
BOUNDS = ("lower", "upper", "elbo")
OPTIONS = inspect.signature(log_likelihood).parameters.keys() - {"model", "texts", "prompts", "accelerator"}


@register_model("tube")
class TubeLM(LM):
    """Runs a diffusion, masked or causal LM on the harness's multiple-choice and perplexity tasks.

    Args:
        pretrained: the model, or its id or folder.
        tokenizer: a tokenizer, or its id or folder. The default is the model's own.
        bound: which of `"lower"`, `"upper"` and `"elbo"` to report as the log-likelihood. The first two are equal if
            the value is exact.
        check_greedy: whether to check if greedy decoding, most confident token first, generates each continuation. This
            costs one more network evaluation per token. Tasks such as LAMBADA take their accuracy from it.
        device: where to load the model. The default is the accelerator, if there is one.
        batch_size: the number of rows per forward pass. The harness's default of 1 means automatic, since a row is only
            one state of a block.
        max_batch_size: the number of rows to use if `batch_size` is automatic.
        options: further options of `log_likelihood`.
    """

    def __init__(
        self,
        pretrained: Any,
        tokenizer: Any = None,
        bound: str = "lower",
        check_greedy: bool = True,
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if bound not in BOUNDS:
            raise ValueError(f"`bound` is {bound!r}. Use one of {BOUNDS}.")
        if unknown := options.keys() - OPTIONS:
            raise ValueError(f"Unknown options {sorted(unknown)}. Use some of {sorted(OPTIONS)}.")
        rows = _chosen_batch_size(batch_size)
        self.options = {"progress": True, "batch_size": max_batch_size if rows in (None, 1) else rows, **options}
        self.bound, self.check_greedy, self._device = bound, check_greedy, _chosen_device(device)
        tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)
        self.model = load_model(pretrained, self.device, Overrides(*map(options.get, Overrides._fields)), tokenizer)
        self.tokenizer = load_tokenizer(tokenizer, self.model)
        self._results: dict[str, dict[str, Any]] = {}

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        # As in the harness's own backends, a context's trailing spaces move to the start of the continuation.
        prompts = [request.args[0].rstrip() for request in requests]
        texts = ["".join(request.args)[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]
        scores = greedy = self._score("loglikelihood", texts, prompts)
        if self.check_greedy and scores[0].is_greedy is None:
            options: dict[str, Any] = self.options | {"method": "confidence", "surrogate": None}
            greedy = log_likelihood(self.model, texts, self.tokenizer, prompts=prompts, **options).texts
        return [(getattr(score, self.bound), bool(each.is_greedy)) for score, each in zip(scores, greedy, strict=True)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        scores = self._score("loglikelihood_rolling", [request.args[0] for request in requests])
        return [getattr(score, self.bound) for score in scores]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        raise NotImplementedError("The backend `tube` only scores texts. Choose multiple-choice or perplexity tasks.")

    def get_model_info(self) -> dict[str, Any]:
        """Returns the brackets for the harness to save, since its scores alone do not show how wide they were."""
        return {"bound": self.bound, **self._results}

    def _score(self, kind: str, texts: list[str], prompts: list[str] | None = None) -> list[TextScore]:
        result = log_likelihood(self.model, texts, self.tokenizer, prompts=prompts, **self.options)
        self._results[kind] = result.to_dict()
        return result.texts


@register_model("xbridge")
class XBridgeLM(LM):
    """Runs a bridge on the harness's generation tasks.

    Args:
        pretrained: the bridge's id or folder.
        dtype: the dtype of its backbones.
        device: where to run it. The default is the accelerator, if there is one.
        batch_size: the pipeline's batch size, or `"auto"`.
        max_batch_size: the batch size to use if `batch_size` is `"auto"` or unset.
        options: the pipeline's options, such as `src_lang`, `tgt_lang`, `route` and `task`. A task's
            `generation_kwargs` override them.
    """

    def __init__(
        self,
        pretrained: str,
        dtype: str = "auto",
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._device, self.options = _chosen_device(device), {"progress": True, **options}
        batch_size = _chosen_batch_size(batch_size) or max_batch_size
        self.pipeline = pipeline("xbridge", model=pretrained, dtype=dtype, device=self.device, batch_size=batch_size)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        groups, answers = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(index)
        for indices in groups.values():
            stops, options = self._settings(requests[indices[0]].args[1])
            replies = self.pipeline([requests[index].args[0] for index in indices], **options)
            for index, reply in zip(indices, replies, strict=True):
                # Stop strings are in the task's language, so they apply to the final text and not to the English.
                answers[index] = postprocess_generated_text(reply["generated_text"], stops, None)
        return answers

    def loglikelihood(self, requests: list[Instance]) -> NoReturn:
        raise NotImplementedError(
            "A bridge gives no likelihood for an answer, since that would be a sum over all English answers. Choose "
            "tasks whose `output_type` is generate_until."
        )

    loglikelihood_rolling = loglikelihood

    def _settings(self, task_options: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        """Splits a task's `generation_kwargs` into its stop strings and the pipeline's options."""
        options = dict(normalize_gen_kwargs(self.options | task_options, DEFAULT_MAX_NEW_TOKENS))
        options["max_new_tokens"] = options.pop("max_gen_toks")
        if not options["do_sample"]:
            options.pop("temperature", None)
        return options.pop("until"), options


def _chosen_device(device: str | None) -> torch.device:
    """Returns the device to use. The harness passes "cuda:0" by default, even on a machine with no GPU."""
    return default_device() if device in (None, HARNESS_DEFAULT_DEVICE) else torch.device(str(device))


def _chosen_batch_size(batch_size: int | str | None) -> int | None:
    """Returns the batch size as a number, or `None` if the backend should choose it."""
    if batch_size is None or str(batch_size).startswith("auto"):
        return None
    if not str(batch_size).isdecimal() or int(batch_size) < 1:
        raise ValueError(f"`batch_size` is {batch_size!r}. Pass a whole number of at least 1, or 'auto'.")
    return int(batch_size)
