"""The backend that scores texts with `log_likelihood`."""

import inspect
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from ..likelihood.loading import load_model, load_tokenizer
from ..likelihood.result import TextScore
from ..likelihood.scoring import log_likelihood
from ..models.foreign.conventions import Stated
from .options import chosen_batch_size, chosen_device

BOUNDS = ("lower", "upper", "elbo")
OPTIONS = inspect.signature(log_likelihood).parameters.keys() - {"model", "texts", "prompts", "accelerator"}


@register_model("tube")
class TubeLM(LM):
    """A diffusion, masked or causal LM, for multiple-choice and perplexity tasks.

    Args:
        pretrained: the model, its id or its folder.
        bound: which of `"lower"`, `"upper"` and `"elbo"` stands for the log-likelihood. The ends are equal if exact.
        check_greedy: whether to tell if unmasking the most confident token first writes a continuation, which costs
            one more network evaluation a token. Tasks such as LAMBADA take their accuracy from that.
        batch_size: rows in a network call. The harness's default of 1 stands for automatic, since a row is one state.
        options: those of `log_likelihood`.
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
        self.model = load_model(pretrained, self.device, Stated(*map(options.get, Stated._fields)), tokenizer)
        self.tokenizer = load_tokenizer(tokenizer, self.model)
        self._notes: dict[str, dict[str, Any]] = {}

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        # As in the harness's own backends, spaces at a context's end begin the continuation's first token.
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
        """The harness keeps this with its results, whose figures alone do not show how wide their brackets were."""
        return {"bound": self.bound, **self._notes}

    def _score(self, kind: str, texts: list[str], prompts: list[str] | None = None) -> list[TextScore]:
        result = log_likelihood(self.model, texts, self.tokenizer, prompts=prompts, **self.options)
        self._notes[kind] = result.to_dict()
        return result.texts
