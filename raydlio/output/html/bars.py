"""The lengths of a scorecard's bars. Longer is always better, so a time is drawn as a speed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from raydlio.output.scorecard import Cell, Group, Row
from raydlio.results.figures import MAX_ACCELERATORS
from raydlio.results.summary import Score

_BEST_SHARE = 0.72  # Of the track, which leaves room for the range of a single run.


class Bar(NamedTuple):
    """In percent of the track."""

    length: float
    low: float
    high: float
    is_open: bool
    """Whether the range goes on past the track's end."""


def bar_of(group: Group, row: Row, cell: Cell) -> Bar | None:
    if not (score := cell.score) or score.mean <= 0:
        return None
    full = max(_merit(each, each.mean) for each in _rivals(group, row) if each.mean > 0)
    if score.quantity is MAX_ACCELERATORS and len(row.cells) == 1:
        full = max(full, 1)  # A share of one accelerator must not look like plenty.
    is_share = score.quantity.better == "higher" and math.isfinite(score.quantity.most)
    full = score.quantity.most if is_share else full / _BEST_SHARE
    least, most = score.range
    low, high = sorted((_merit(score, least or 0), _merit(score, most or math.inf)))
    ends = (round(100 * min(1, each / full), 1) for each in (_merit(score, score.mean), low, high))
    bar = Bar(next(ends), next(ends), next(ends), is_open=high > full * 1.001)
    return (
        bar._replace(length=0) if score.bound == "fewer than" else bar
    )  # None of it is shown to hold.


def _merit(score: Score, value: float) -> float:
    if score.quantity.better != "lower":
        return value
    return 1 / value if value else math.inf


def _rivals(group: Group, row: Row) -> Iterator[Score]:
    """What shares a scale: the systems of a row, or one system's figures of the same unit."""
    for other in group.rows if len(row.cells) == 1 else [row]:
        a, b = row.quantity, other.quantity
        if a and b and (a.show, a.better) == (b.show, b.better):
            yield from (cell.score for cell in other.cells if cell.score)
