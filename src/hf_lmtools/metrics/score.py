"""Keeps a corpus score as per-item statistics, so that it has a confidence interval and supports paired tests."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES, SEED = 1000, 12345
Z_95 = 1.96


@dataclass
class Score:
    """Holds a corpus score from 0 to 100.

    Attributes:
        statistics: one row of sufficient statistics per item.
        aggregate: the function that turns the sum of those rows into the score.
        signature: the metric's settings in one string.
    """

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
        """Returns the score on each bootstrap resample (Koehn, 2004).

        The seed is fixed, so two scores over the same number of items use the same resamples.
        """
        generator, count = np.random.default_rng(SEED), len(self.statistics)
        draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        return np.array([self.aggregate(counts @ self.statistics) for counts in draws])

    def interval(self) -> tuple[float, float]:
        """Returns the 95% bootstrap confidence interval."""
        low, high = np.percentile(self.resampled(), [2.5, 97.5])
        return float(low), float(high)

    def win_rate_against(self, other: "Score") -> float:
        """Returns the fraction of paired bootstrap resamples in which this score is higher than `other`."""
        return float((self.resampled() > other.resampled()).mean())


class Proportion(Score):
    """Holds the percentage of items that pass a yes-or-no test."""

    def interval(self) -> tuple[float, float]:
        """Returns Wilson's 95% interval, which unlike the bootstrap's does not collapse at 0 and 100."""
        share, weight = self.value / 100, Z_95**2 / len(self.statistics)
        centre, radius = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
        return 100 * (centre - radius) / (1 + weight), 100 * (centre + radius) / (1 + weight)


Metric = Callable[[Sequence[str], Sequence[str], str], Score]
"""A metric takes the outputs, their references, and the language of both."""
