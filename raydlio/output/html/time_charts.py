"""Charts along a result's time. They show the time of day, mark incidents, and share their zoom."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, Protocol

from raydlio.output.html import plotting as plot
from raydlio.output.html.plotting import Spec
from raydlio.results.incidents import Incident, Outage, Slowdown
from raydlio.results.view import Chart
from raydlio.units import format_seconds

_MOST_MARKS = 60
_MOST_LABELS = 4
_LABEL_PIXELS = 18
_STYLES = {
    "Outage": ("var(--broken)", "solid"),
    "Slowdown": ("var(--poor)", "dash"),
    "Clients paused": (plot.GREY, "dot"),
}
_TICKS = [  # By the milliseconds between two of them.
    {"dtickrange": [None, 999], "value": "%H:%M:%S.%L"},
    {"dtickrange": [999, 59_999], "value": "%H:%M:%S"},
    {"dtickrange": [59_999, 6 * 3_600_000], "value": "%H:%M"},
    {"dtickrange": [6 * 3_600_000, None], "value": "%b %d<br>%H:%M"},
]


class Timed(Protocol):
    """A run, or a mix."""

    @property
    def results_path(self) -> str: ...
    @property
    def timed_from(self) -> str | None: ...
    @property
    def outages(self) -> Sequence[Outage]: ...
    @property
    def slowdowns(self) -> Sequence[Slowdown]: ...


def time_chart(
    result: Timed,
    title: str,
    caption: str,
    data: list[Spec],
    y: Spec,
    *,
    since: str | None = None,
    **layout: Any,
) -> Chart:
    """Each trace's `x` is in seconds since the ISO time `since`, by default `timed_from`.

    A result that knows neither shows those seconds.
    """
    # report.js gives all charts with one `clock` the same range.
    layout["meta"] = {"clock": zlib.crc32(ascii(result.results_path).encode())}
    if not (since := since or result.timed_from):
        along = plot.axis("Seconds since the timing began", hoverformat=".2f")
        return plot.chart(title, caption, data, along, y, **layout)
    began = datetime.fromisoformat(since)
    data = [trace | {"x": _times_of_day(began, trace["x"])} for trace in data]
    along = plot.axis(
        f"Time of day ({f'{began:%Y-%m-%d %Z}'.strip()})",
        type="date",
        tickformatstops=_TICKS,
        tickangle=0,
        nticks=5,
        hoverformat="%H:%M:%S.%L",
    )
    incidents = sorted((*result.outages, *result.slowdowns), key=lambda each: -each.duration_s)
    if len(incidents) > _MOST_LABELS:
        caption += " Solid frames are outages, and dashed ones slowdowns. The longest are labelled."
    spans = [(each, _span(began, each)) for each in incidents[:_MOST_MARKS]]
    layout["shapes"] = [shape for each in spans for shape in _band(*each)]
    drawn = sorted(at for trace in data for at in trace["x"] if at)
    middle = drawn[len(drawn) // 2] if drawn else ""
    labelled = enumerate(spans[:_MOST_LABELS])
    layout["annotations"] = [_label(*each, row, middle) for row, each in labelled]
    return plot.chart(title, caption, data, along, y, **layout)


def seconds_in(result: Timed, unix_s: float) -> float:
    """A moment by the clock, for the `x` of a result that has `timed_from`."""
    assert result.timed_from
    return unix_s - datetime.fromisoformat(result.timed_from).timestamp()


def _times_of_day(began: datetime, seconds: Iterable[float | None]) -> list[str | None]:
    """In the result's own zone. plotly would show a number in that of the reader."""
    wall = began.replace(tzinfo=None)
    return [
        None if s is None else (wall + timedelta(seconds=s)).isoformat(" ", "microseconds")[:-2]
        for s in seconds
    ]


def _span(began: datetime, incident: Incident) -> list[str | None]:
    start_s = incident.since(began).start_s
    return _times_of_day(began, (start_s, start_s + incident.duration_s))


def _name(incident: Incident) -> str:
    if isinstance(incident, Outage):
        return "Clients paused" if incident.clients_paused else "Outage"
    return "Slowdown"


def _band(incident: Incident, span: Sequence[str | None]) -> list[Spec]:
    colour, dash = _STYLES[_name(incident)]
    place = {"type": "rect", "x0": span[0], "x1": span[1], "yref": "paper", "y0": 0, "y1": 1}
    return [
        place | {"fillcolor": colour, "opacity": 0.12, "line": {"width": 0}},
        place | {"line": {"color": colour, "width": 1.5, "dash": dash}},
    ]


def _label(incident: Incident, span: Sequence[str | None], row: int, middle: str) -> Spec:
    """Each has a row of its own, and runs towards the chart's middle, so that all of it shows."""
    is_early = (span[0] or "") <= middle
    return {
        "text": f"{_name(incident)}, {format_seconds(incident.duration_s)}",
        "x": span[0] if is_early else span[1],
        "xanchor": "left" if is_early else "right",
        "yref": "paper",
        "y": 1,
        "yanchor": "top",
        "yshift": -2 - row * _LABEL_PIXELS,
        "showarrow": False,
        "bgcolor": "var(--card)",
        "bordercolor": _STYLES[_name(incident)][0],
        "borderpad": 0,
        "font": {"color": "var(--ink)", "size": 11},
    }
