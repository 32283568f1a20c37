"""Results as CSV: a row for each, with its figures and then its settings."""

from __future__ import annotations

import csv
import io
from collections.abc import Container, Sequence
from typing import Any

from raydlio.output.text import printable
from raydlio.results.figures import MAX_ACCELERATORS, STANDARD, Quantity
from raydlio.results.view import View, setting_text

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def csv_text(views: Sequence[View]) -> str:
    measured = (figure.quantity for view in views for figure in view.figures)
    quantities = list(dict.fromkeys((*STANDARD, *measured)))
    bounded = {MAX_ACCELERATORS, *(f.quantity for v in views for f in v.figures if not f.is_exact)}
    rows = [_row(view, quantities, bounded) for view in views]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    # Unquoted, the text after a semicolon would begin a cell where that is the separator.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(key)) for key in columns] for row in rows)
    return text.getvalue()


def _row(
    view: View, quantities: Sequence[Quantity], bounded: Container[Quantity]
) -> dict[str, Any]:
    result, found = view.result, view.figure_by_key
    row: dict[str, Any] = {
        "results_path": result.results_path,
        "kind": result.kind,
        "status": result.status,
        "started_at": result.started_at,
    }
    for quantity in quantities:
        figure = found.get(quantity.key)
        row[quantity.key] = figure.value if figure and figure.bound != "fewer than" else None
        if quantity in bounded:
            row[f"{quantity.key}_bound"] = figure.text() if figure and not figure.is_exact else None
        if quantity.better and quantity is not MAX_ACCELERATORS:
            row[f"{quantity.key}_stdev"] = figure.stdev if figure else None
    row["bottleneck"] = view.bottleneck
    row["warnings"] = " ".join(warning.code for warning in result.warnings)
    row["error"] = result.error.message if result.error else None
    row["limited_by"] = view.limited_by
    row["label"] = view.label
    return row | {f"meta.{key}": value for key, value in view.meta.items()} | dict(view.settings)


def _cell(value: Any) -> float | str | None:
    if value is None or type(value) in (int, float):
        number: float | None = value
        return number
    text = printable(setting_text(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
