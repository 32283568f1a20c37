"""A scorecard as terminal text."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from raydlio.output.plain_words import in_sentence, label_of
from raydlio.output.scorecard import Cell, Row, Scorecard
from raydlio.output.text import table


def rows_text(card: Scorecard) -> str:
    """A line for each figure, and a column for each system."""
    cells = [("", *card.short_names, ""), *map(_cells, card.rows)]
    head, *lines = table([[c.replace("\n", " ") for c in row] for row in cells], "  ").split("\n")
    text, rest = [head] * (len(card.names) > 1), iter(lines)
    for group in card.groups:
        subjects = dict.fromkeys(
            cell.score.subject for row in group.rows for cell in row.cells if cell.score
        )
        about = "; ".join(filter(None, (in_sentence(group.measure), *subjects)))
        text += [group.title + f": {about}" * bool(about), *islice(rest, len(group.rows))]
    return "\n".join(text)


def _cells(row: Row) -> tuple[str, ...]:
    sure = row.call.span or row.call.sure
    call = f"{row.call.verdict} ({sure})" if row.call.verdict and sure else row.call.verdict or sure
    figures = (", ".join([cell.text, *map(str.upper, cell.doubts)]) for cell in row.cells)
    return row.label + ", projected" * row.is_projected, *figures, call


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
