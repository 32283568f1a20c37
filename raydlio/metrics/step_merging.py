"""Keeps the number of step records bounded, and every sum of them exact.

A rank divides an epoch into blocks. Of each block it keeps the first step, which all ranks have in
common, and the step that waited longest for data. The steps between those become one row each, with
their durations, samples and bytes added up. Such a row bears the number of its last step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]

_ROWS_A_BLOCK = 4
_STEP, _WAIT, _CHECKPOINT = 2, 4, 7  # Places in a row: see `records.COLUMNS`.


def block_steps(records: int, limit: int) -> int:
    """The block size that brings `records` rows within the limit. 1 merges nothing."""
    return math.ceil(_ROWS_A_BLOCK * records / limit) if records > limit > 0 else 1


@dataclass(frozen=True)
class Merging:
    """How to merge the step records of one epoch."""

    block: int
    window: range
    """The steps, from 0, that the metrics count. No merged row reaches outside it."""

    def whole_blocks(self, rows: Rows) -> int:
        """How many of an epoch's next rows make up whole blocks."""
        return max(0, len(rows) - int(rows[-1, _STEP]) % self.block) if len(rows) else 0

    def merge(self, rows: Rows) -> Rows:
        if not len(rows):
            return rows
        index = rows[:, _STEP].astype(np.int64) - 1
        begins_block = index % self.block == 0
        outside = (index < self.window.start) | (index >= self.window.stop)
        kept = begins_block | outside | (rows[:, _CHECKPOINT] > 0)
        edges = np.unique([0, *np.flatnonzero(begins_block), len(rows)])
        for first, stop in pairwise(edges):
            kept[first + rows[first:stop, _WAIT].argmax()] = True
        firsts = np.flatnonzero(kept | np.append(True, kept[:-1]))
        merged = rows[firsts]
        merged[:, _WAIT:] = np.add.reduceat(rows[:, _WAIT:], firsts)
        merged[:, _STEP] = rows[np.append(firsts[1:], len(rows)) - 1, _STEP]
        return merged
