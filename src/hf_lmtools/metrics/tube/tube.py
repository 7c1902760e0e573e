"""TUBE computes the likelihood of texts under a causal, masked or diffusion LM."""

import inspect
from typing import Any

import datasets
import evaluate

from hf_lmtools.likelihood.corpus import checked_texts
from hf_lmtools.likelihood.scoring import log_likelihood

INPUTS = """
Args:
    predictions: the texts, as strings or as lists of token ids.
    model: a model, or its id or folder.
    per_text: whether to add each text's figures under "texts".
    All other arguments go to `hf_lmtools.log_likelihood`. Any of them can also be given once, to `evaluate.load`.
Returns:
    A dictionary with log_likelihood_lower and _upper in nats, perplexity_lower and _upper, bits_per_byte_lower and
    _upper, the Monte Carlo errors, whether the value is exact, the states used, warnings, and the settings' signature.
"""
CITATION = (
    "Ivanov et al., TUBE: Tangent Upper Bound on Evidence for Discrete Diffusion Language Models, arXiv 2605.24292"
)


class Tube(evaluate.Metric):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # `evaluate.combine` passes each argument of `compute` to every metric, so it needs the options set here.
        names = (*inspect.signature(log_likelihood).parameters, "per_text")
        self.options = {name: kwargs[name] for name in names if kwargs.get(name) is not None}
        super().__init__(*args, **{name: value for name, value in kwargs.items() if name not in self.options})

    def _info(self) -> evaluate.MetricInfo:
        kinds = (datasets.Value("string"), datasets.List(datasets.Value("int64")))
        features = [datasets.Features({"predictions": kind}) for kind in kinds]
        return evaluate.MetricInfo(__doc__, CITATION, features, INPUTS)

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Adds texts after checking them, since `evaluate` would split a string and accept a number as a text."""
        if texts := checked_texts(predictions, "predictions"):
            super().add_batch(predictions=texts, **kwargs)

    def add(self, *, prediction: Any = None, reference: Any = None, **kwargs: Any) -> None:
        """Adds one text."""
        self.add_batch(predictions=[prediction], **kwargs)

    def compute(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> dict[str, Any] | None:
        """Scores these texts and those added before. If the call fails, the added texts are kept for the next one."""
        options = self.options | kwargs
        if "model" not in options:
            raise ValueError("The metric needs a model. Pass `model=` to `compute` or to `evaluate.load`.")
        given = [] if predictions is None else checked_texts(predictions, "predictions")
        if self.num_process > 1:  # `evaluate` gathers the texts on the first process and returns None on the others.
            return super().compute(predictions=given or None, **options)
        added = [] if self.writer is None else super().compute()["predictions"]
        try:
            return self._compute(added + given, **options)
        except BaseException:
            self.add_batch(predictions=added)
            raise

    def _compute(self, predictions: list[Any], per_text: bool = False, **options: Any) -> dict[str, Any]:
        """Scores the texts. With no options it returns them instead, which lets `compute` read the stored ones."""
        if not options:
            return {"predictions": predictions}
        return log_likelihood(texts=predictions, **options).to_dict(per_text)
