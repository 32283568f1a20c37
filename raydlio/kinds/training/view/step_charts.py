"""The charts that are drawn from a run's steps and epochs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from raydlio.kinds.training.figures import DlioFigures, rows_of
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.view import binning
from raydlio.kinds.training.view.binning import Bins, ratio
from raydlio.output.html import plotting as plot
from raydlio.output.html.plotting import numbers
from raydlio.output.html.time_charts import time_chart
from raydlio.results.view import Chart
from raydlio.units import MIB

if TYPE_CHECKING:
    import pyarrow as pa

_PARTS = {
    "compute_s": ("Compute", plot.BLUE),
    "wait_s": ("Waiting for data", plot.ORANGE),
    "barrier_s": ("Waiting for other ranks", plot.VIOLET),
    "checkpoint_s": ("Checkpoint", plot.GREEN),
}


def training_charts(result: Result) -> Iterator[Chart]:
    if not (steps := training_steps(result.all_step_rows())):
        yield from epoch_charts(result.train)
        return
    hosts = [host.name for host in result.plan.hosts for _ in range(host.ranks)]
    bins = binning.by_time(steps, len(hosts))
    x = numbers(bins.centres)
    span = numbers(bins.edges[[0, -1]])
    au = 100 * ratio(bins.totals["compute_s"].sum(0), bins.measured_s.sum(0))
    bar = result.train.au_bar_percent
    yield time_chart(
        result,
        "AU over time",
        "The accelerator utilization (AU) of all training steps, also an epoch's first, which the "
        "overall AU may leave out.",
        [plot.line("AU", x, numbers(au), plot.BLUE), plot.level(f"Bar, {bar:g}%", span, bar)],
        plot.percent_axis("AU"),
        since=result.first_step_at,
    )
    if result.train.bytes_read:
        rates = numbers(_read_rates(result, bins), MIB)
        data = [plot.line("Read", x, rates, plot.BLUE)]
        if needed := result.plan.required_bytes_per_s:
            data.append(plot.level("Needed for an AU of 100%", span, needed / MIB))
        caption = "The bytes that all ranks really read."
        yield time_chart(
            result,
            "Throughput over time",
            caption,
            data,
            plot.rate_axis(),
            since=result.first_step_at,
        )
    yield step_split(binning.by_step(steps, len(hosts)), " They meet at the barrier.")
    yield heat_map(bins, hosts, result)


def epoch_charts(figures: DlioFigures) -> Iterator[Chart]:
    if not (epochs := figures.epochs):
        return
    x, along = [epoch.epoch for epoch in epochs], plot.counting_axis("Epoch", len(epochs))
    data = [plot.line("AU", x, numbers(epoch.au_percent for epoch in epochs), plot.BLUE)]
    if (bar := figures.au_bar_percent) is not None:
        data.append(plot.level(f"Bar, {bar:g}%", [x[0] - 0.5, x[-1] + 0.5], bar))
    caption = "The accelerator utilization (AU), as a mean over the ranks."
    yield plot.chart("AU by epoch", caption, data, along, plot.percent_axis("AU"))
    data = [plot.line("Samples/s", x, numbers(epoch.samples_per_s for epoch in epochs), plot.BLUE)]
    rates = plot.rate_axis("Samples/s")
    yield plot.chart("Throughput by epoch", "Of all ranks together.", data, along, rates)


def training_steps(steps: pa.Table | None) -> pa.Table | None:
    return steps and rows_of(steps, "train")


def _read_rates(result: Result, bins: Bins) -> binning.Floats:
    """The timeline records when bytes arrived more exactly than the steps do. But it ends with the
    last whole epoch, and is too coarse for a very short run."""
    running_s = (bins.measured_s + bins.totals["checkpoint_s"]).mean(0)
    timeline = result.timeline if result.status == "completed" else None
    if timeline and timeline["duration_s"][0].as_py() <= 4 * bins.width:
        return ratio(binning.bytes_read(timeline, bins), (running_s > 0) * bins.width)
    return ratio(bins.totals["bytes_read"].sum(0), running_s)


def step_split(bins: Bins, remark: str) -> Chart:
    steps, x = bins.totals["steps"].sum(0), numbers(bins.centres)
    data = [
        plot.bars(name, x, numbers(ratio(bins.totals[part].sum(0), steps), 1e-3), colour)
        for part, (name, colour) in _PARTS.items()
        if part in bins.totals and bins.totals[part].any()
    ]
    over = f" and {bins.width:,.0f} steps" if bins.width > 1 else ""
    return plot.chart(
        "Where each step's time went",
        f"A bar is the mean over the ranks{over}.{remark}",
        data,
        plot.counting_axis("Step", bins.edges[-1]),
        plot.axis("ms"),
        barmode="stack",
        bargap=0.12 if len(x) <= 60 else 0,
        showlegend=True,
    )


def heat_map(bins: Bins, hosts: Sequence[str], timed: Result | None = None) -> Chart:
    """Along the time of a `timed` result, and otherwise along the steps."""
    group, rows = binning.worst_rows(100 * ratio(bins.totals["wait_s"], bins.measured_s))
    firsts = range(0, len(hosts), group)
    # A tick where a host begins, or on as many of those as stay readable.
    begins = [rank for rank in range(len(hosts)) if not rank or hosts[rank] != hosts[rank - 1]]
    ticks = begins[:: -(-len(begins) // 8)] if len(hosts) > 8 else list(firsts)
    heat = {
        "type": "heatmap",
        "x": numbers(bins.edges),
        "y": [rank - 0.5 for rank in range(0, len(hosts) + group, group)],
        "z": [
            [None if np.isnan(share) else round(share) for share in row] for row in rows.tolist()
        ],
        "zmin": 0,
        "zmax": 100,
        "ygap": 1 if len(rows) <= 32 else 0,
        "colorscale": [[0, "var(--cold)"], [0.4, "var(--warm)"], [1, "var(--hot)"]],
        "colorbar": {"thickness": 10, "outlinewidth": 0, "ticksuffix": "%"},
        "hoverongaps": False,
        "hovertemplate": f"{'near ' * (group > 1)}rank %{{y:.0f}}: %{{z}}%<extra></extra>",
    }
    names = [f"{plot.label(hosts[rank])} · {rank}" for rank in ticks]
    rows_are = f" A row is the worst of {group} ranks." if group > 1 else ""
    title = "Which ranks waited for data"
    caption = f"The share of each rank's time, by host and rank.{rows_are}"
    down = {"tickvals": ticks, "ticktext": names, "autorange": "reversed", "showgrid": False}
    if timed:
        return time_chart(
            timed, title, caption, [heat], down, since=timed.first_step_at, hovermode="closest"
        )
    along = plot.axis("Step", showgrid=False)
    return plot.chart(title, caption, [heat], along, down, hovermode="closest")
