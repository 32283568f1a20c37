"""The raw record of each step: kept in arrays by the ranks, merged into one table by the driver."""

from __future__ import annotations

import contextlib
import math
import threading
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from raydlio.metrics.reads import ReadCounters
from raydlio.metrics.usage import CpuCounters, HostSample

if TYPE_CHECKING:
    import pyarrow as pa

Phase = Literal["train", "eval"]
PHASES: tuple[Phase, ...] = ("train", "eval")

# A row, as a rank appends it. `phase` is an index into PHASES; epochs and steps count from 1.
# `start_s` counts from the run's start, and the durations after it add up to the step.
COLUMNS = {
    "phase": np.int8,
    "epoch": np.int32,
    "step": np.int32,
    "start_s": np.float64,
    "wait_s": np.float64,
    "compute_s": np.float64,
    "barrier_s": np.float64,
    "checkpoint_s": np.float64,
    "samples": np.int32,
    "bytes_read": np.int64,
}


PARTS = ("wait_s", "compute_s", "barrier_s", "checkpoint_s")
"""A step's durations, in the order in which they pass."""

Rows = NDArray[np.float64]

_ROWS_A_BLOCK = 4
_RANKS_AT_ONCE = 64  # A copy of all their rows would double the driver's memory.
_STEP, _WAIT, _CHECKPOINT = 2, 4, 7  # Places in a row: see `COLUMNS`.


class StepLog:
    """One thread appends whole rows while another takes them away."""

    def __init__(self) -> None:
        self._values = array("d")
        self.append = self._values.extend
        self._merging: Merging | None = None
        self._ready = b""
        self._lock = threading.Lock()  # Not for `append`, which stays one call.

    @contextlib.contextmanager
    def merged(self, merging: Merging) -> Iterator[None]:
        """For an epoch. `take` then hands over only whole blocks, until the epoch has ended."""
        with self._lock:
            self._ready += self._cut(everything=True)
            self._merging = merging if merging.block > 1 else None
        try:
            yield
        finally:
            with self._lock:
                self._ready += self._cut(everything=True)
                self._merging = None

    def take(self) -> bytes:
        with self._lock:
            taken, self._ready = self._ready + self._cut(everything=False), b""
        return taken

    def _cut(self, everything: bool) -> bytes:
        rows = np.frombuffer(self._values[:]).reshape(-1, len(COLUMNS))
        if self._merging and not everything:
            rows = rows[: self._merging.whole_blocks(rows)]
        del self._values[: rows.size]
        return (self._merging.merge(rows) if self._merging else rows).tobytes()


@dataclass(frozen=True, kw_only=True)
class EpochCounters:
    """What one rank counted over one epoch's training or evaluation."""

    rank: int
    phase: Phase
    epoch: int
    bytes_read: int
    requests: int
    retries: int
    bytes_from_storage: int | None
    """By the kernel's own counter. None where the filesystem does not tell."""
    planned_compute_s: float
    lookups: int = 0
    repeated_samples: int = 0
    """Read a second time, since the rank's files held fewer than was estimated."""
    endpoint: str = ""
    cached_share: float | None = None
    """Of a sample of the files, the part that was in the page cache as they were opened."""
    start_s: float = 0.0
    late_wake_s: float = 0.0
    latest_wake_s: float = 0.0
    peak_memory_bytes: int = 0
    reads: ReadCounters = field(default_factory=ReadCounters)
    cpu: CpuCounters = field(default_factory=CpuCounters)
    host_samples: tuple[HostSample, ...] = ()
    """From one rank of each host."""

    def added_to(self, earlier: EpochCounters | None) -> EpochCounters:
        """The rank's sums over both, without the reads and the samples of its host."""
        light = replace(self, reads=_NO_READS, host_samples=())
        if not earlier:
            return light
        both = (earlier, self)
        sums: dict[str, Any] = {name: _sum(both, name) for name in _SUMMED}
        cpu: dict[str, Any] = {
            f.name: _sum([c.cpu for c in both], f.name) for f in fields(self.cpu)
        }
        cached_bytes = sum((each.cached_share or 0) * each.bytes_read for each in both)
        return replace(
            light,
            **sums,
            cpu=CpuCounters(**cpu),
            cached_share=cached_bytes / sums["bytes_read"] if cached_bytes else self.cached_share,
            latest_wake_s=max(each.latest_wake_s for each in both),
        )


_NO_READS = ReadCounters()
_SUMMED = (
    *("bytes_read", "requests", "retries", "lookups", "bytes_from_storage"),
    *("planned_compute_s", "late_wake_s", "repeated_samples"),
)


def _sum(counters: Sequence[object], name: str) -> float | None:
    values = [getattr(counter, name) for counter in counters]
    return None if None in values else sum(values)


def steps_table(rows_by_rank: Sequence[bytes | bytearray], since: Sequence[int] = ()) -> pa.Table:
    """`since` has the place in each rank's bytes from which its rows count."""
    import pyarrow as pa

    parts = list(zip(rows_by_rank, since or [0] * len(rows_by_rank), strict=True))
    counts = [(len(rows) - start) // (8 * len(COLUMNS)) for rows, start in parts]
    arrays = {name: np.empty(sum(counts), dtype) for name, dtype in COLUMNS.items()}
    filled = 0
    for first in range(0, len(parts), _RANKS_AT_ONCE):
        some = b"".join(rows[start:] for rows, start in parts[first : first + _RANKS_AT_ONCE])
        block = np.frombuffer(some).reshape(-1, len(COLUMNS))
        for index, column in enumerate(arrays.values()):
            column[filled : filled + len(block)] = block[:, index]
        filled += len(block)
    columns = {"rank": pa.array(np.repeat(np.arange(len(counts), dtype=np.int32), counts))}
    columns |= {name: pa.array(column) for name, column in arrays.items()}
    columns["phase"] = pa.array(PHASES).take(columns["phase"])
    return pa.table(columns)


def step_counts(steps: pa.Table) -> NDArray[np.int64]:
    """How many steps each row stands for, in a table in the order of the ranks and their steps."""
    step = steps["step"].to_numpy().astype(np.int64)
    counts = np.diff(step, prepend=0)
    return np.asarray(np.where(counts > 0, counts, step))  # Each epoch counts from 1 again.


def split_merged(steps: pa.Table) -> tuple[pa.Table, pa.Table | None]:
    """The rows of single steps, and any that add up several."""
    is_single = step_counts(steps) == 1
    return (steps, None) if is_single.all() else (steps.filter(is_single), steps.filter(~is_single))


def joined(singles: pa.Table, sums: pa.Table | None) -> pa.Table:
    """The inverse of `split_merged`."""
    import pyarrow as pa

    if not sums:
        return singles
    order = [(name, "ascending") for name in ("rank", "epoch", "start_s", "step")]
    return pa.concat_tables([singles, sums]).sort_by(order)


def block_steps(records: int, limit: int) -> int:
    """The block size that brings `records` rows within the limit. 1 merges nothing."""
    return math.ceil(_ROWS_A_BLOCK * records / limit) if records > limit > 0 else 1


@dataclass(frozen=True)
class Merging:
    """Keeps the number of an epoch's step records bounded, and every sum of them exact.

    A rank divides an epoch into blocks. Of each block it keeps the first step, which all ranks have
    in common, and the step that waited longest for data. The steps between those become one row
    each, with their durations, samples and bytes added up. It bears the number of its last step.
    """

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
