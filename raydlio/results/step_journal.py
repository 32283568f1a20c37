"""The step records of a run under way, as small files that outlive a driver that is killed.

A part holds float64 rows: the rank, and then the columns of a step record.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from raydlio.metrics.records import COLUMNS, steps_table
from raydlio.results.files import Saved

if TYPE_CHECKING:
    import pyarrow as pa


def part_name(number: int) -> str:
    return f"unfinished-steps-{number:05}.bin"


def encode(rows_by_rank: Iterable[bytes | bytearray]) -> bytes:
    blocks = list(rows_by_rank)
    rows = np.frombuffer(b"".join(blocks)).reshape(-1, len(COLUMNS))
    ranks = np.repeat(np.arange(len(blocks)), [len(b) // (8 * len(COLUMNS)) for b in blocks])
    return np.column_stack([ranks, rows]).tobytes()


def read_steps(saved: Saved) -> pa.Table:
    by_rank: dict[int, bytearray] = defaultdict(bytearray)
    for name in map(part_name, itertools.count()):
        if (content := saved.read(name)) is None:
            break
        width = len(COLUMNS) + 1
        rows = np.frombuffer(content, count=len(content) // (8 * width) * width).reshape(-1, width)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        for own in np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1) if len(rows) else ():
            by_rank[int(own[0, 0])] += own[:, 1:].tobytes()
    return steps_table([by_rank[rank] for rank in range(max(by_rank, default=-1) + 1)])
