"""Defines how an estimator requests states, and what it returns.

An estimator is a generator. It yields a `Request`, receives the model's statistics for those tokens, and finally
returns one `Tally` per block. It never calls the model itself, so the states of many blocks can share a forward pass.
"""

from collections.abc import Generator
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

from .bounds import Floats
from .lattice import Bools

LOG_PROB, CONFIDENCE, MARGIN = range(3)
"""These index the last axis of the token statistics (`stats`). `LOG_PROB` is the true token's log-probability,
`CONFIDENCE` is the top-1 probability, and `MARGIN` is the top-1 minus the top-2 probability."""


class Request(NamedTuple):
    """Lists the states of a block of `n` tokens that an estimator needs evaluated."""

    shown: Bools
    """Marks the unmasked positions of each state, with shape `(states, n)`."""
    wanted: Bools
    """Marks the masked positions whose statistics are needed. Logits are computed only for these."""


type Estimator[Returned] = Generator[Request, Floats, Returned]
"""It receives statistics of shape `(blocks, states, n, stats)`. Only exact estimators score several blocks."""


@dataclass
class Tally:
    """Holds the quantities that add up over blocks. Log-likelihoods are in nats."""

    lower: float = 0
    upper: float = 0
    elbo: float = 0
    lower_variance: float = 0
    upper_variance: float = 0
    states: int = 0
    blocks: int = 0
    sampled_blocks: int = 0
    unreliable_blocks: int = 0
    """Counts the sampled blocks whose estimate rests on so few samples that its standard error is unreliable."""
    non_greedy_tokens: int = 0
    """Counts the tokens that were not the model's top choice. It stays 0 unless confidences are computed."""
    no_guarantee: dict[str, float] = field(default_factory=dict)
    by_token: Floats | None = None
    """Holds each token's log-probability, for a causal model's window only."""

    @classmethod
    def exact(cls, value: float, states: int, elbo: float | None = None) -> Self:
        return cls(value, value, value if elbo is None else elbo, states=states, blocks=1)

    def add(self, other: "Tally") -> None:
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name, value in other.no_guarantee.items():
            self.no_guarantee[name] = self.no_guarantee.get(name, 0) + value


_SUMMED = [each.name for each in fields(Tally) if each.name not in ("no_guarantee", "by_token")]
