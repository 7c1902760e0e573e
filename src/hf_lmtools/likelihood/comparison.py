"""Whether one model gives the same texts a higher likelihood than another."""

import math
import statistics
from dataclasses import dataclass

from .result import LikelihoodResult

# Student's t at 97.5% for 1 to 4 degrees of freedom. Past those, `_critical_value`'s series is within 0.02.
FEW_TEXTS_T = (12.706, 4.303, 3.182, 2.776)
NORMAL = 1.96


@dataclass
class Comparison:
    """The outcome of `compare`.

    Attributes:
        verdict: `"better"`, `"worse"` or `"undecided"`, of the first model.
        low: the 95% interval of the first log-likelihood minus the second, in nats in all, and `high` its other end.
            It allows for both brackets, their Monte Carlo errors and the choice of texts.
        notes: why it is undecided, and what is unequal between the models.
    """

    verdict: str
    low: float
    high: float
    notes: list[str]


def compare(first: LikelihoodResult, second: LikelihoodResult) -> Comparison:
    """Pairs the results text by text, in total nats, which unlike perplexities do not depend on a tokenizer."""
    if first.corpus_digest != second.corpus_digest:
        raise ValueError("These results are of different texts or prompts. Score the same ones, in the same order.")
    if not (first.is_likelihood and second.is_likelihood):
        raise ValueError('A pseudo-log-likelihood is on no common scale. Score with `method="auto"`.')
    low, high = _least_lead(first, second), -_least_lead(second, first)
    verdict = "better" if low > 0 else "worse" if high < 0 else "undecided"

    notes = [
        f"The {name} model: {note}"
        for name, one, other in (("first", first, second), ("second", second, first))
        for note in (*one.warnings, *(caveat for caveat in one.caveats if caveat not in other.caveats))
    ]
    if first.num_tokens != second.num_tokens:
        notes.append("The models cut the texts into different tokens. Compare bits per byte, not perplexities.")
    if verdict == "undecided":
        overlap = first.lower < second.upper and second.lower < first.upper
        notes.append(
            "The brackets overlap. Raise `budget`." if overlap else "The lead is within chance. Score more texts."
        )
    return Comparison(verdict, low, high, notes)


def _least_lead(one: LikelihoodResult, other: LikelihoodResult) -> float:
    """`one`'s lower end over `other`'s upper end, less what chance may account for."""
    if not (other.upper_is_trusted and math.isfinite(other.upper)):
        return -math.inf
    leads = [a.lower - b.upper for a, b in zip(one.texts, other.texts, strict=True) if a.num_tokens or b.num_tokens]
    margin = NORMAL * math.hypot(one.lower_error, other.upper_error)
    if len(leads) > 1:  # the spread between texts holds the Monte Carlo error too
        margin = max(margin, _critical_value(len(leads) - 1) * statistics.stdev(leads) * math.sqrt(len(leads)))
    return math.fsum(leads) - margin


def _critical_value(freedom: int) -> float:
    return FEW_TEXTS_T[freedom - 1] if freedom <= len(FEW_TEXTS_T) else NORMAL + 2.372 / freedom + 3.2 / freedom**2
