"""Which load `find-max` tries next: raise it until a trial fails, close the gap, then confirm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Attempt(NamedTuple):
    load: float
    confirming: bool = False


class TrialOutcome(NamedTuple):
    load: float
    confirming: bool
    passed: bool
    share_of_bar: float
    """Such as its AU over the bar."""


class Scale(Protocol):
    """The loads that can be tried."""

    first: float
    least: float

    def are_neighbours(self, low: float, high: float) -> bool:
        """Whether nothing between them is worth a trial."""

    def above(self, low: float) -> float:
        """The next load while every trial has passed."""

    def between(self, outcomes: Sequence[TrialOutcome], low: float, failed: TrialOutcome) -> float:
        """`low` is 0 if no trial has passed."""

    def step_down(self, outcomes: Sequence[TrialOutcome], ceiling: float) -> float | None:
        """The load of the next long trial, once one has failed. None to give up."""


def next_attempt(outcomes: Sequence[TrialOutcome], scale: Scale, ceiling: float) -> Attempt | None:
    """None once the search is over."""
    best, failed = bracket(outcomes)
    low = best.load if best else 0
    if failed and failed.confirming:
        load = scale.step_down(outcomes, ceiling)
        return None if load is None else Attempt(min(load, ceiling), confirming=True)
    if any(each.confirming for each in outcomes):
        return None
    if low >= ceiling:
        return Attempt(ceiling, confirming=True)
    if not failed:
        return Attempt(min(scale.above(low) if low else scale.first, ceiling))
    if failed.load <= scale.least:
        return None
    if scale.are_neighbours(low, failed.load):
        return Attempt(low, confirming=True)
    return Attempt(min(scale.between(outcomes, low, failed), ceiling))


def bracket(outcomes: Sequence[TrialOutcome]) -> tuple[TrialOutcome | None, TrialOutcome | None]:
    """The best trial below every failure, a confirming one first, and the smallest that failed."""
    failed = min((each for each in outcomes if not each.passed), default=None)
    passed = (
        each for each in outcomes if each.passed and not (failed and failed.load <= each.load)
    )
    return max(passed, key=lambda each: (each.confirming, each.load), default=None), failed


def trial_budget(answer: float) -> int:
    """The most trials that a search for a count takes, if its answer is confirmed at once."""
    return int(2 * math.log2(max(answer, 1))) + 3


class Counts:
    """Whole numbers, such as accelerators. A failed trial's shortfall predicts the answer."""

    least: float = 1
    _LONG_GUESSES = _TRUSTED_GUESSES = 3

    def __init__(self, expected: float | None = None) -> None:
        """It begins just above what is expected, since a failure tells more than a pass."""
        self.first: float = 2 if expected is None else int(expected) + 1
        self._is_informed = expected is not None

    def above(self, low: float) -> float:
        return 2 * low

    def are_neighbours(self, low: float, high: float) -> bool:
        return high == low + 1

    def between(self, outcomes: Sequence[TrialOutcome], low: float, failed: TrialOutcome) -> float:
        low, high = int(low), int(failed.load)
        if self._is_informed and len(outcomes) <= self._TRUSTED_GUESSES:
            return max(self._guess(failed), low + 1)

        def affordable(count: int) -> bool:
            """Whether, if the guess is wrong, halving would still finish within the budget."""
            return all(
                len(outcomes) + 2 + math.ceil(math.log2(stop - start)) <= trial_budget(start)
                for start, stop in ((low, count), (count, high))
            )

        counts, guess = filter(affordable, range(low + 1, high)), self._guess(failed)
        return min(counts, key=lambda count: abs(count - guess), default=(low + high) // 2)

    def step_down(self, outcomes: Sequence[TrialOutcome], ceiling: float) -> float | None:
        """Short trials passed where a long one failed, so long ones close the gap again."""
        best, failed = bracket(outcomes)
        assert failed
        long = [each for each in outcomes if each.confirming]
        low, high = max((each.load for each in long if each.passed), default=0), failed.load
        if high == low + 1 or low >= ceiling:
            return None
        guess = self._guess(failed)
        if best and guess == best.load == high - 1 and len(outcomes) >= trial_budget(high - 1):
            return None  # A short trial passed just below, and that is the answer, unconfirmed.
        return max(guess, low + 1) if len(long) <= self._LONG_GUESSES else (low + high) // 2

    def _guess(self, failed: TrialOutcome) -> float:
        """Saturated storage shares one rate among the ranks, so a failure tells its capacity."""
        return min(int(failed.load * failed.share_of_bar), failed.load - 1)


class Rates:
    """Any number above 0, found to within a tenth."""

    _PRECISION, _STEP_DOWN, _CONFIRMATIONS = 1.1, 0.8, 4
    _NEAR = 1.2

    def __init__(self, expected: float | None = None) -> None:
        self.first = expected or 1.0
        self.least = min(1.0, self.first) / 16
        self._expected = expected

    def above(self, low: float) -> float:
        return low * self._factor(low)

    def _factor(self, load: float) -> float:
        """The first step from what is expected is a small one."""
        return self._NEAR if load == self._expected else 2

    def are_neighbours(self, low: float, high: float) -> bool:
        return high <= self._PRECISION * low

    def between(self, outcomes: Sequence[TrialOutcome], low: float, failed: TrialOutcome) -> float:
        return math.sqrt(low * failed.load) if low else failed.load / self._factor(failed.load)

    def step_down(self, outcomes: Sequence[TrialOutcome], ceiling: float) -> float | None:
        last, long = outcomes[-1], sum(each.confirming for each in outcomes)
        return None if last.passed or long >= self._CONFIRMATIONS else last.load * self._STEP_DOWN
