"""What a rank did in a burst of requests at full speed, and the rate of ranks together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raydlio.metrics.latency import Histogram
from raydlio.metrics.usage import CpuCounters

INTERVALS = 500
"""A burst's time is counted in so many equal parts."""


@dataclass(frozen=True, kw_only=True)
class Burst:
    """Its times count from the barrier at which all ranks started."""

    seconds: float
    """For how long requests could start."""
    ended: NDArray[np.int64]
    """How many requests ended in each of the `INTERVALS` of that time."""
    last_end_s: float
    """Later than `seconds`, unless the rank ran out of work."""
    sync_s: float
    """From then until its writes were on stable storage."""
    histogram: Histogram
    tasks: int
    bytes: int
    bytes_from_storage: int | None
    threads: int
    cpu: CpuCounters

    @property
    def requests(self) -> int:
        return int(self.histogram.counts.sum())


def requests_per_s(bursts: Sequence[Burst]) -> float:
    """The rate of all these ranks over one stretch of time, and never a sum of their own rates.

    It is the better of two stretches, each of which can only understate the storage. That in which
    all ranks worked leaves out what was in flight at its end, which matters where requests are
    slow. The whole, until the last request ended, has ranks idle while they wait for a straggler.
    """
    if not (bursts := [each for each in bursts if each.requests]):
        return 0.0
    whole_s = max(each.last_end_s + each.sync_s for each in bursts)
    of_whole = sum(each.requests for each in bursts) / whole_s
    interval_s = bursts[0].seconds / INTERVALS
    if not (shared := min(INTERVALS, int(min(each.last_end_s for each in bursts) / interval_s))):
        return of_whole
    shared_s = shared * interval_s + max(each.sync_s for each in bursts)
    return max(of_whole, sum(int(each.ended[:shared].sum()) for each in bursts) / shared_s)
