"""Implements the harness backend that scores texts with `log_likelihood`."""

import inspect
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from ..likelihood.loading import load_model, load_tokenizer
from ..likelihood.result import TextScore
from ..likelihood.scoring import log_likelihood
from ..models.foreign.conventions import Overrides
from .options import chosen_batch_size, chosen_device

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
        rows = chosen_batch_size(batch_size)
        self.options = {"progress": True, "batch_size": max_batch_size if rows in (None, 1) else rows, **options}
        self.bound, self.check_greedy, self._device = bound, check_greedy, chosen_device(device)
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
