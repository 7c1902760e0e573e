"""How an estimator asks for states, and what it returns.

An estimator is a generator. It yields a `Request`, is sent the answers, and returns its `Tally`. So it knows nothing
of networks, and the states of many blocks can share one call.
"""

from collections.abc import Generator
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

from .bounds import Floats
from .lattice import Bools

LOG_W, CONFIDENCE, MARGIN = range(3)
"""The last axis of the answers. The latter two are the likeliest token's probability, and its lead over the next."""


class Request(NamedTuple):
    shown: Bools
    """`(states, n)`."""
    wanted: Bools
    """The hidden positions whose answers are read. The head runs on these alone."""


type Estimator[Returned] = Generator[Request, Floats, Returned]
"""Is sent `(blocks, states, n, answers)`. Only exact scoring takes several blocks at once."""


@dataclass
class Tally:
    """What adds up over blocks, in nats."""

    lower: float = 0
    upper: float = 0
    elbo: float = 0
    lower_variance: float = 0
    upper_variance: float = 0
    states: int = 0
    blocks: int = 0
    sampled_blocks: int = 0
    shaky_blocks: int = 0
    """Sampled blocks whose estimate rests on so few draws that its error bar means little."""
    surprises: int = 0
    """Tokens that were not the model's first choice, if the answers tell."""
    comparisons: dict[str, float] = field(default_factory=dict)
    by_token: Floats | None = None
    """The terms of a causal model's window."""

    @classmethod
    def exact(cls, value: float, states: int, elbo: float | None = None) -> Self:
        return cls(value, value, value if elbo is None else elbo, states=states, blocks=1)

    def add(self, other: "Tally") -> None:
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name, value in other.comparisons.items():
            self.comparisons[name] = self.comparisons.get(name, 0) + value


_SUMMED = [each.name for each in fields(Tally) if each.name not in ("comparisons", "by_token")]
