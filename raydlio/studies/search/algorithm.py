"""Which count `find-max` tries next: double until a trial fails, close the gap, then confirm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_LONG_GUESSES = 3


class Attempt(NamedTuple):
    accelerators: int
    confirming: bool = False


class TrialOutcome(NamedTuple):
    accelerators: int
    confirming: bool
    passed: bool
    share_of_bar: float
    """Its AU over the bar."""


def trial_budget(answer: int) -> int:
    return int(2 * math.log2(max(answer, 1))) + 3


def bracket(outcomes: Sequence[TrialOutcome]) -> tuple[int, TrialOutcome | None]:
    """The best answer so far, and the smallest trial that failed."""
    failed = min((each for each in outcomes if not each.passed), default=None)
    passed = [each for each in outcomes if each.passed]
    confirmed = [each for each in passed if each.confirming]
    below = (
        each.accelerators
        for each in confirmed or passed
        if not failed or each.accelerators < failed.accelerators
    )
    return max(below, default=0), failed


def next_attempt(outcomes: Sequence[TrialOutcome], ceiling: int) -> Attempt | None:
    """None once the search is over."""
    low, failed = bracket(outcomes)
    if failed and failed.confirming:
        return _step_down(outcomes, failed, ceiling)
    if any(each.confirming for each in outcomes):
        return None
    if not failed:
        if low >= ceiling:
            return Attempt(ceiling, confirming=True)
        return Attempt(min(max(2, 2 * low), ceiling))
    high = failed.accelerators
    if high == 1:
        return None
    if high == low + 1 or low >= ceiling:
        return Attempt(min(low, ceiling), confirming=True)

    def affordable(count: int) -> bool:
        """Whether, if the guess is wrong, halving would still finish within the budget."""
        return all(
            len(outcomes) + 2 + math.ceil(math.log2(stop - start)) <= trial_budget(start)
            for start, stop in ((low, count), (count, high))
        )

    counts = filter(affordable, range(low + 1, high))
    best = min(counts, key=lambda count: abs(count - _guess(failed)), default=(low + high) // 2)
    return Attempt(min(best, ceiling))


def _guess(failed: TrialOutcome) -> int:
    """Saturated storage shares one rate among the accelerators, so a failure tells its capacity."""
    return min(int(failed.accelerators * failed.share_of_bar), failed.accelerators - 1)


def _step_down(
    outcomes: Sequence[TrialOutcome], failed: TrialOutcome, ceiling: int
) -> Attempt | None:
    """Short trials have proved too kind, so long ones close the gap again."""
    long = [each for each in outcomes if each.confirming]
    low = max((each.accelerators for each in long if each.passed), default=0)
    high = failed.accelerators
    if high == low + 1 or low >= ceiling:
        return None
    is_close = _guess(failed) == bracket(outcomes)[0] == high - 1
    if is_close and len(outcomes) >= trial_budget(high - 1):
        return None  # A short trial passed just below, and that is the answer, unconfirmed.
    count = max(_guess(failed), low + 1) if len(long) <= _LONG_GUESSES else (low + high) // 2
    return Attempt(min(count, ceiling), confirming=True)
