"""`--repeat`: the same work several times on one cluster, for a mean and its interval.

Each run has an ordinary result folder below the repeat's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from raydlio.output.html import plotting as plot
from raydlio.output.plain_words import label_of
from raydlio.results.base import Record, RecordFields, Status, below
from raydlio.results.kinds import Kind, view_of
from raydlio.results.outside import DataRead
from raydlio.results.summary import Summary, summarize
from raydlio.results.troubles import troubles
from raydlio.results.view import Chart, Tile, Verdict, View
from raydlio.runner.run import Work
from raydlio.studies.commands import repeating
from raydlio.studies.runner import Step, Study, StudyRunner
from raydlio.units import counted


@dataclass(frozen=True, kw_only=True)
class ListedRun:
    name: str = ""
    """Of the suite's part that it belongs to."""
    kind: str
    status: Status
    results_path: str


@dataclass(frozen=True, kw_only=True)
class Runs(Record):
    runs: tuple[ListedRun, ...]

    def paths_of(self, part: str) -> list[str]:
        return [run.results_path for run in self.runs if run.name == part]

    def moved_to(self, folder: str) -> Self:
        runs = (
            replace(run, results_path=below(folder, run.results_path, self) or "")
            for run in self.runs
        )
        return replace(self, results_path=folder, runs=tuple(runs))


@dataclass(frozen=True, kw_only=True)
class Repeated(Runs):
    kind: Literal["repeat"] = "repeat"
    place: str
    """The storage that was measured."""
    summary: Summary | None
    """Each figure's values, mean and interval. None if no run began."""


class Repeating(Study[Repeated]):
    """The first run that fails ends all."""

    def __init__(self, times: int, new_work: Callable[[], Work[Any]]) -> None:
        self._times, self._new_work, self._first = times, new_work, new_work()
        first = self._first
        super().__init__(first.settings, f"{first.name[:40]}-x{times}", first.workload)
        self.results: list[Record] = []

    def data_read(self) -> Iterable[DataRead]:
        return self._first.data_read()

    def direct(self, runner: StudyRunner) -> None:
        for number in range(1, self._times + 1):
            work = self._new_work() if number > 1 else self._first
            step = Step(work=work, label=f"run {number}/{self._times}", keep=self.results.append)
            runner.observer(step.label).note(view_of(runner.run(step)).verdict.headline)

    def conclude(self, fields: RecordFields) -> Repeated:
        views = list(map(view_of, self.results))
        summary = summarize(views) if views else None
        fields["command"] = repeating(self.results, self._times)
        return Repeated(
            **fields,
            runs=tuple(map(listed, self.results)),
            place=views[0].place if views else "",
            summary=summary,
            warnings=summary.warnings if summary else (),
        )


def listed(result: Record, name: str = "") -> ListedRun:
    return ListedRun(
        name=name, kind=result.kind, status=result.status, results_path=result.results_path
    )


def view(result: Repeated) -> View:
    runs = counted(len(result.runs), "run")
    bare = View(
        result=result,
        title=f"{result.summary.title}, {runs}" if result.summary else runs,
        verdict=Verdict("plain", runs),
        place=result.place,
        parts=[run.results_path for run in result.runs],
    )
    if not (summary := result.summary) or result.status != "completed":
        return bare
    first = summary.scores[0] if summary.scores else None
    measured = (
        f"{first.quantity.label} {first.text_with_range()} in {runs}" if first else summary.answer
    )
    short = summary.shortfall and f"{summary.shortfall}; the worst: {summary.answer}"
    happened = [warning.message for warning in troubles(summary.warnings)]
    headline = ". ".join(text.rstrip(".") for text in (*happened, short, measured) if text)
    whose = "worst" if summary.short_runs else "middle"
    meaning = f"Each figure is a mean, with its range. The diagnosis is the {whose} run's."
    return replace(
        bare,
        title=f"{summary.title}, {runs}",
        verdict=Verdict(summary.tone, headline, [meaning]),
        figures=[score.figure() for score in summary.scores],
        rows=[*((s.quantity.label, s.text_with_range()) for s in summary.scores), ("", meaning)],
        tiles=[Tile(label_of(s.quantity), s.text(), s.range_text()) for s in summary.scores],
        charts=_charts(summary),
        settings=summary.settings,
        diagnosis=summary.diagnosis,
        ranks=summary.ranks,
        num_hosts=summary.num_hosts,
        series=summary.series,
        method=summary.method,
        limited_by=summary.limited_by,
        is_lower_bound=summary.is_lower_bound,
        summaries=[summary],
    )


REPEAT = Kind("repeat", Repeated, view)


def _charts(summary: Summary) -> Iterator[Chart]:
    for score in summary.scores:
        if axis := score.quantity.axis:
            x = list(range(1, len(score.values) + 1))
            data = [
                plot.bars("Run", x, plot.numbers(score.values, axis[1]), plot.BLUE),
                plot.level("Mean", [0.5, x[-1] + 0.5], score.mean / axis[1]),
            ]
            along = plot.counting_axis("Run", x[-1])
            caption = "" if score.figure().is_exact else f"The mean is {score.text()}."
            yield plot.chart(score.quantity.label, caption, data, along, plot.rate_axis(axis[0]))
