"""Which count `find-max` tries next: double until a trial fails, close the gap, then confirm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Attempt(NamedTuple):
    accelerators: int
    confirming: bool = False


class Outcome(NamedTuple):
    accelerators: int
    confirming: bool
    passed: bool
    share_of_bar: float
    """Its AU over the bar."""


def trial_budget(answer: int) -> int:
    return int(2 * math.log2(max(answer, 1))) + 3


def bracket(outcomes: Sequence[Outcome]) -> tuple[int, Outcome | None]:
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


def next_attempt(outcomes: Sequence[Outcome], ceiling: int) -> Attempt | None:
    """None once the search is over."""
    low, failed = bracket(outcomes)
    if any(each.passed and each.confirming for each in outcomes):
        return None
    if not failed:
        if low >= ceiling:
            return Attempt(ceiling, confirming=True)
        return Attempt(min(max(2, 2 * low), ceiling))
    high = failed.accelerators
    if high == 1:
        return None
    # Saturated storage shares one rate among the accelerators, so a failure tells its capacity.
    guess = min(max(int(high * failed.share_of_bar), 1), high - 1, ceiling)
    if failed.confirming:  # Short trials have proved too kind, so only long ones count now.
        if guess == low and len(outcomes) >= trial_budget(low):
            return None
        return Attempt(guess, confirming=True)
    if high == low + 1 or low >= ceiling:
        return Attempt(min(low, ceiling), confirming=True)

    def affordable(count: int) -> bool:
        """Whether, if the guess is wrong, halving would still finish within the budget."""
        return all(
            len(outcomes) + 2 + math.ceil(math.log2(stop - start)) <= trial_budget(start)
            for start, stop in ((low, count), (count, high))
        )

    counts = filter(affordable, range(low + 1, high))
    best = min(counts, key=lambda count: abs(count - guess), default=(low + high) // 2)
    return Attempt(min(best, ceiling))
