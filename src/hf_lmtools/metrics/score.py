"""A corpus's score, kept as statistics by item so that it has an interval and can be compared in pairs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES, SEED = 1000, 12345
Z_95 = 1.96


@dataclass
class Score:
    """From 0 to 100. `aggregate` takes the sum of the rows of `statistics`, of which there is one an item."""

    statistics: np.ndarray
    aggregate: Callable[[np.ndarray], float]
    signature: str

    @classmethod
    def mean_of(cls, values: Sequence[float], signature: str) -> "Score":
        return cls(np.array([(value, 1.0) for value in values]), lambda sums: 100 * sums[0] / sums[1], signature)

    @property
    def value(self) -> float:
        return float(self.aggregate(self.statistics.sum(0)))

    def resampled(self) -> np.ndarray:
        """The bootstrap (Koehn, 2004). Scores of equally many items draw the same ones."""
        generator, count = np.random.default_rng(SEED), len(self.statistics)
        draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        return np.array([self.aggregate(times @ self.statistics) for times in draws])

    def interval(self) -> tuple[float, float]:
        """At 95%."""
        low, high = np.percentile(self.resampled(), [2.5, 97.5])
        return float(low), float(high)

    def share_ahead_of(self, other: "Score") -> float:
        """In how many resamples of the same items this score is the higher."""
        return float((self.resampled() > other.resampled()).mean())


class Share(Score):
    """Of items that are right or wrong. Wilson's interval, unlike the bootstrap's, has a width at 0 and 100 too."""

    def interval(self) -> tuple[float, float]:
        share, weight = self.value / 100, Z_95**2 / len(self.statistics)
        centre, reach = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
        return 100 * (centre - reach) / (1 + weight), 100 * (centre + reach) / (1 + weight)


Metric = Callable[[Sequence[str], Sequence[str], str], Score]
"""Takes the outputs, their references, and the language of both."""
