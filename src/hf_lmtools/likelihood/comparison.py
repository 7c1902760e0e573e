"""Tests whether one model gives the same texts a higher likelihood than another."""

import math
import statistics
from dataclasses import dataclass

from .result import LikelihoodResult

# These are the 97.5% quantiles of Student's t with 1 to 4 degrees of freedom, and of the normal distribution.
T_QUANTILES = (12.706, 4.303, 3.182, 2.776)
Z_95 = 1.96


@dataclass
class Comparison:
    """Holds the outcome of `compare`.

    Attributes:
        verdict: whether the first model is `"better"` or `"worse"` than the second, or `"undecided"`.
        low: the lower end of a 95% interval for the first log-likelihood minus the second, in total nats. The interval
            allows for both brackets, their Monte Carlo errors and the choice of texts.
        high: the upper end of that interval.
        notes: why the verdict is undecided, if it is, and how the two models were scored differently.
    """

    verdict: str
    low: float
    high: float
    notes: list[str]


def compare(first: LikelihoodResult, second: LikelihoodResult) -> Comparison:
    """Tests whether one model gives the same texts a higher likelihood than another.

    The results are paired text by text and compared in total nats. Unlike perplexities, those do not depend on how many
    tokens a tokenizer makes. A model wins if its lower bound exceeds the other's upper bound by more than a 95% margin
    of error.

    Args:
        first: what `log_likelihood` returned for one model.
        second: what it returned for another model, on the same texts and prompts in the same order.

    Returns:
        A `Comparison`. Its `verdict` says whether the first model is `"better"` or `"worse"`, or is `"undecided"`.
            `low` and `high` are the 95% interval of the difference, and `notes` lists the caveats.

    Raises:
        ValueError: if the texts or prompts differ, or if either result is a pseudo-log-likelihood.

    Example:
        ```python
        from hf_lmtools import compare, log_likelihood

        texts = ["A dog runs in the park.", "The girl sings a song.", "We eat bread and cheese."]
        causal = log_likelihood("HuggingFaceTB/SmolLM2-135M-Instruct", texts)
        masked = log_likelihood("answerdotai/ModernBERT-base", texts, block_size=4)
        comparison = compare(causal, masked)
        print(comparison.verdict, comparison.low, comparison.high, comparison.notes)
        ```
    """
    if first.corpus_digest != second.corpus_digest:
        raise ValueError("The results come from different texts or prompts. Score the same ones in the same order.")
    if not (first.is_likelihood and second.is_likelihood):
        raise ValueError('Pseudo-log-likelihoods are not normalised and have no common scale. Use `method="auto"`.')
    low, high = _smallest_lead(first, second), -_smallest_lead(second, first)
    verdict = "better" if low > 0 else "worse" if high < 0 else "undecided"

    notes = [
        f"The {name} model: {note}"
        for name, one, other in (("first", first, second), ("second", second, first))
        for note in (*one.warnings, *(caveat for caveat in one.caveats if caveat not in other.caveats))
    ]
    if first.num_tokens != second.num_tokens:
        notes.append("The models tokenise the texts differently. Compare bits per byte, not perplexities.")
    if verdict == "undecided":
        overlap = first.lower < second.upper and second.lower < first.upper
        notes.append(
            "The brackets overlap. Raise `budget`." if overlap else "The gap may be due to chance. Score more texts."
        )
    return Comparison(verdict, low, high, notes)


def _smallest_lead(one: LikelihoodResult, other: LikelihoodResult) -> float:
    """Returns `one`'s lower bound minus `other`'s upper bound, less the 95% margin of error."""
    if not (other.upper_is_trusted and math.isfinite(other.upper)):
        return -math.inf
    leads = [a.lower - b.upper for a, b in zip(one.texts, other.texts, strict=True) if a.num_tokens or b.num_tokens]
    margin = Z_95 * math.hypot(one.lower_error, other.upper_error)
    if len(leads) > 1:  # The variance between texts already includes the Monte Carlo error.
        margin = max(margin, _critical_value(len(leads) - 1) * statistics.stdev(leads) * math.sqrt(len(leads)))
    return math.fsum(leads) - margin


def _critical_value(freedom: int) -> float:
    """Returns the 97.5% quantile of Student's t. Beyond the table it uses a series that is accurate to 0.02."""
    return T_QUANTILES[freedom - 1] if freedom <= len(T_QUANTILES) else Z_95 + 2.372 / freedom + 3.2 / freedom**2
