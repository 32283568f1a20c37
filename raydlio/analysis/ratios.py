"""One figure of two systems: the ratio, its interval, and whether they really differ.

Each side gets an interval from its own values alone, in logarithms, so that swapping the sides
mirrors everything. The ratio's interval runs between their far ends. That is wider than 95% for one
figure, which leaves room for a comparison's several figures.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import Literal

from raydlio.metrics.confidence import margin_per_stdev
from raydlio.results.figures import MAX_ACCELERATORS
from raydlio.results.ranges import ZERO, assumed_noise, end_of, log, log_range, logs_of, nearest
from raydlio.results.summary import Score

Finding = Literal[
    "better", "worse", "within_noise", "inconclusive", "lower_bound", "not_judged", "noise_unknown"
]
"""`within_noise` means the same. `noise_unknown` is only in comparisons saved before 0.3."""

MOST_RUNS = 100
_ROUNDING = 1e-9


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
    quantity, (a_low, a_high), (b_low, b_high) = a.quantity, log_range(a), log_range(b)
    low, high = b_low - a_high, b_high - a_low
    tolerance = -log(1 - tolerance_percent / 100) + _ROUNDING
    is_apart = (low > tolerance or high < -tolerance) and exceeds_step(a, b)
    # A wait so short that the whole interval lies inside one step is not worth a finding.
    step = math.log1p(quantity.step / max(ZERO, min(a.mean, b.mean)))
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
    one, other = nearest(a), nearest(b)
    # Two bounds that are open to the same side leave the ratio open to both.
    has_ratio = one > 0 and other > 0 and not (a.bound and a.bound == b.bound)
    gap = abs(log(b.mean) - log(a.mean))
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
    """A count moves in whole steps, but a fraction of one does not."""
    is_fraction = a.quantity is MAX_ACCELERATORS and any(0 < each.mean < 1 for each in (a, b))
    return is_fraction or abs(nearest(a) - nearest(b)) > a.quantity.step


def _runs_to_settle(a: Score, b: Score, room: float) -> int | None:
    """If the means and the spreads stayed as they are. `room` is for both sides' margins."""
    stdevs = [statistics.stdev(logs) if len(logs) > 1 else 0.0 for logs in map(logs_of, (a, b))]
    for runs in range(min(len(a.values), len(b.values)) + 1, MOST_RUNS + 1):
        margins = (
            math.hypot(margin_per_stdev(runs) * stdev, assumed_noise(score, runs))
            for score, stdev in zip((a, b), stdevs, strict=True)
        )
        if sum(margins) < room:
            return runs
    return None


def _end(logarithm: float) -> float | None:
    """A ratio to nearly nothing is open too."""
    return end_of(logarithm) if end_of(-logarithm) else None
