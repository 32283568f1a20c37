"""A summary of one job's runs, for a scorecard or a comparison."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raydlio.metrics.confidence import margin
from raydlio.results.base import Diagnosis, ResultWarning, Status
from raydlio.results.figures import Figure, Quantity, quantity_of
from raydlio.results.kinds import find_kind
from raydlio.results.view import Tone, View


@dataclass(frozen=True, kw_only=True)
class Score:
    key: str
    values: tuple[float, ...]
    """One for each run."""
    mean: float
    low: float | None
    """With `high`, the 95% interval of the mean. None after a single run."""
    high: float | None

    @classmethod
    def of(cls, key: str, values: Sequence[float]) -> Score:
        mean, half = statistics.fmean(values), margin(values)
        low, high = (None, None) if half is None else (mean - half, mean + half)
        return cls(key=key, values=tuple(values), mean=mean, low=low, high=high)

    @property
    def quantity(self) -> Quantity:
        return quantity_of(self.key)

    @property
    def margin(self) -> float | None:
        return None if self.high is None else self.high - self.mean

    def figure(self) -> Figure:
        stdev = statistics.stdev(self.values) if len(self.values) > 1 else None
        return Figure(self.quantity, self.mean, stdev)

    def text(self) -> str:
        """Shows the runs' range in place of an interval that reaches below zero."""
        show = self.quantity.show
        mean = show(float(f"{self.mean:.6g}"))
        if self.margin is None:
            return mean
        if self.margin > abs(self.mean):
            return f"{mean} (runs: {show(min(self.values))} to {show(max(self.values))})"
        return f"{mean} ± {show(float(f'{self.margin:.3g}'))}"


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
    scores: tuple[Score, ...] = ()
    diagnosis: Diagnosis | None = None
    limited_by: str | None = None
    warnings: tuple[ResultWarning, ...] = ()
    series: str = ""
    method: str = ""
    ranks: int | None = None
    num_hosts: int | None = None
    data_bytes: int | None = None
    """How much data a suite gave it."""
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        find_kind(self.kind)  # Its module defines the scores' quantities.

    @property
    def workload(self) -> str:
        return self.series.removesuffix(f" {self.kind}")

    @property
    def is_lower_bound(self) -> bool:
        return self.limited_by not in ("storage", None)


def summarize(views: Sequence[View], name: str = "") -> Summary:
    """Summarizes one job's runs. The text is the median run's, or the worse of two medians."""
    if failed := next((view for view in views if view.result.status != "completed"), None):
        result = failed.result
        return Summary(
            name=name,
            kind=result.kind,
            title=_unlabelled(failed),
            status=result.status,
            answer=result.error.message if result.error else result.status,
            series=failed.series,
        )
    measured = [{f.quantity: f.value for f in (*v.figures, *v.more_figures)} for v in views]
    shared = [quantity for quantity in measured[0] if all(quantity in each for each in measured)]

    def merit(run: int) -> list[float]:
        return [measured[run][q] * (1 if q.better == "higher" else -1) for q in shared if q.better]

    middle = views[sorted(range(len(views)), key=merit)[(len(views) - 1) // 2]]
    warnings = {warning.code: warning for view in views for warning in view.result.warnings}
    return Summary(
        name=name,
        kind=middle.result.kind,
        title=_unlabelled(middle),
        status="completed",
        answer=middle.answer,
        tone=middle.verdict.tone,
        runs=len(views),
        scores=tuple(Score.of(q.key, [each[q] for each in measured]) for q in shared),
        diagnosis=middle.diagnosis,
        limited_by=middle.limited_by,
        warnings=tuple(warnings.values()),
        series=middle.series,
        method=middle.method,
        ranks=middle.ranks,
        num_hosts=middle.num_hosts,
        settings=dict(middle.settings),
    )


def summaries_of(view: View) -> Sequence[Summary]:
    return view.summaries or [summarize([view])]


def _unlabelled(view: View) -> str:
    return view.title.removeprefix(f"{view.label}: ")
