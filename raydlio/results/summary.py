"""A summary of one job's runs, for a scorecard or a comparison."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raydlio.metrics.confidence import margin
from raydlio.results.base import Diagnosis, ResultWarning, Status
from raydlio.results.figures import Bound, Figure, Quantity, quantity_of
from raydlio.results.kinds import find_kind
from raydlio.results.ranges import end_of, log_range
from raydlio.results.troubles import fell_short, warnings_of
from raydlio.results.view import Tone, View

NOT_RUN = "Not run"
"""How the answer of a suite's part begins if it never started."""
MENDABLE = ("time", "dataset")
"""What may end a search before the storage does, and a suite's further search may have more of."""


@dataclass(frozen=True, kw_only=True)
class Score:
    key: str
    values: tuple[float, ...]
    """One for each run."""
    mean: float
    low: float | None
    """With `high`, the 95% interval of the mean. None after a single run."""
    high: float | None
    within_run: tuple[float, ...] = ()
    """Those of a single run's epochs or checkpoints."""
    noise: float | None = None
    bound: Bound = ""
    confirmed: bool = True
    below: float | None = None
    subject: str = ""
    projected: bool = False
    slack: float = 0.0
    note: str = ""
    """`Figure` explains the fields from `noise` to this one."""
    range: tuple[float | None, ...] = ()
    """The two ends between which the true value is taken to lie, also after a single run. An end
    is None where it is open. It follows from the other fields."""

    def __post_init__(self) -> None:
        ends = map(end_of, log_range(self)) if self.mean > 0 else (None, None)
        object.__setattr__(self, "range", tuple(end and float(f"{end:.6g}") for end in ends))

    @classmethod
    def of(cls, key: str, values: Sequence[float]) -> Score:
        mean, half = statistics.fmean(values), margin(values)
        most = quantity_of(key).most
        low, high = (None, None) if half is None else (mean - half, min(most, mean + half))
        return cls(key=key, values=tuple(values), mean=mean, low=low, high=high)

    @classmethod
    def of_runs(cls, figures: Sequence[Figure]) -> Score:
        """The mean is a bound if any run's figure is."""
        bounds = {figure.bound for figure in figures} - {""}
        is_mixed = len(bounds) > 1
        values = [_least(figure) if is_mixed else figure.value for figure in figures]
        tried = [figure.below or 0.0 for figure in figures if figure.bound == "at least"]
        return replace(
            cls.of(figures[0].quantity.key, values),
            within_run=_within(figures[0]) if len(figures) == 1 else (),
            noise=max((f.noise for f in figures if f.noise is not None), default=None),
            bound="at least" if is_mixed else next(iter(bounds), ""),
            confirmed=all(figure.confirmed for figure in figures),
            below=max(tried) if all(tried) and tried else None,
            subject=figures[0].subject,
            projected=any(figure.projected for figure in figures),
            slack=max(figure.slack for figure in figures),
            note=figures[0].note if all(figure.note for figure in figures) else "",
        )

    @property
    def quantity(self) -> Quantity:
        return quantity_of(self.key)

    def figure(self) -> Figure:
        stdev = statistics.pstdev(self.within_run) if self.within_run else None
        stdev = statistics.stdev(self.values) if len(self.values) > 1 else stdev
        return Figure(
            self.quantity,
            self.mean,
            stdev,
            bound=self.bound,
            confirmed=self.confirmed,
            below=self.below,
            subject=self.subject,
            projected=self.projected,
            slack=self.slack,
            note=self.note,
        )

    def text(self) -> str:
        """The figure, as every output shows it."""
        return self.figure().qualified(self.quantity.show(float(f"{self.mean:.6g}")))

    def range_text(self) -> str:
        """Such as "177 to 226 MiB/s". Empty for 0, and where "fewer than" says it all."""
        if self.bound == "fewer than":
            return ""
        low, high = (end and self.quantity.show(end) for end in self.range)
        if not (low and high):
            return f"{low} or more" if low else f"up to {high}" if high else ""
        number, _, unit = low.partition(" ")
        return f"{number if unit and high.endswith(f' {unit}') else low} to {high}"

    def text_with_range(self) -> str:
        """A bound is its own range."""
        span = "" if self.bound else self.range_text()
        return self.text() + f" ({span})" * bool(span)


@dataclass(frozen=True, kw_only=True)
class Summary:
    name: str
    """Its name in a suite. Empty outside one."""
    kind: str
    title: str
    status: Status
    answer: str
    """What the storage feeds, or what went wrong."""
    tone: Tone = "broken"
    runs: int = 0
    """How many completed."""
    short_runs: int = 0
    """How many of those fell short."""
    scores: tuple[Score, ...] = ()
    diagnosis: Diagnosis | None = None
    limited_by: str | None = None
    warnings: tuple[ResultWarning, ...] = ()
    series: str = ""
    method: str = ""
    ranks: int | None = None
    num_hosts: int | None = None
    data_bytes: int | None = None
    """How much data a suite gave it, or how much of the user's own it read."""
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        find_kind(self.kind)  # Its module defines the scores' quantities, and so their ranges.
        object.__setattr__(self, "scores", tuple(replace(score) for score in self.scores))

    @property
    def is_lower_bound(self) -> bool:
        return self.limited_by not in ("storage", None)

    @property
    def is_uneven(self) -> bool:
        """Some of its runs fell short, and others did not."""
        return 0 < self.short_runs < self.runs

    @property
    def shortfall(self) -> str:
        """Empty unless some of several runs fell short."""
        if self.short_runs and self.runs > 1:
            return f"{self.short_runs:,} of {self.runs:,} runs fell short"
        return ""

    def score(self, key: str) -> Score | None:
        return next((score for score in self.scores if score.key == key), None)


def summarize(views: Sequence[View], name: str = "") -> Summary:
    """Of one job's runs. The text is that of the deciding one."""
    warnings = warnings_of([view.result for view in views])
    if failed := next((view for view in views if view.result.status != "completed"), None):
        result = failed.result
        return Summary(
            name=name,
            kind=result.kind,
            title=_unlabelled(failed),
            status=result.status,
            answer=result.error.message if result.error else result.status,
            warnings=warnings,
            series=failed.series,
        )
    runs, shown = len(views), views[deciding(views)]
    views = [view for view in views if not _is_outdone(view, views)]
    short = [view for view in views if fell_short(view)]
    ranked = (views[run] for run in _worst_first(views))
    limits = (view.limited_by for view in (shown, *ranked) if view.is_lower_bound)
    return Summary(
        name=name,
        kind=shown.result.kind,
        title=_unlabelled(shown),
        status="completed",
        answer=shown.answer,
        tone="poor" if short else shown.verdict.tone,
        runs=runs,
        short_runs=len(short),
        scores=tuple(map(Score.of_runs, _shared_figures(views))),
        diagnosis=shown.diagnosis,
        limited_by=next(limits, shown.limited_by),
        warnings=warnings,
        series=shown.series,
        method=shown.method,
        ranks=shown.ranks,
        num_hosts=shown.num_hosts,
        settings=dict(shown.settings),
    )


def deciding(views: Sequence[View]) -> int:
    """The worst run that fell short, or else the median run, or the worse of two medians."""
    ranked = [run for run in _worst_first(views) if not _is_outdone(views[run], views)]
    return next((run for run in ranked if fell_short(views[run])), ranked[(len(ranked) - 1) // 2])


def summaries_of(view: View) -> Sequence[Summary]:
    return view.summaries or [summarize([view])]


def _shared_figures(views: Sequence[View]) -> list[list[Figure]]:
    """For each quantity that all runs have, their figures."""
    measured = [{f.quantity.key: f for f in (*v.figures, *v.more_figures)} for v in views]
    shared = (key for key in measured[0] if all(key in each for each in measured))
    return [[each[key] for each in measured] for key in shared]


def _worst_first(views: Sequence[View]) -> list[int]:
    measured, signs = _shared_figures(views), {"higher": 1, "lower": -1, None: 0}

    def merit(run: int) -> list[float]:
        return [_least(each[run]) * signs[each[run].quantity.better] for each in measured]

    return sorted(range(len(views)), key=merit)


def _is_outdone(view: View, views: Sequence[View]) -> bool:
    """Whether it is a search that lacked time or data, and all later ones lie within its bound."""
    if view.limited_by not in MENDABLE or not view.figures:
        return False
    own, place = view.figures[0], next(n for n, each in enumerate(views) if each is view)
    low, high = (0, own.value) if own.bound == "fewer than" else (own.value, own.below or math.inf)
    later = [figure for other in views[place + 1 :] for figure in other.figures[:1]]
    tells_more = any((each.value, each.bound) != (own.value, own.bound) for each in later)
    return tells_more and all(
        low <= each.value < high and each.bound in ("", own.bound) for each in later
    )


def _least(figure: Figure) -> float:
    return 0.0 if figure.bound == "fewer than" else figure.value


def _within(figure: Figure) -> tuple[float, ...]:
    """A figure that has only a standard deviation counts as the two values that would give it."""
    if len(figure.values) > 1:
        return figure.values
    if figure.stdev is None:
        return ()
    return figure.value - figure.stdev, figure.value + figure.stdev


def _unlabelled(view: View) -> str:
    return view.title.removeprefix(f"{view.label}: ")
