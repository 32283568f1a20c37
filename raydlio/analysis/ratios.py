"""One figure of two systems: the ratio, its interval, and whether they really differ.

Each side gets an interval from its own values alone, in logarithms, so that swapping the sides
mirrors everything. The ratio's interval runs between their far ends. That is wider than 95% for one
figure, which leaves room for a comparison's several figures.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from raydlio.metrics.confidence import margin_per_stdev
from raydlio.results.summary import Score

Finding = Literal[
    "better", "worse", "within_noise", "inconclusive", "lower_bound", "not_judged", "noise_unknown"
]
"""`within_noise` means the same. `noise_unknown` is only in comparisons saved before 0.3."""

MOST_RUNS = 100
_EPOCHS_WORTH = 3  # However many a run has, they say little of the next run.
_ZERO = 1e-12
_ROUNDING = 1e-9
_NARROWINGS = 40


@dataclass(frozen=True, kw_only=True)
class Ratio:
    figure: str
    finding: Finding
    """Of B."""
    ratio: float | None
    """B's value over A's. None if either is 0."""
    low: float | None
    high: float | None
    """The ratio's interval. An end is None where it is open, as beside a bound."""
    change_percent: float | None
    """Of A's value. None if that is 0."""
    runs_to_settle: int | None = None
    """About how many runs of each would settle an inconclusive finding. None if over 100, or if
    more runs would not help."""
    reason: str = ""
    """Why the finding is not what the numbers alone would give."""


def ratio_of(a: Score, b: Score, tolerance_percent: float) -> Ratio:
    quantity, (a_low, a_high), (b_low, b_high) = a.quantity, _interval(a), _interval(b)
    low, high = b_low - a_high, b_high - a_low
    tolerance = -_log(1 - tolerance_percent / 100) + _ROUNDING
    is_apart = (low > tolerance or high < -tolerance) and exceeds_step(a, b)
    # A wait so short that the whole interval lies inside one step is not worth a finding.
    step = math.log1p(quantity.step / max(_ZERO, min(a.mean, b.mean)))
    negligible = step if quantity.better == "lower" else 0.0
    finding: Finding = "inconclusive"
    reason = ""
    if not quantity.better:
        finding = "not_judged"
    elif is_apart:
        finding = "better" if (low > 0) == (quantity.better == "higher") else "worse"
    elif a.bound or b.bound:
        finding = "lower_bound"
    elif max(-low, high) <= tolerance or a.mean == b.mean == 0:
        finding = "within_noise"
    elif max(-low, high) <= negligible:
        finding, reason = "not_judged", f"they are within {quantity.show(quantity.step)}"
    one, other = _nearest(a), _nearest(b)
    # Two bounds that are open to the same side leave the ratio open to both.
    has_ratio = one > 0 and other > 0 and not (a.bound and a.bound == b.bound)
    gap = abs(_log(b.mean) - _log(a.mean))
    is_beyond = gap > tolerance and exceeds_step(a, b)
    room = gap - tolerance if is_beyond else max(tolerance, negligible) - gap
    is_clear = low > tolerance or high < -tolerance
    if (finding == "inconclusive" and gap > tolerance and room < 0) or (
        finding == "lower_bound" and is_clear
    ):
        reason = f"a difference of {quantity.show(quantity.step)} or less never counts"
    return Ratio(
        figure=a.key,
        finding=finding,
        ratio=other / one if has_ratio else None,
        low=_end(low) if has_ratio else None,
        high=_end(high) if has_ratio else None,
        change_percent=100 * (other / one - 1) if one else None,
        runs_to_settle=_runs_to_settle(a, b, room) if finding == "inconclusive" else None,
        reason=reason,
    )


def exceeds_step(a: Score, b: Score) -> bool:
    return abs(_nearest(a) - _nearest(b)) > a.quantity.step


def _nearest(score: Score) -> float:
    """A count that is fewer than 2 is 1 at the most."""
    return score.mean - score.quantity.step * (score.bound == "fewer than")


def _interval(score: Score) -> tuple[float, float]:
    """In logarithms."""
    mean = _log(_nearest(score))
    logs = [mean] * len(score.values) if score.bound == "fewer than" else _logs(score)
    if len(score.values) > 1:
        count, assumed = len(logs), _assumed(score, len(logs))
    else:
        count = min(len(logs), _EPOCHS_WORTH)
        assumed = _assumed(score, 1) / count
    factor = margin_per_stdev(count) if count > 1 else 0.0
    low = min(mean, -_upper_end([-each for each in logs], factor, assumed))
    high = max(mean, min(_upper_end(logs, factor, assumed), math.log(score.quantity.most)))
    return (
        -math.inf if score.bound == "fewer than" else low,
        math.inf if score.bound == "at least" else high,
    )


def _logs(score: Score) -> list[float]:
    """Of the runs, or else of the one run's epochs or checkpoints."""
    if len(score.values) > 1 or not score.within_run:
        return list(map(_log, score.values))
    logs, mean = list(map(_log, score.within_run)), _log(score.mean)
    # A figure may count time that no epoch does, and so lie beyond them all.
    shift = mean - min(max(mean, min(logs)), max(logs))
    return [each + shift for each in logs]


def _assumed(score: Score, runs: int) -> float:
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
    for _ in range(_NARROWINGS if stop > start else 0):
        third = (stop - start) / 3
        if end(start + third) < end(stop - third):
            stop -= third
        else:
            start += third
    return end(start)


def _runs_to_settle(a: Score, b: Score, room: float) -> int | None:
    """If the means and the spreads stayed as they are. `room` is for both sides' margins."""
    stdevs = [statistics.stdev(logs) if len(logs) > 1 else 0.0 for logs in map(_logs, (a, b))]
    for runs in range(min(len(a.values), len(b.values)) + 1, MOST_RUNS + 1):
        margins = (
            math.hypot(margin_per_stdev(runs) * stdev, _assumed(score, runs))
            for score, stdev in zip((a, b), stdevs, strict=True)
        )
        if sum(margins) < room:
            return runs
    return None


def _log(value: float) -> float:
    return math.log(max(value, _ZERO))


def _end(log: float) -> float | None:
    return math.exp(log) if abs(log) < -math.log(_ZERO) / 2 else None
