"""Validates the estimator's options, and chooses the estimator for each block size."""

from dataclasses import dataclass

from . import guided, orders
from .exact import RULES

SAMPLING_METHODS = ("auto", "orders", "paper")
METHODS = (*SAMPLING_METHODS, *RULES, "pseudo")
MAX_BUDGET = 2**22
MAX_EXACT_SIZE_IN_STEPS = 16  # With `steps`, the exact sum has 3^n terms.
MIN_ORDERS = {"leave_one_out": 2, "paper": 4}


@dataclass(frozen=True)
class Settings:
    """Holds the options of `log_likelihood` that select and configure the estimator."""

    method: str
    steps: int | None
    budget: int
    seed: int

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"`method` is {self.method!r}. Use one of {METHODS}.")
        check_counts(steps=self.steps, budget=self.budget)
        if self.budget > MAX_BUDGET:
            raise ValueError(f"`budget` is {self.budget:,}. Pass at most {MAX_BUDGET:,} states per block.")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise ValueError(f"`seed` is {self.seed!r}. Pass a whole number of at least 0.")

    def estimator_for(self, size: int) -> str:
        """Returns the name of the estimator for a block of `size` tokens, or raises if the budget is too small."""
        if self.method not in SAMPLING_METHODS:
            return self.method
        if size == 1 or self.steps == 1:
            return "left_to_right"  # The block has only one possible schedule.
        fits = 2**size - 1 <= self.budget and (self.steps is None or size <= MAX_EXACT_SIZE_IN_STEPS)
        if self.method == "auto" and (fits or guided.is_applicable(size, self.steps, self.budget)):
            return "all_states" if fits else "guided"
        name = "paper" if self.method == "paper" else "leave_one_out"
        if self.budget < (needed := orders.states_for(MIN_ORDERS[name], size, self.steps)):
            raise ValueError(
                f"A block of {size} tokens needs at least {needed:,} states, and `budget` is {self.budget:,}. Raise "
                "it, or pass a smaller `block_size` or fewer `steps`."
            )
        return name

    def max_states(self, size: int) -> int:
        """Returns the most states that a block of `size` tokens can need."""
        return min(2**size - 1, self.budget) if self.method in SAMPLING_METHODS else size


def check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"`{name}` is {value!r}. Pass a whole number of at least 1.")
