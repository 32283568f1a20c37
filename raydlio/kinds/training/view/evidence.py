"""The charts and tables of a run's reads and hosts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from raydlio.kinds.training.result import Result
from raydlio.metrics.latency import Latency
from raydlio.output.html import plotting as plot
from raydlio.output.html.plotting import numbers
from raydlio.results.view import Chart, Table
from raydlio.units import format_bytes, format_rate, format_seconds, three_digits

_CHARTED_HOSTS = 10
_LISTED_HOSTS = 32
_LISTED_READS = 10
_PERCENTILES = (
    ("p50_s", "p50", plot.BLUE, "circle"),
    ("p90_s", "p90", plot.GREEN, "square"),
    ("p99_s", "p99", plot.ORANGE, "diamond"),
    ("p999_s", "p99.9", plot.VIOLET, "x"),
)
_PERCENT = "{:.1f}%".format
_HOST_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "host": ("Host", str),
    "ranks": ("Ranks", "{:,}".format),
    "bytes_read": ("Read", format_bytes),
    "bytes_from_storage": ("From storage", format_bytes),
    "wait_percent": ("Waited", _PERCENT),
    "held_up_percent": ("Held up the run", _PERCENT),
    "p99_s": ("Latency p99", format_seconds),
    "cpu_percent": ("CPU", _PERCENT),
    "network_in_bytes_per_s": ("Network in", format_rate),
    "memory_available_bytes": ("Least free memory", format_bytes),
}


def evidence_charts(result: Result) -> Iterator[Chart]:
    if hosts := [row for row in _hosts(result, "p99_s") if row.get("p99_s") is not None]:
        yield _latency_by_host(hosts)
    if result.latencies:
        yield _histogram(result)


def evidence_tables(result: Result) -> Iterator[Table]:
    yield _operations_table(result)
    slowest = result.evidence.slowest_reads[:_LISTED_READS] if result.evidence else ()
    yield Table(
        "Slowest reads",
        ("Took", "At", "Size", "Rank", "Host", "File"),
        [
            (
                format_seconds(read.duration_s),
                format_seconds(read.start_s),
                format_bytes(read.bytes),
                str(read.rank),
                read.host,
                read.file,
            )
            for read in slowest
        ],
        numbers=range(4),
    )
    hosts = _hosts(result, "held_up_percent")
    yield Table(
        "Hosts",
        [name for name, _ in _HOST_COLUMNS.values()],
        [
            [
                "unknown" if row.get(key) is None else show(row[key])
                for key, (_, show) in _HOST_COLUMNS.items()
            ]
            for row in hosts[:_LISTED_HOSTS]
        ],
        numbers=range(1, len(_HOST_COLUMNS)),
        caption=f"The {_LISTED_HOSTS} of {len(hosts):,} that held up the run most."
        if len(hosts) > _LISTED_HOSTS
        else "",
    )


def _operations_table(result: Result) -> Table:
    def times(latency: Latency | None) -> str:
        return " / ".join(map(format_seconds, (latency.p50_s, latency.p99_s))) if latency else ""

    evidence = result.evidence
    named = [("All", evidence.operations)] if evidence and evidence.operations else []
    if evidence and len(evidence.endpoints) > 1:
        named += [(each.endpoint, each.operations) for each in evidence.endpoints]
    return Table(
        "Operations",
        ("Endpoint", "Operations/s", "Files/s", "Open", "First byte", "Further requests"),
        [
            (
                name,
                three_digits(each.per_s),
                three_digits(each.files_per_s),
                *map(times, (each.open, each.first_byte, each.transfer)),
            )
            for name, each in named
        ],
        numbers=range(1, 6),
        caption="Times are p50 / p99. A file's first bytes arrive with its whole first request.",
    )


def _hosts(result: Result, worst_by: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = result.host_figures.to_pylist() if result.host_figures else []
    return sorted(rows, key=lambda row: -(row.get(worst_by) or 0))


def _latency_by_host(hosts: list[dict[str, Any]]) -> Chart:
    caption = "Of single requests."
    if len(hosts) > _CHARTED_HOSTS:
        caption += f" The slowest of {len(hosts):,} hosts by p99, and the median host."
        median = hosts[len(hosts) // 2]
        hosts = [*hosts[: _CHARTED_HOSTS - 1], median | {"host": f"median: {median['host']}"}]
    data = [
        plot.line(
            name,
            numbers((row.get(key) for row in hosts), 1e-3),
            list(range(len(hosts))),
            colour,
            mode="markers",
            marker={"color": colour, "size": 10, "symbol": symbol},
        )
        for key, name, colour, symbol in _PERCENTILES
    ]
    names = plot.named_axis([row["host"] for row in hosts], range=[len(hosts) - 0.5, -0.5])
    along = _milliseconds([value for each in data for value in each["x"] if value])
    return plot.chart("Read latency by host", caption, data, along, names, hovermode="y unified")


def _histogram(result: Result) -> Chart:
    table = result.latencies
    lows_s, bucket = np.unique(table["low_s"].to_numpy(), return_inverse=True)
    reads = np.bincount(bucket, table["reads"].to_numpy())
    highs_s = np.zeros(len(lows_s))
    highs_s[bucket] = table["high_s"].to_numpy()
    x = numbers([lows_s[0], *highs_s], 1e-3)
    data = [plot.line("Reads", x, numbers([0, *(100 * reads.cumsum() / reads.sum())]), plot.BLUE)]
    caption = f"The share of all {reads.sum():,.0f} requests that took no longer."
    along = _milliseconds([value for value in x if value])
    return plot.chart("Read latency", caption, data, along, plot.percent_axis("Reads"))


def _milliseconds(values: list[float]) -> plot.Spec:
    if values and max(values) > 30 * min(values):
        powers = range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)
        ticks = [10.0**power for power in powers]
        names = [format_seconds(tick / 1e3) for tick in ticks]
        hover = {"ticksuffix": " ms", "hoverformat": plot.THREE_DIGITS}
        return plot.axis("Latency", type="log", tickvals=ticks, ticktext=names, **hover)
    return plot.axis("ms", rangemode="tozero")
