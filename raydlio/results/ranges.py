"""The range around a figure, in which its true value is taken to lie.

It comes from the figure's own values alone, in logarithms. Comparisons judge by it.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raydlio.metrics.confidence import margin_per_stdev

if TYPE_CHECKING:
    from raydlio.results.summary import Score

ZERO = 1e-12
_EPOCHS_WORTH = 3  # The epochs of one run count as this many runs at the most.
_SEARCH_STEPS = 40


def nearest(score: Score) -> float:
    """The mean, or the highest value that "fewer than" allows: 1 for a count of fewer than 2."""
    is_count = score.bound == "fewer than" and score.mean > 1 and len(set(score.values)) == 1
    return score.mean - score.quantity.step * is_count


def log_range(score: Score) -> tuple[float, float]:
    """The low and the high end of the range, as natural logarithms."""
    mean = log(nearest(score))
    logs = [mean] * len(score.values) if score.bound == "fewer than" else logs_of(score)
    if len(score.values) > 1:
        count, assumed = len(logs), assumed_noise(score, len(logs))
    else:
        count = min(len(logs), _EPOCHS_WORTH)
        assumed = assumed_noise(score, 1) / count
    factor = margin_per_stdev(count) if count > 1 else 0.0
    low = min(mean, -_upper_end([-each for each in logs], factor, assumed)) - score.slack
    upper = _upper_end(logs, factor, assumed) + score.slack
    high = max(mean, min(upper, math.log(score.quantity.most)))
    return (
        -math.inf if score.bound in ("at most", "fewer than") else low,
        max(high, log(score.below or math.inf)) if score.bound == "at least" else high,
    )


def logs_of(score: Score) -> list[float]:
    """Of the runs, or else of the one run's epochs or checkpoints."""
    if len(score.values) > 1 or not score.within_run:
        return list(map(log, score.values))
    logs, mean = list(map(log, score.within_run)), log(score.mean)
    # A figure may count time that no epoch does, and so lie beyond them all.
    shift = mean - min(max(mean, min(logs)), max(logs))
    return [each + shift for each in logs]


def assumed_noise(score: Score, runs: int) -> float:
    """A few runs may agree by chance, so some noise is assumed. Each further run halves it."""
    return (score.quantity.noise if score.noise is None else score.noise) * 0.5 ** (runs - 1)


def _upper_end(logs: Sequence[float], factor: float, assumed: float) -> float:
    """Student's, except that a low value never raises it.

    One very slow run widens the spread by more than it lowers the mean, which would excuse the
    slower side. So this is the lowest end that raising the low values to any level can give.
    """

    def end(level: float) -> float:
        raised = [max(each, level) for each in logs]
        mean = statistics.fmean(raised)
        variance = sum((each - mean) ** 2 for each in raised) / max(1, len(raised) - 1)
        return mean + math.hypot(factor * math.sqrt(variance), assumed)

    start, stop = min(logs), max(logs)
    for _ in range(_SEARCH_STEPS if stop > start else 0):
        third = (stop - start) / 3
        if end(start + third) < end(stop - third):
            stop -= third
        else:
            start += third
    return end(start)


def log(value: float) -> float:
    return math.log(max(value, ZERO))


def end_of(logarithm: float) -> float | None:
    """None where the range is open."""
    return math.exp(logarithm) if math.log(ZERO) / 2 < logarithm < math.inf else None
