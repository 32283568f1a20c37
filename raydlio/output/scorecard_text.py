"""A scorecard as terminal text."""

from __future__ import annotations

from collections.abc import Iterator

from raydlio.output.plain_words import label_of
from raydlio.output.scorecard import Cell, Row, Scorecard
from raydlio.output.text import table


def rows_text(card: Scorecard) -> str:
    """A line for each figure, and a column for each system."""
    lines: list[tuple[str, ...]] = []
    for group in card.groups:
        is_first = not lines
        lines.append((group.title, *(name * is_first for name in card.short_names), ""))
        for row in group.rows:
            cells = (", ".join([cell.text, *_marks(cell)]) for cell in row.cells)
            call = row.call.verdict + f" ({row.call.sure})" * bool(row.call.sure)
            is_unnamed = row.quantity and row.label == row.part_name
            what = f": {label_of(row.quantity)}" if is_unnamed and row.quantity else ""
            lines.append((f"  {row.label}{what}", *cells, call.strip()))
    return table(lines)


def part_lines(card: Scorecard) -> Iterator[tuple[str, str]]:
    """Of one system: each part's name, and its figures with their ranges."""
    parts: dict[int, list[Row]] = {}
    for row in sorted(card.rows, key=lambda row: row.part):
        parts.setdefault(row.part, []).append(row)
    for rows in parts.values():
        cells = [row.cells[0] for row in rows]
        first, scores = cells[0], [cell.score for cell in cells if cell.score]
        if not scores and first.summary:
            cause = first.summary.answer.partition("\n")[0]
            is_failed = first.summary.status == "failed"
            yield rows[0].part_name, f"FAILED: {cause}" if is_failed else cause
            continue
        figures = "; ".join(
            f"{label_of(score.quantity)}{':' * (not score.mean)} {score.text_with_range()}"
            for score in scores
        )
        marks = [*(score.subject for score in scores), *(m for c in cells for m in _marks(c))]
        said = ", ".join(dict.fromkeys(filter(None, marks)))
        yield rows[0].part_name, figures + f" [{said}]" * bool(said)


def _marks(cell: Cell) -> list[str]:
    is_projected = bool(cell.score and cell.score.projected)
    return ["projected"] * is_projected + [doubt.upper() for doubt in cell.doubts]
