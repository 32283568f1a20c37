"""Where the pieces of tensors lie in DCP's files, and the reads that fetch some of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from raydlio.kinds.checkpoint.layout import CheckpointFile, FileRead, Integers


class Pieces(NamedTuple):
    """Of tensors that are cut alike. Each table has a row a tensor, and a column a piece."""

    order: Integers
    """Each tensor's place in the state dict."""
    file: Integers
    offset: Integers
    length: Integers


def reads_of(
    wanted: Iterable[tuple[Pieces, Sequence[int] | Integers]], files: Sequence[CheckpointFile]
) -> list[FileRead]:
    """For these columns of each table. DCP takes the files in the order in which the state dict
    first needs each, and within a file keeps to the state dict's order."""
    tables = [np.empty((4, 0), np.int64)]
    for pieces, columns in wanted:
        chosen = np.asarray(columns, np.int64)
        own = (table[:, chosen].ravel() for table in pieces[1:])
        tables.append(np.stack([np.repeat(pieces.order, len(chosen)), *own]))
    rows = np.concatenate(tables, axis=1).T
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    numbers, firsts, counts = np.unique(rows[:, 1], return_index=True, return_counts=True)
    by_file = np.split(rows[np.argsort(rows[:, 1], kind="stable"), 2:], np.cumsum(counts)[:-1])
    return [
        FileRead(files[numbers[i]].name, files[numbers[i]].size_bytes, by_file[i])
        for i in np.argsort(firsts)
    ]
