"""Every read of one rank, folded into a histogram, the slowest few and a random sample."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.metrics.latency import Histogram

if TYPE_CHECKING:
    import pyarrow as pa

SLOWEST_READS = 10
_FIELDS = 6  # Of a row, as `Lane.finish` appends it.
_FOLD_ROWS = 1024  # One call into numpy holds the interpreter lock, so it must be short.


class Read(NamedTuple):
    lane: int
    start_s: float
    duration_s: float
    bytes: int
    file: str


@dataclass(frozen=True)
class _Reads(Collection[Read]):
    """In columns, which reach the driver many times faster than as many objects would."""

    columns: tuple[list[Any], ...]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __iter__(self) -> Iterator[Read]:
        return map(Read._make, zip(*self.columns, strict=True))

    def __contains__(self, read: object) -> bool:
        return read in tuple(self)


@dataclass(frozen=True, kw_only=True)
class ReadCounters:
    histogram: Histogram = field(default_factory=Histogram)
    opens: Histogram = field(default_factory=Histogram)
    first_requests: Histogram = field(default_factory=Histogram)
    """The first request to each file, without the time to open it."""
    later_requests: Histogram = field(default_factory=Histogram)
    last_end_s: float = 0.0
    slowest: tuple[Read, ...] = ()
    sample: Collection[Read] = ()


class _Highest:
    """The rows with the highest scores. Soon, nearly every row fails one vectorized comparison.

    They stay in arrays, since so many small containers would set off the garbage collector.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._scores = [np.empty(0)]
        self._rows = [np.empty((0, _FIELDS), object)]
        self._count = 0
        self._floor = -1.0 if size else np.inf

    def offer(self, scores: NDArray[np.float64], rows: NDArray[np.object_]) -> None:
        if len(chosen := np.flatnonzero(scores > self._floor)):
            self._scores.append(scores[chosen])
            self._rows.append(rows[chosen])
            self._count += len(chosen)
        if self._count > 2 * self._size:
            self._prune()
            self._floor = self._scores[0][-1]

    def reads(self, origin: float) -> _Reads:
        self._prune()
        began, _, ended, size, lane, key = self._rows[0].T
        columns = (lane, began - origin, ended - began, size, key)
        return _Reads(tuple(column.tolist() for column in columns))

    def _prune(self) -> None:
        scores = np.concatenate(self._scores)
        best = np.argsort(-scores)[: self._size]
        self._scores, self._rows = [scores[best]], [np.concatenate(self._rows)[best]]
        self._count = len(best)


class ReadLog:
    """Readers append whole rows, with no lock, while one other thread folds them away."""

    def __init__(self, sample_size: int, seed: tuple[int, ...]) -> None:
        self._values: list[Any] = []
        self.append = self._values.extend
        self._histogram = Histogram()
        self._opens, self._first, self._later = Histogram(), Histogram(), Histogram()
        self._last_end = 0.0
        self._slowest, self._sample = _Highest(SLOWEST_READS), _Highest(sample_size)
        self._rng = np.random.default_rng(seed)

    def fold(self) -> None:
        size = _FOLD_ROWS * _FIELDS
        for _ in range(-(-len(self._values) // size)):
            values = self._values[:size]
            del self._values[: len(values)]
            rows = np.fromiter(values, object, len(values)).reshape(-1, _FIELDS)
            began, asked, ended = rows[:, :3].astype(np.float64).T
            durations_s = ended - began
            self._histogram.add(durations_s)
            opened = asked != began
            self._opens.add((asked - began)[opened])
            self._first.add((ended - asked)[opened])
            self._later.add(durations_s[~opened])
            self._last_end = max(self._last_end, float(ended.max()))
            self._slowest.offer(durations_s, rows)
            self._sample.offer(self._rng.random(len(ended)), rows)

    def counters(self, origin: float) -> ReadCounters:
        """Call it once the readers are done. Times count from `origin`."""
        self.fold()
        return ReadCounters(
            histogram=self._histogram,
            opens=self._opens,
            first_requests=self._first,
            later_requests=self._later,
            last_end_s=max(0.0, self._last_end - origin),
            slowest=tuple(self._slowest.reads(origin)),
            sample=self._sample.reads(origin),
        )


def reads_table(sample: Sequence[tuple[int, Read]]) -> pa.Table:
    """`sample` holds reads, each with its rank."""
    import pyarrow as pa

    reads = [read for _, read in sample]
    columns = {
        "rank": pa.array([rank for rank, _ in sample], pa.int32()),
        "lane": pa.array([read.lane for read in reads], pa.int32()),
        "start_s": pa.array([read.start_s for read in reads], pa.float64()),
        "duration_s": pa.array([read.duration_s for read in reads], pa.float64()),
        "bytes": pa.array([read.bytes for read in reads], pa.int64()),
        "file": pa.array([file_text(read.file) for read in reads], pa.string()),
    }
    return pa.table(columns).sort_by("start_s")


def file_text(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which Parquet and JSON cannot."""
    return name.encode(errors="backslashreplace").decode()
