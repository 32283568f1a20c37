"""How a mix is shown."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle

from raydlio.output.html import plotting as plot
from raydlio.output.html.time_charts import time_chart
from raydlio.output.plain_words import AU_IN_FULL
from raydlio.output.text import table
from raydlio.results.figures import AU, Figure, Quantity
from raydlio.results.kinds import Kind
from raydlio.results.view import Chart, Table, Verdict, View
from raydlio.studies.mix.result import Mix
from raydlio.units import format_seconds

_HEAD = ("Job", "Overlap", "Figure", "Alone", "Together", "Worse by")
_NOTICEABLE_PERCENT = 5.0
_KEPT_NOISE = 0.3  # It is the ratio of two runs.


def view(result: Mix) -> View:
    rows = [
        (job.name, format_seconds(job.overlap_s), *shown, _percent(job.lost_percent.get(key)))
        for job in result.jobs
        for key, shown in job.shown.items()
    ]
    verdict = _verdict(result)
    caption = "Together covers only the time in which another job ran too."
    if any(AU.key in job.shown for job in result.jobs):
        caption += (
            " Accelerator utilization (AU) here weighs every step by its time, alone and together. "
            "A run's own AU is DLIO's mean of its epochs, so the two can differ."
        )
    return View(
        result=result,
        title=f"mix of {', '.join(job.name for job in result.jobs)}",
        verdict=verdict,
        figures=[
            Figure(
                Quantity(
                    f"{job.name}.{key}_kept_percent",
                    f"{job.name}: {job.shown[key][0]} kept",
                    "{:.1f}%".format,
                    noise=_KEPT_NOISE,
                ),
                _kept(job.alone[key], job.together[key], lost),
            )
            for job in result.jobs
            for key, lost in job.lost_percent.items()
        ],
        settings={"file": result.file}
        | {f"{job.name}.start_s": job.start_s for job in result.jobs},
        preface=f"{table([tuple(map(str.upper, _HEAD)), *rows], '  ')}\n" if rows else "",
        footer=[("Note", caption)] if rows else [],
        tiles=(),
        charts=_charts(result),
        tables=[Table("Alone and together", _HEAD, rows, (1, 3, 4, 5), caption)],
        parts=[p for job in result.jobs for p in (job.alone_path, job.together_path) if p],
    )


MIX = Kind("mix", Mix, view)


def _kept(alone: float, together: float, lost_percent: float) -> float:
    """100% if nothing was lost, whichever direction is better."""
    low, high = sorted((alone, together))
    return 100 * (low / high if lost_percent >= 0 or not low else high / low)


def _in_full(label: str) -> str:
    return AU_IN_FULL if label == AU.label else label


def _percent(lost: float | None) -> str:
    return "" if lost is None else f"{lost:+.1f}%"


def _verdict(result: Mix) -> Verdict:
    losses = [
        (lost, job, key)
        for job in result.jobs
        for key, lost in job.lost_percent.items()
        # A loader reads ahead in bursts, so over a short overlap only AU shows a true loss.
        if key == AU.key or AU.key not in job.lost_percent
    ]
    if not any(job.overlap_s for job in result.jobs):
        return Verdict("plain", "The jobs did not overlap.")
    if losses and (worst := max(losses, key=lambda each: each[0]))[0] >= _NOTICEABLE_PERCENT:
        _, job, key = worst
        label, alone, together = job.shown[key]
        return Verdict(
            "poor", f"{job.name} lost most: {_in_full(label)} went from {alone} to {together}."
        )
    if unknown := ", ".join(job.name for job in result.jobs if not job.lost_percent):
        return Verdict("plain", f"Not shown: {unknown} finished nothing beside the others.")
    return Verdict("plain", f"No job lost more than {_NOTICEABLE_PERCENT:g}% beside the others.")


def _charts(result: Mix) -> Iterator[Chart]:
    """One for each unit, all along the same time."""
    rows = result.timeline.to_pylist() if result.timeline else []
    width_s = rows[0]["duration_s"] if rows else 0
    starts = [
        n * width_s
        for n in range(round(max((r["start_s"] for r in rows), default=0) / (width_s or 1)) + 1)
    ]
    colours = dict(zip((job.name for job in result.jobs), cycle(plot.COLOURS)))
    for unit in dict.fromkeys(row["unit"] for row in rows):
        curves: dict[tuple[str, str], dict[int, float]] = {}
        for row in (row for row in rows if row["unit"] == unit):
            curves.setdefault((row["job"], row["label"]), {})[round(row["start_s"] / width_s)] = (
                row["value"]
            )
        x = plot.numbers(start + width_s / 2 for start in starts)
        dashes = {job: cycle(("solid", "dot", "dash")) for job in colours}
        data = [
            plot.line(
                plot.label(f"{job}: {label}"),
                x,
                plot.numbers(map(values.get, range(len(x)))),
                colours[job],
                mode="lines+markers",
                line={"color": colours[job], "dash": next(dashes[job])},
            )
            for (job, label), values in curves.items()
        ]
        title = ", ".join(dict.fromkeys(_in_full(label) for _, label in curves))
        yield time_chart(
            result,
            title,
            "While the jobs ran together.",
            data,
            plot.rate_axis(unit),
            showlegend=True,
        )
