"""Latencies in fixed logarithmic buckets, so that histograms merge exactly, by addition."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class Latency:
    """The latency of single requests. A file's first request includes the time to open the file."""

    reads: int
    mean_s: float
    p50_s: float
    p90_s: float
    p99_s: float
    p999_s: float
    max_s: float


_PER_DOUBLING = 16  # A bucket's middle is then within 2.2% of all that it holds.
_BUCKETS = 32 * _PER_DOUBLING
EDGES_S = 1e-6 * 2 ** (np.arange(_BUCKETS + 1) / _PER_DOUBLING)
"""From 1 µs to 71 minutes. The first and last buckets also take what lies beyond."""
_MIDDLES_S = np.sqrt(EDGES_S[:-1] * EDGES_S[1:])


class Histogram:
    def __init__(self) -> None:
        self._first, self._counts = 0, np.zeros(_BUCKETS, np.int64)
        self.total_s = 0.0
        self.max_s = 0.0

    def __getstate__(self) -> tuple[int, bytes, float, float]:
        """Without the empty buckets at both ends: the driver gets several from every rank."""
        used = np.flatnonzero(counts := self.counts)
        first, end = (int(used[0]), int(used[-1]) + 1) if len(used) else (0, 0)
        return first, counts[first:end].tobytes(), self.total_s, self.max_s

    def __setstate__(self, state: tuple[int, bytes, float, float]) -> None:
        self._first, counts, self.total_s, self.max_s = state
        self._counts = np.frombuffer(counts, np.int64)

    @property
    def counts(self) -> NDArray[np.int64]:
        """Of every bucket."""
        if self._counts.flags.writeable:
            return self._counts
        counts = np.zeros(_BUCKETS, np.int64)
        counts[self._first : self._first + len(self._counts)] = self._counts
        return counts

    @classmethod
    def merged(cls, parts: Iterable[Histogram]) -> Histogram:
        whole = cls()
        for part in parts:
            whole.merge(part)
        return whole

    def add(self, durations_s: NDArray[np.float64]) -> None:
        buckets = np.searchsorted(EDGES_S[1:-1], durations_s, side="right")
        self._count(np.bincount(buckets, minlength=_BUCKETS))
        self.total_s += float(durations_s.sum())
        self.max_s = float(durations_s.max(initial=self.max_s))

    def merge(self, other: Histogram) -> None:
        self._count(other.counts)
        self.total_s += other.total_s
        self.max_s = max(self.max_s, other.max_s)

    def _count(self, more: NDArray[np.int64]) -> None:
        self._counts, self._first = self.counts, 0
        self._counts += more

    def beyond(self, from_s: float) -> tuple[int, float]:
        """How many took longer than this, and how long in all."""
        counts = self.counts * (from_s < _MIDDLES_S)
        return int(counts.sum()), min(float(counts @ _MIDDLES_S), self.total_s)

    def typical_s(self) -> float | None:
        """The mean without the slowest 5%, which a few outliers do not move."""
        kept = math.ceil(0.95 * self.counts.sum())
        counts = np.diff(np.minimum(np.cumsum(self.counts), kept), prepend=0)
        return float(counts @ _MIDDLES_S) / kept if kept else None

    def median_s(self) -> float:
        return latency.p50_s if (latency := self.latency()) else 0.0

    def latency(self) -> Latency | None:
        below = np.cumsum(self.counts)
        if not (reads := int(below[-1])):
            return None

        def quantile(per_mille: int) -> float:
            bucket = np.searchsorted(below, -(-reads * per_mille // 1000))
            return min(float(_MIDDLES_S[bucket]), self.max_s)

        return Latency(
            reads=reads,
            mean_s=self.total_s / reads,
            p50_s=quantile(500),
            p90_s=quantile(900),
            p99_s=quantile(990),
            p999_s=quantile(999),
            max_s=self.max_s,
        )
