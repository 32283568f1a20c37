"""What `compare` returns: each system against the first, and whether any has regressed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from raydlio.analysis.contrast import fell
from raydlio.analysis.pairing import Pairing, pair
from raydlio.analysis.ratios import Ratio
from raydlio.errors import UsageError
from raydlio.results.base import Document
from raydlio.results.figures import (
    BUSY,
    HITS,
    PEAK_RATE,
    READ_RATE,
    THROUGHPUT,
    Figure,
    Quantity,
)
from raydlio.results.summary import Summary
from raydlio.results.view import View

Judgement = Literal["regressed", "improved", "within_tolerance", "inconclusive", "not_judged"]
_JUDGEMENTS: dict[str, Judgement] = {
    "worse": "regressed",
    "better": "improved",
    "within_noise": "within_tolerance",
    "not_judged": "not_judged",
}
_OPTIONAL = (BUSY.key, PEAK_RATE.key, HITS.key)
"""Older results and DLIO's lack these through no fault of the storage."""


@dataclass(frozen=True, kw_only=True)
class Side:
    results_path: str
    title: str
    kind: str
    status: str
    label: str | None = None


@dataclass(frozen=True, kw_only=True)
class Change:
    figure: str
    a: float
    b: float
    a_stdev: float | None
    b_stdev: float | None
    change_percent: float | None
    """Of A's value. None if that is 0."""
    within_spread: bool | None
    """Whether the means lie no further apart than their two standard deviations together.
    None unless both results have a spread."""
    verdict: Judgement
    ratio: float | None
    low: float | None
    high: float | None
    runs_to_settle: int | None
    """These four are as in a `Ratio`."""
    a_bound: str
    b_bound: str
    """`at least` or `fewer than` where the value is only a bound, and else empty."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    key: str
    a: Any
    b: Any


@dataclass(frozen=True, kw_only=True)
class Comparison(Document):
    a: Side
    b: Side
    tolerance_percent: float
    regressed: bool
    """Whether a system is worse than the first in a figure, broke down where the first did not,
    lacks one of its scores, or did not complete."""
    may_have_regressed: bool = False
    """Whether a main figure is worse by more than the tolerance, if perhaps only by chance."""
    summary: str = ""
    figures: tuple[Change, ...]
    config: tuple[Difference, ...]
    notes: tuple[str, ...] = ()
    systems: tuple[Side, ...] = ()
    """Every result that was given. `a`, `b`, `figures` and `config` are of the first two."""
    workloads: tuple[Pairing, ...] = ()
    published: tuple[Any, ...] = ()
    html_path: str | None = None
    csv_path: str | None = None
    text: str = field(default="", repr=False, compare=False, metadata={"json": False})
    """For the terminal."""


def compare_results(views: Sequence[View], tolerance_percent: float) -> Comparison:
    """Without its words, which `output` adds."""
    is_two = is_pair(views)
    pairings = pair(views, tolerance_percent, anyhow=is_two)
    if is_two:
        _require_comparable(views[0], views[1], pairings[0])
    second, several = min(1, len(views) - 1), len(pairings) > 1
    return Comparison(
        a=_side(views[0]),
        b=_side(views[second]),
        tolerance_percent=tolerance_percent,
        regressed=any(view.result.status != "completed" for view in views)
        or any(each in ("worse", "mixed") for p in pairings for each in p.standings)
        or any(lacking(p.summaries[0], each) for p in pairings for each in p.summaries),
        may_have_regressed=any(
            fell(ratio, tolerance_percent) for pairing in pairings for ratio in pairing.contrasts
        ),
        figures=tuple(
            _change(f"{pairing.name}." * several, pairing, ratio)
            for pairing in pairings
            for ratio in pairing.contrasts
            if (ratio.baseline, ratio.system) == (0, 1)
        ),
        config=tuple(_differences(views[0], views[1]))
        if is_two
        else tuple(
            Difference(key=f"{pairing.name}." * several + key, a=values[0], b=values[second])
            for pairing in pairings
            for key, values in pairing.settings.items()
            if values[0] != values[second]
        ),
        systems=tuple(map(_side, views)),
        workloads=tuple(pairings),
    )


def is_pair(views: Sequence[View]) -> bool:
    """Whether they are two results of one workload each."""
    return len(views) == 2 and not any(each.name for view in views for each in view.summaries)


def lacking(a: Summary | None, b: Summary | None) -> list[Quantity]:
    """A's scores that B should have, and has not."""
    return [quantity for quantity in _absent(a, b) if not _is_left_out(quantity, b)]


def left_out(a: Summary | None, b: Summary | None) -> list[Quantity]:
    """A's scores that B was not asked to measure."""
    return [quantity for quantity in _absent(a, b) if _is_left_out(quantity, b)]


def _is_left_out(quantity: Quantity, side: Summary | None) -> bool:
    if not (side and quantity.chosen_by):
        return False
    setting, item = quantity.chosen_by
    return item not in str(side.settings.get(setting, item)).split(",")


def _absent(a: Summary | None, b: Summary | None) -> list[Quantity]:
    """DLIO's results and older searches have one throughput only."""
    of_b = {*_OPTIONAL, *(score.key for score in (b.scores if b else ()))}
    of_b |= {READ_RATE.key} if THROUGHPUT.key in of_b else set()
    of_a = (score.quantity for score in (a.scores if a else ()))
    return [q for q in of_a if q.better and not q.is_secondary and q.key not in of_b]


def labels(quantities: Iterable[Quantity]) -> str:
    return ", ".join(quantity.label for quantity in quantities) or "none"


def _require_comparable(a: View, b: View, pairing: Pairing) -> None:
    if b.result.status != "completed":
        return
    if a.result.status != "completed":
        raise UsageError(
            f"{a.result.results_path} did not complete ({a.result.status}), so it is no baseline",
            "Give a completed result as A.",
        )
    shared = (f.quantity for f in a.figures if f.quantity.key in b.figure_by_key)
    if any(quantity.better and not quantity.is_secondary for quantity in shared):
        return
    is_same_kind = a.result.kind == b.result.kind and not a.summaries
    if not (is_same_kind and lacking(pairing.summaries[0], pairing.summaries[1])):
        of_each = (labels(figure.quantity for figure in view.figures) for view in (a, b))
        raise UsageError(
            "the results have no figure in common: A has {}; B has {}".format(*of_each),
            "Compare two results of one kind, such as two training runs or two searches.",
        )


def _side(view: View) -> Side:
    result = view.result
    return Side(
        label=view.label,
        results_path=result.results_path,
        title=view.title,
        kind=result.kind,
        status=result.status,
    )


def _change(prefix: str, pairing: Pairing, ratio: Ratio) -> Change:
    a, b = (score.figure() for n in (0, 1) if (score := pairing.score(n, ratio.figure)))
    return Change(
        figure=prefix + ratio.figure,
        a=a.value,
        b=b.value,
        a_stdev=a.stdev,
        b_stdev=b.stdev,
        change_percent=ratio.change_percent,
        within_spread=_is_within_spread(a, b),
        verdict=_JUDGEMENTS.get(ratio.finding, "inconclusive"),
        ratio=ratio.ratio,
        low=ratio.low,
        high=ratio.high,
        runs_to_settle=ratio.runs_to_settle,
        a_bound=a.bound,
        b_bound=b.bound,
    )


def _is_within_spread(a: Figure, b: Figure) -> bool | None:
    if a.stdev is None or b.stdev is None:
        return None
    return abs(b.value - a.value) <= a.stdev + b.stdev


def _differences(a: View, b: View) -> Iterator[Difference]:
    # Two kinds have different keys, so there too a missing key does not mean "unset".
    partial = [v for v in (a, b) if v.settings_are_partial or a.result.kind != b.result.kind]
    for key in {**a.settings, **b.settings}:
        is_known = all(key in view.settings for view in partial)
        if is_known and key != "output.folder" and a.settings.get(key) != b.settings.get(key):
            yield Difference(key=key, a=a.settings.get(key), b=b.settings.get(key))
