"""How repeated runs are shown."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from raydlio.output.html import plotting as plot
from raydlio.results.kinds import Kind
from raydlio.results.summary import Summary
from raydlio.results.view import Chart, Tile, Verdict, View
from raydlio.studies.repeat.result import Repeated
from raydlio.units import counted


def view(result: Repeated) -> View:
    runs = counted(len(result.runs), "run")
    bare = View(
        result=result,
        title=runs,
        verdict=Verdict("plain", runs),
        place=result.place,
        parts=[run.results_path for run in result.runs],
    )
    if not (summary := result.summary) or result.status != "completed":
        return bare
    first = summary.scores[0] if summary.scores else None
    headline = f"{first.quantity.label} {first.text()} in {runs}" if first else summary.answer
    meaning = "Each figure is a mean, with its 95% interval. The diagnosis is the middle run's."
    return replace(
        bare,
        title=f"{summary.title}, {runs}",
        verdict=Verdict(summary.tone, headline, [meaning]),
        figures=[score.figure() for score in summary.scores],
        rows=[*((score.quantity.label, score.text()) for score in summary.scores), ("", meaning)],
        tiles=[Tile(score.quantity.label, score.text()) for score in summary.scores],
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
            yield plot.chart(score.quantity.label, "", data, along, plot.rate_axis(axis[0]))
