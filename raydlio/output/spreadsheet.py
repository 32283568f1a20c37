"""Results as CSV. Every file leads with the same few columns, which are enough for a chart."""

from __future__ import annotations

import csv
import io
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from raydlio.output.leads import advantage
from raydlio.output.scorecard import Cell, Row, Scorecard, headline_scores, scorecard_of_one
from raydlio.output.text import printable
from raydlio.results.figures import MAX_ACCELERATORS, STANDARD, Quantity
from raydlio.results.summary import Score, summaries_of
from raydlio.results.view import View, setting_text

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001
_LEADING = ("system", "part", "figure", "value", "low", "high", "unit", "text")
_UNITS = {
    "bytes_per_s": "bytes/s",
    "operations_per_s": "operations/s",
    "requests_per_s": "requests/s",
    "samples_per_s": "samples/s",
    "_per_s": "1/s",
    "_s": "s",
    "_percent": "%",
    "accelerators": "accelerators",
}
"""By the end of a figure's key."""


def csv_text(views: Sequence[View], part_names: Mapping[str, str] | None = None) -> str:
    """A row for each result, and below a suite's own, one for each answer to a question.

    `part_names` has the part of each run of a suite, by the run's path.
    """
    measured = (figure.quantity for view in views for figure in view.figures)
    quantities = list(dict.fromkeys((*STANDARD, *measured)))
    bounded = {MAX_ACCELERATORS, *(f.quantity for v in views for f in v.figures if not f.is_exact)}
    suites = [view for view in views if any(each.name for each in view.summaries)]
    rows = []
    for view in views:
        rows.append(_leading(view, suites, part_names or {}) | _row(view, quantities, bounded))
        rows += (
            _of_cell(_system(view), row, row.cells[0])
            | {"results_path": view.result.results_path, "kind": "figure", "label": view.label}
            for row in _answers(view)
        )
    plotted = {f.quantity for view in views for f in view.figures if f.quantity.axis}
    return _text(rows, ["ranks", *(each.key for each in quantities if each in plotted)])


def comparison_csv(card: Scorecard, names: Sequence[str]) -> str:
    """A row for each bar of the page."""
    rows: list[dict[str, Any]] = []
    for row in card.rows:
        lead = row.lead
        judged = {
            "winner": None if row.winner is None else names[row.winner],
            "verdict": row.call.verdict,
            "runner_up": names[lead.rival] if lead else None,
        }
        ratios = advantage(lead.ratio) if lead else (None, None, None)
        numbers = dict(zip(("ratio", "ratio_low", "ratio_high"), ratios, strict=True))
        rows += (_of_cell(names[cell.system], row, cell) | judged | numbers for cell in row.cells)
    return _text(rows)


def _answers(view: View) -> Iterator[Row]:
    """A suite's figures that answer a question, and its parts that did not complete."""
    for row in scorecard_of_one([each for each in view.summaries if each.name], None).rows:
        if not row.quantity or row.quantity.question:
            yield row


def _leading(view: View, suites: Sequence[View], part_names: Mapping[str, str]) -> dict[str, Any]:
    """A result's first headline figure. Within a suite, only the runs of a part that has no rows
    of its own have one, so that a chart of these columns counts nothing twice."""
    path, part = view.result.results_path, ""
    for suite in suites:
        if f"{path}/".startswith(f"{suite.result.results_path}/"):
            part = part_names.get(path, "")
            if not part or any(row.part_name == part for row in _answers(suite)):
                return {"system": _system(suite)}
    summary = summaries_of(view)[0]
    part = part or summary.series or summary.title
    first = next(iter(headline_scores(summary.scores)), None)
    return {"system": _system(view), "part": part} | (_of_score(first) if first else {})


def _system(view: View) -> str:
    return view.label or view.place or view.name


def _of_cell(system: str, row: Row, cell: Cell) -> dict[str, Any]:
    score, quantity = cell.score, row.quantity
    return {
        "system": system,
        "part": row.part_name,
        "figure": quantity and quantity.key,
        "text": cell.text,
        **(_of_score(score) if score else {}),
        "question": quantity and quantity.question,
        "better": quantity and quantity.better,
        "subject": score and score.subject,
        "projected": score and score.projected,
        "doubts": ", ".join(cell.doubts),
        "status": cell.summary and cell.summary.status,
    }


def _of_score(score: Score) -> dict[str, Any]:
    return {
        "figure": score.key,
        "value": None if score.bound == "fewer than" else score.mean,
        "low": score.range[0],
        "high": score.range[1],
        "unit": next((unit for end, unit in _UNITS.items() if score.key.endswith(end)), None),
        "text": score.text(),
    }


def _text(rows: Sequence[dict[str, Any]], early: Iterable[str] = ()) -> str:
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = list(dict.fromkeys((*_LEADING, *(key for key in early if key in keys), *keys)))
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
