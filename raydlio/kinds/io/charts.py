"""The charts of `io`: each test's rate by depth, by hosts and over time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from raydlio.kinds.io.names import IN_BYTES
from raydlio.kinds.io.result import IoResult, IoTest, Point
from raydlio.output.html import plotting as plot
from raydlio.output.html.time_charts import time_chart
from raydlio.results.view import Chart
from raydlio.units import MIB


def charts(result: IoResult) -> Iterator[Chart]:
    tests = result.io.tests
    in_bytes = [test for test in tests if test.name in IN_BYTES]
    parts = [part for test in tests for part in test.parts if part.name != "list"]
    small = [test for test in tests if test.name == "randread"]
    for what, group in (("Rate", in_bytes), ("Random reads", small), ("Metadata", parts)):
        unit = "bytes" if group is in_bytes else "operations"
        yield from _curves(
            f"{what} by hosts",
            "Where a line turns flat, more hosts get no more from the storage.",
            "Hosts",
            [(test.name, test.by_hosts) for test in group],
            unit,
        )
        yield from _curves(
            f"{what} by depth",
            "Brief trials. Each test then ran at the shallowest depth that gave its best rate.",
            "Requests in flight on each rank",
            [(test.name, test.by_depth) for test in group],
            unit,
        )
        if group and group is not parts and result.intervals:
            yield _over_time(f"{what} over time", result, group, unit)


def _curves(
    title: str, caption: str, along: str, curves: Sequence[tuple[str, Sequence[Point]]], unit: str
) -> Iterator[Chart]:
    data = [
        plot.line(
            name,
            [point.count for point in points],
            plot.numbers((getattr(point, f"{unit}_per_s") for point in points), _scale(unit)),
            colour,
        )
        for (name, points), colour in zip(curves, plot.COLOURS, strict=False)
        if len(points) > 1
    ]
    if data:
        counts = sorted({point.count for _, points in curves for point in points})
        x = plot.axis(along, type="log", tickvals=counts)
        yield plot.chart(title, caption, data, x, _axis(unit), showlegend=True)


def _over_time(title: str, result: IoResult, tests: Sequence[IoTest], unit: str) -> Chart:
    data, rows = [], result.intervals.to_pylist()
    for test, colour in zip(tests, plot.COLOURS, strict=False):
        own = [row for row in rows if row["test"] == test.name]
        rates = plot.numbers((row[unit] / row["duration_s"] for row in own), _scale(unit))
        middles_s = [row["start_s"] + row["duration_s"] / 2 for row in own]
        data.append(plot.line(test.name, middles_s, rates, colour))
    caption = "A fall within a test may be a cache that has filled up. Trials are left out."
    return time_chart(result, title, caption, data, _axis(unit), showlegend=True)


def _scale(unit: str) -> int:
    return MIB if unit == "bytes" else 1


def _axis(unit: str) -> plot.Spec:
    return plot.rate_axis() if unit == "bytes" else plot.rate_axis("Operations/s")
