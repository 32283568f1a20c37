"""Figures for plotly.js, as plain data. Colours are variables of the style sheet."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

from raydlio.output.text import printable
from raydlio.results.view import Chart
from raydlio.units import RATE_UNITS, TIME_UNITS, fitting_unit

Spec = dict[str, Any]

COLOURS = tuple(f"var(--{name})" for name in ("compute", "wait", "checkpoint", "barrier", "muted"))
BLUE, ORANGE, GREEN, VIOLET, GREY = COLOURS
_LONGEST_LABEL = 32
_MOST_TICKS = 16
THREE_DIGITS = ",.3~r"


def label(text: str) -> str:
    """A user's text, safe from plotly's own markup and short enough for an axis."""
    text = printable(text)
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL // 2]}…{text[1 - _LONGEST_LABEL // 2 :]}"
    return html.escape(text, quote=False)


def numbers(values: Iterable[float | None], unit: float = 1) -> list[float | None]:
    """Six digits keep the page small. JSON has no NaN, so a gap is None."""
    return [
        None if value is None or math.isnan(value) else float(f"{value / unit:.6g}")
        for value in values
    ]


def line(name: str, x: Sequence[Any], y: Sequence[Any], colour: str, **more: Any) -> Spec:
    mode = "lines" if len(x) > 24 else "lines+markers"
    style = {"line": {"color": colour, "width": 2}, "marker": {"color": colour, "size": 6}}
    return {"type": "scatter", "name": name, "x": x, "y": y, "mode": mode} | style | more


def bars(name: str, x: Sequence[Any], y: Sequence[Any], colour: Any, **more: Any) -> Spec:
    return {"type": "bar", "name": name, "x": x, "y": y, "marker": {"color": colour}} | more


def level(name: str, x: Sequence[Any], y: float) -> Spec:
    """A dashed reference line."""
    style = {"color": GREY, "width": 1.5, "dash": "dash"}
    return line(name, [x[0], x[-1]], [y, y], GREY, mode="lines", line=style, hoverinfo="skip")


def axis(title: str, **more: Any) -> Spec:
    return {"title": {"text": title}} | more


def counting_axis(title: str, most: float, **more: Any) -> Spec:
    """Without ticks between whole numbers."""
    return axis(title, **({"dtick": 1} if most <= 8 else {}), **more)


def named_axis(names: Sequence[str], **more: Any) -> Spec:
    """For values at 0, 1, ... Categories would merge two names that are shortened alike."""
    ticks = list(range(0, len(names), -(-len(names) // _MOST_TICKS)))
    return {"tickvals": ticks, "ticktext": [label(names[tick]) for tick in ticks]} | more


def percent_axis(title: str) -> Spec:
    return axis(title, range=[0, 103], ticksuffix="%", hoverformat=".1f")


def rate_axis(unit: str = "MiB/s") -> Spec:
    return axis(
        unit,
        rangemode="tozero",
        exponentformat="none",
        separatethousands=True,
        hoverformat=THREE_DIGITS,
    )


def chart(title: str, caption: str, data: list[Spec], x: Spec, y: Spec, **layout: Any) -> Chart:
    """An axis whose title is a unit of a rate or a time gets the unit that fits its values."""
    data, x = _in_fitting_unit(data, x, "x")
    data, y = _in_fitting_unit(data, y, "y")
    usual = {"xaxis": x, "yaxis": y, "showlegend": len(data) > 1, "hovermode": "x unified"}
    return Chart(title, caption, {"data": data, "layout": usual | layout})


def _in_fitting_unit(data: list[Spec], along: Spec, letter: str) -> tuple[list[Spec], Spec]:
    unit = along.get("title", {}).get("text")
    units = next((each for each in (RATE_UNITS, TIME_UNITS) if unit in each), None)
    if not units or not (most := max((v or 0 for t in data for v in t[letter]), default=0)):
        return data, along
    fitting = fitting_unit(most * units[unit], units)
    size = units[fitting] / units[unit]
    data = [trace | {letter: numbers(trace[letter], size)} for trace in data]
    return data, along | axis("seconds" if fitting == "s" else fitting, hoverformat=THREE_DIGITS)
