"""Several results side by side: a page's overview, and charts of their headline figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from raydlio.output.html import plotting as plot
from raydlio.output.html.page import Section, started
from raydlio.output.plain_words import caveat_text, limit_text, setting_shown
from raydlio.output.terminal import status_text
from raydlio.results.figures import (
    AU,
    BUSY,
    PERCENT,
    READ_RATE,
    STANDARD,
    THROUGHPUT,
    Quantity,
)
from raydlio.results.view import Chart, Table, Tone, Verdict, View, setting_text
from raydlio.units import counted

_UNLISTED_SETTINGS = ("hosts", "ranks", "output.folder", "model.name")
_LISTED_SETTINGS = 6


def overview_section(views: Sequence[View]) -> Section:
    points = _points(views)
    quantities = headline_quantities(points)
    rows = [
        (
            point.name,
            view.title,
            status_text(view.result.status),
            *(_cell(view, quantity) for quantity in quantities),
            limit_text(view.limited_by, *filter(None, [view.bottleneck])),
            " ".join(f"{caveat_text(warning)}." for warning in view.result.warnings),
            started(view),
        )
        for view, point in zip(views, points, strict=True)
    ]
    labels = [quantity.label for quantity in quantities]
    head = ("", "Result", "Status", *labels, "Limit", "Warnings", "Started")
    runs = [p for p, view in zip(points, views, strict=True) if p.ranks and not view.limited_by]
    bars = {view.au_bar_percent for view in views} - {None}
    return Section(
        title=counted(len(views), "result"),
        verdict=_verdict(views),
        charts=list(scaling_charts(runs, bars.pop() if len(bars) == 1 else None, "Result")),
        tables=[Table("Results", head, rows, range(3, 3 + len(labels))), _differences(views)],
    )


def _cell(view: View, quantity: Quantity) -> str:
    figure = view.figure_by_key.get(quantity.key)
    return figure.qualified(quantity.show(figure.value)) if figure else ""


def _points(views: Sequence[View]) -> list[Point]:
    """Where one size was run in two places, those are rivals, and each gets a curve."""
    sizes = Counter(size for size, _ in {((v.series, v.ranks), v.place) for v in views})
    rivals = {series for (series, _), count in sizes.items() if count > 1}
    return [
        Point(
            (view.series or view.result.kind) + (f" {view.place}" if view.series in rivals else ""),
            view.ranks or 0,
            str(number),
            {figure.quantity: figure.value for figure in view.figures},
        )
        for number, view in enumerate(views, 1)
    ]


def _verdict(views: Sequence[View]) -> Verdict:
    tones = Counter(view.verdict.tone for view in views)
    parts = {
        "completed": len(views) - tones["broken"],
        "below the bar": tones["poor"],
        "with warnings": sum(bool(view.result.warnings) for view in views),
        "failed or interrupted": tones["broken"],
    }
    worst_first: tuple[Tone, ...] = ("broken", "poor", "plain", "good")
    tone = next(tone for tone in worst_first if tones[tone])
    return Verdict(tone, ", ".join(f"{count:,} {what}" for what, count in parts.items() if count))


def _differences(views: Sequence[View]) -> Table:
    chosen = [{key: setting_shown(key, v) for key, v in view.settings.items()} for view in views]
    keys = [
        key
        for key in dict.fromkeys(key for each in chosen for key in each)
        if key not in _UNLISTED_SETTINGS
        and len({setting_text(v.settings[key]) for v in views if key in v.settings}) > 1
    ]
    shown = keys[:_LISTED_SETTINGS]
    rows = [(str(n), *(each.get(key, "") for key in shown)) for n, each in enumerate(chosen, 1)]
    caption = f"{len(shown)} of {len(keys)}; --csv has all." if keys != shown else ""
    return Table("Settings that differ", ("", *shown), rows if keys else [], caption=caption)


class Point(NamedTuple):
    series: str
    ranks: int
    name: str
    figures: dict[Quantity, float]


def headline_quantities(points: Iterable[Point]) -> list[Quantity]:
    """DLIO's throughput is a headline only for a result that lacks the bytes really read."""
    found = [
        quantity
        for point in points
        for quantity in point.figures
        if quantity.axis and not (quantity is THROUGHPUT and READ_RATE in point.figures)
    ]
    order = dict.fromkeys((*STANDARD, *found))
    return [quantity for quantity in order if quantity in found]


def scaling_charts(
    points: Sequence[Point], au_bar_percent: float | None, named_by: str | None
) -> Iterator[Chart]:
    """Curves if the number of accelerators varies or the points have no names, and else bars."""
    for quantity in headline_quantities(points):
        assert quantity.axis
        shown = [point for point in points if quantity in point.figures]
        name, (unit_name, unit) = quantity.label, quantity.axis
        sizes, series = {(p.series, p.ranks) for p in shown}, {p.series for p in shown}
        curve = not named_by or len(sizes) > len(series)
        if curve:
            data = list(_curves(shown, quantity, unit))
            most = max(point.ranks for point in shown)
            along = plot.counting_axis("Accelerators", most, rangemode="tozero")
            span = [0.0, most]
        else:
            values = plot.numbers((point.figures[quantity] for point in shown), unit)
            data = [plot.bars(name, list(range(len(shown))), values, plot.BLUE)]
            along = plot.named_axis([point.name for point in shown])
            along |= plot.axis(plot.label(named_by or ""))
            span = [-0.5, len(shown) - 0.5]
        if quantity in (AU, BUSY) and au_bar_percent is not None:
            data.append(plot.level(f"Bar, {au_bar_percent:g}%", span, au_bar_percent))
        title = f"{name} by accelerators" if curve else name
        caption = "A point for each completed run." if curve else "A bar for each completed run."
        up = plot.percent_axis(name) if quantity.axis == PERCENT else plot.rate_axis(unit_name)
        yield plot.chart(title, caption, data, along, up)


def _curves(points: Sequence[Point], quantity: Quantity, unit: float) -> Iterator[plot.Spec]:
    for series, colour in zip(dict.fromkeys(point.series for point in points), cycle(plot.COLOURS)):
        own = sorted((point for point in points if point.series == series), key=lambda p: p.ranks)
        values = plot.numbers((point.figures[quantity] for point in own), unit)
        x = [point.ranks for point in own]
        yield plot.line(plot.label(series), x, values, colour, mode="lines+markers")
