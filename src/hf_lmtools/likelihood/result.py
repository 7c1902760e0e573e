"""Defines what `log_likelihood` returns, and the warnings that come with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from .estimates import Tally
from .lattice import Ints
from .windows import Block

# The width and the error are in nats per token, so they allow about 10% and 5% of the perplexity.
MAX_WIDTH, MAX_ERROR, MAX_SHAKY_SHARE = 0.1, 0.05, 0.25
REMEDY = "Raise `budget`, or use smaller blocks."


class BlockScore(NamedTuple):
    """Holds a block's log-likelihood in nats, given the text before it. The bounds are equal if it is exact."""

    ids: list[int]
    lower: float
    upper: float


def block_records(block: Block, tally: Tally) -> list[float]:
    """Returns `[first position, lower, upper]` for a block, or one such triple per token for a causal model."""
    if tally.by_token is None:
        return [block.first, tally.lower, tally.upper]
    return np.column_stack([range(block.first, block.stop), tally.by_token, tally.by_token]).ravel().tolist()


class BlockScores(Sequence[BlockScore]):
    """Lists a text's block scores. They are stored in arrays, since a corpus can have millions of blocks.

    Args:
        ids: the text's scored token ids.
        records: the concatenated `block_records` of all its blocks, in any order.
    """

    def __init__(self, ids: Ints, records: Sequence[float]) -> None:
        rows = np.reshape(records, (-1, 3))
        rows = rows[rows[:, 0].argsort()]
        self._ids, self._bounds = ids, rows[:, 1:]
        self._edges = np.append(rows[:, 0] - rows[:1, 0], len(ids)).astype(int)

    def __len__(self) -> int:
        return len(self._bounds)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return BlockScore(self._ids[slice(*self._edges[chosen : chosen + 2])].tolist(), *self._bounds[chosen].tolist())


@dataclass
class Score:
    """Holds the likelihood of a text or of a corpus. `LikelihoodResult` describes the fields."""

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
        bounds = (tally.lower, tally.upper, math.sqrt(tally.lower_variance), math.sqrt(tally.upper_variance))
        counts = (num_tokens, num_bytes, tally.states)
        return cls(*bounds, tally.elbo, not tally.sampled_blocks, *counts, tally.no_guarantee, **more)

    def perplexity(self, log_likelihood: float) -> float | None:
        """Converts a total log-likelihood to a perplexity over all scored tokens.

        The perplexity of a corpus is therefore not the mean of its texts' perplexities.

        Args:
            log_likelihood: a total in nats, such as `result.elbo`.

        Returns:
            The perplexity, or `None` if no token was scored.
        """
        if not self.num_tokens:
            return None
        try:
            return math.exp(-log_likelihood / self.num_tokens)
        except OverflowError:
            return math.inf

    def bits_per_byte(self, log_likelihood: float) -> float | None:
        """Converts a total log-likelihood to bits per byte, which is comparable across tokenizers.

        Args:
            log_likelihood: a total in nats, such as `result.elbo`.

        Returns:
            The bits per UTF-8 byte, or `None` if the text is empty or was passed as token ids.
        """
        return -log_likelihood / math.log(2) / self.num_bytes if self.num_bytes else None

    @property
    def perplexity_lower(self) -> float | None:
        """Returns the lower bound on the perplexity, which comes from the upper bound on the likelihood."""
        return self.perplexity(self.upper)

    @property
    def perplexity_upper(self) -> float | None:
        """Returns the upper bound on the perplexity, which comes from the lower bound on the likelihood."""
        return self.perplexity(self.lower)

    @property
    def bits_per_byte_lower(self) -> float | None:
        """Returns the lower bound on the bits per byte, which comes from the upper bound on the likelihood."""
        return self.bits_per_byte(self.upper)

    @property
    def bits_per_byte_upper(self) -> float | None:
        """Returns the upper bound on the bits per byte, which comes from the lower bound on the likelihood."""
        return self.bits_per_byte(self.lower)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields, the perplexities and the bits per byte, under the keys that the metric uses."""
        own = {each.name: getattr(self, each.name) for each in fields(Score)}
        bounds = {f"log_likelihood_{name}": own.pop(name) for name in ("lower", "upper", "lower_error", "upper_error")}
        scales = [f"{scale}_{end}" for scale in ("perplexity", "bits_per_byte") for end in ("lower", "upper")]
        return bounds | {name: getattr(self, name) for name in scales} | own


@dataclass
class TextScore(Score):
    """Holds the likelihood of one text.

    Attributes:
        blocks: each block's `ids`, `lower` and `upper`, in the text's order. A causal model's blocks are single tokens.
        is_greedy: whether greedy decoding in the order of the method `"confidence"` or `"margin"` generates exactly
            this text. It is `None` with other methods.
    """

    blocks: BlockScores = field(repr=False, compare=False)
    is_greedy: bool | None = field(repr=False)


@dataclass
class LikelihoodResult(Score):
    """Holds the likelihood of a corpus and of each of its texts, as returned by `log_likelihood`.

    Sampled bounds hold in expectation, so a single run can miss on either side. Check their standard errors.

    Attributes:
        lower: the lower bound on the total log-likelihood, in nats.
        upper: the upper bound on the total log-likelihood, in nats.
        lower_error: the Monte Carlo standard error of `lower`.
        upper_error: the Monte Carlo standard error of `upper`.
        elbo: the lower bound that diffusion papers report. It is exact whenever the likelihood is.
        exact: whether nothing was sampled, in which case both bounds equal the log-likelihood.
        num_tokens: the number of scored tokens.
        num_bytes: the size of the scored text in UTF-8, or `None` if token ids were passed.
        states: the number of block states that were evaluated, or of windows for a causal model.
        no_guarantee: with `method="paper"`, the estimates `"cubo"`, `"tvo"` and `"is_vg_b"`, which are not bounds.
        texts: one score per text. Each has the fields above, its `blocks` with their `ids`, `lower` and `upper`, and
            `is_greedy`, which the methods `"confidence"` and `"margin"` set.
        signature: all the settings in one string. Report it with the figures, so that others can compare theirs.
        warnings: why the bracket is loose or unreliable, if it is, and what to change.
        caveats: what to keep in mind when comparing with another kind of model.
        is_likelihood: `False` for a pseudo-log-likelihood.
        upper_is_trusted: `False` if one sample dominates in too many blocks. `compare` then ignores `upper`.
        corpus_digest: a hash of the texts and prompts, with which `compare` checks that two results match.
    """

    texts: list[TextScore] = field(repr=False)
    signature: str
    warnings: list[str]
    caveats: list[str]
    is_likelihood: bool = field(repr=False)
    upper_is_trusted: bool = field(repr=False)
    corpus_digest: str = field(repr=False)

    def to_dict(self, per_text: bool = False) -> dict[str, Any]:
        """Converts the result to the dictionary that the `evaluate` metric returns.

        Args:
            per_text: whether to add each text's figures under `"texts"`.

        Returns:
            The figures, with the perplexities and bits per byte, and the signature, warnings and caveats. The bounds
                are named `log_likelihood_lower` and `log_likelihood_upper`.
        """
        notes = {"signature": self.signature, "warnings": self.warnings, "caveats": self.caveats}
        return super().to_dict() | notes | ({"texts": [text.to_dict() for text in self.texts]} if per_text else {})


def rests_on_few_samples(total: Tally) -> bool:
    return total.unreliable_blocks > MAX_SHAKY_SHARE * total.sampled_blocks


def warnings_about(total: Tally, num_tokens: int) -> list[str]:
    found, width = [], (total.upper - total.lower) / num_tokens
    if width > MAX_WIDTH:
        found.append(f"The bracket is {width:.3g} nats per token wide, which is too loose to rank models. {REMEDY}")
    if (error := math.sqrt(max(total.lower_variance, total.upper_variance)) / num_tokens) > MAX_ERROR:
        found.append(f"The Monte Carlo error is {error:.3g} nats per token. Score more text. {REMEDY}")
    if rests_on_few_samples(total):
        found.append(
            f"In {total.unreliable_blocks} of {total.sampled_blocks} sampled blocks, one sample outweighs the rest, so "
            f"both bounds are probably too low and their standard errors too small. {REMEDY}"
        )
    return found
