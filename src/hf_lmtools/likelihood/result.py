"""What `log_likelihood` returns."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from .block_scores import BlockScores
from .estimates import Tally

# In nats a token: perplexities a tenth apart, and uncertain by a twentieth.
MAX_WIDTH, MAX_ERROR, MAX_SHAKY_SHARE = 0.1, 0.05, 0.25
REMEDY = "Raise `budget`, or use smaller blocks."


@dataclass
class Score:
    """The likelihood of a text or of a corpus.

    Attributes:
        lower: in nats, in all. Where sampled, it lies below the log-likelihood in expectation.
        upper: likewise above. One run can miss on either side: see the errors.
        lower_error: the Monte Carlo standard error of `lower`, and `upper_error` of `upper`.
        elbo: the bound that diffusion papers report; exact where the likelihood is.
        exact: whether nothing was sampled, so that both ends are the value.
        num_tokens: how many were scored.
        num_bytes: of the scored text in UTF-8; `None` if ids were passed.
        states: network evaluations of a block, or a causal model's windows.
        no_guarantee: with `method="paper"`, the estimates `"cubo"`, `"tvo"` and `"is_vg_b"`, which bound nothing.
    """

    lower: float
    upper: float
    lower_error: float
    upper_error: float
    elbo: float
    exact: bool
    num_tokens: int
    num_bytes: int | None
    states: int
    no_guarantee: dict[str, float]

    @classmethod
    def of(cls, tally: Tally, num_tokens: int, num_bytes: int | None, **more: Any) -> Any:
        ends = (tally.lower, tally.upper, math.sqrt(tally.lower_variance), math.sqrt(tally.upper_variance))
        counts = (num_tokens, num_bytes, tally.states)
        return cls(*ends, tally.elbo, not tally.sampled_blocks, *counts, tally.comparisons, **more)

    def perplexity(self, log_likelihood: float) -> float | None:
        """Over all the tokens: a corpus's is not a mean of its texts'."""
        if not self.num_tokens:
            return None
        try:
            return math.exp(-log_likelihood / self.num_tokens)
        except OverflowError:
            return math.inf

    def bits_per_byte(self, log_likelihood: float) -> float | None:
        return -log_likelihood / math.log(2) / self.num_bytes if self.num_bytes else None

    # The upper bound on the likelihood is the lower bound on both of these.

    @property
    def perplexity_lower(self) -> float | None:
        return self.perplexity(self.upper)

    @property
    def perplexity_upper(self) -> float | None:
        return self.perplexity(self.lower)

    @property
    def bits_per_byte_lower(self) -> float | None:
        return self.bits_per_byte(self.upper)

    @property
    def bits_per_byte_upper(self) -> float | None:
        return self.bits_per_byte(self.lower)

    def to_dict(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in fields(Score)}
        ends = {f"log_likelihood_{name}": own.pop(name) for name in ("lower", "upper", "lower_error", "upper_error")}
        scales = [f"{scale}_{end}" for scale in ("perplexity", "bits_per_byte") for end in ("lower", "upper")]
        return ends | {name: getattr(self, name) for name in scales} | own


@dataclass
class TextScore(Score):
    """The likelihood of one text.

    Attributes:
        blocks: each block's `ids`, `lower` and `upper`, in the text's order. A causal model's blocks are its tokens.
        is_greedy: with the methods `"confidence"` and `"margin"`, whether greedy decoding in that order writes just
            this text.
    """

    blocks: BlockScores = field(repr=False, compare=False)
    is_greedy: bool | None = field(repr=False)


@dataclass
class LikelihoodResult(Score):
    """The corpus's score, and each text's.

    Attributes:
        signature: all the settings. Figures are comparable across papers only with it.
        warnings: why the bracket means little, if so, and what to change.
        caveats: what a comparison with another kind of model should allow for.
    """

    texts: list[TextScore] = field(repr=False)
    signature: str
    warnings: list[str]
    caveats: list[str]
    is_likelihood: bool = field(repr=False)
    """False for the pseudo-log-likelihood."""
    upper_is_trusted: bool = field(repr=False)
    corpus_digest: str = field(repr=False)

    def to_dict(self, per_text: bool = False) -> dict[str, Any]:
        notes = {"signature": self.signature, "warnings": self.warnings, "caveats": self.caveats}
        return super().to_dict() | notes | ({"texts": [text.to_dict() for text in self.texts]} if per_text else {})


def rests_on_few_draws(total: Tally) -> bool:
    return total.shaky_blocks > MAX_SHAKY_SHARE * total.sampled_blocks


def warnings_about(total: Tally, num_tokens: int) -> list[str]:
    found, width = [], (total.upper - total.lower) / num_tokens
    if width > MAX_WIDTH:
        found.append(f"The bracket is {width:.3g} nats a token wide, too loose to rank models by. {REMEDY}")
    if (error := math.sqrt(max(total.lower_variance, total.upper_variance)) / num_tokens) > MAX_ERROR:
        found.append(f"The Monte Carlo error is {error:.3g} nats a token. Score more text. {REMEDY}")
    if rests_on_few_draws(total):
        found.append(
            f"In {total.shaky_blocks} of {total.sampled_blocks} sampled blocks one draw outweighs the rest, so both "
            f"ends are probably too low, and the errors too small. {REMEDY}"
        )
    return found
