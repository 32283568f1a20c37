"""The record of a run's storage operations, the same for every kind, in memory that stays flat.

Each rank adds its operations up four times a second, and notes each time that they stop. The
driver adds those rows up by phase, host and time.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

INTERVAL_S = 0.25
BYTES, REQUESTS, WAITED, SERVED = range(4)
"""The places of a row's counts in a series."""
_MOST_INTERVALS = 1024
_MOST_STOPS = 10_000
_MOST_MESSAGES = 3


class Row(NamedTuple):
    """One rank's operations in one interval. Times count from the start of the timing."""

    phase: str
    at_s: float
    bytes: float
    requests: float
    """Those that were answered."""
    waited_s: float
    """Summed over the requests, those still under way too."""
    served_s: float = 0.0
    """The whole time of those that were answered."""


class Stop(NamedTuple):
    """One rank had requests waiting, and none was answered."""

    rank: int
    phase: str
    start_s: float
    end_s: float
    requests: int
    waited_s: float
    bytes: int
    """What was waited for: the bytes that came next, or those of the file being synced."""
    is_sync: bool = False
    is_pause: bool = False
    """The rank's own process stood still."""


@dataclass
class Failures:
    """Failed requests that a run went past."""

    count: int = 0
    skipped_samples: int = 0
    first_s: float = float("inf")
    last_s: float = 0.0
    messages: list[str] = field(default_factory=list)

    def merge(self, other: Failures) -> None:
        self.count += other.count
        self.skipped_samples += other.skipped_samples
        self.first_s = min(self.first_s, other.first_s)
        self.last_s = max(self.last_s, other.last_s)
        self.messages = list(dict.fromkeys(self.messages + other.messages))[:_MOST_MESSAGES]


@dataclass
class Recorded:
    """What a rank has recorded since it was last asked."""

    rows: list[Row] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    ongoing: list[Stop] = field(default_factory=list)
    """Stops that have not ended yet."""
    failures: Failures = field(default_factory=Failures)


class Round(NamedTuple):
    """One of several equal pieces of work by all ranks, such as a checkpoint's save."""

    phase: str
    start_s: float
    end_s: float
    bytes: int


class HostCpu(NamedTuple):
    """How a host's CPUs were used during the timing, in cores."""

    host: str
    ranks: int
    cpus: float
    ranks_cores: float
    others_share: float
    """Of the machine's CPU time, what other programs took."""
    niceness: int = 0
    queued_share: float = 0.0
    """Of the time, the most that a rank waited for a CPU at a niceness above 0."""


class OperationRecord:
    def __init__(self, host_of_rank: Sequence[str], began_at: float = 0.0) -> None:
        self.host_of_rank, self.began_at = host_of_rank, began_at
        """`began_at` is the Unix time from which the rows count."""
        self.hosts = list(dict.fromkeys(host_of_rank))
        self.interval_s = INTERVAL_S
        self.series: dict[str, NDArray[np.float64]] = {}
        """By phase, an array by host and interval of the last four fields of the rows."""
        self.failures: dict[str, Failures] = {}
        """By host."""
        self.rounds: list[Round] = []
        """A kind adds these, if it has any."""
        self.cpu: Sequence[HostCpu] = ()
        self._places = {name: place for place, name in enumerate(self.hosts)}
        self._stops: list[Stop] = []
        self._ongoing: dict[int, list[Stop]] = {}

    @property
    def stops(self) -> list[Stop]:
        return [*self._stops, *(stop for each in self._ongoing.values() for stop in each)]

    @property
    def has_ongoing_stops(self) -> bool:
        return any(self._ongoing.values())

    def enter(self, rank: int, recorded: Recorded) -> None:
        host = self.host_of_rank[rank]
        for phase, at_s, *counts in recorded.rows:
            while at_s >= _MOST_INTERVALS * self.interval_s:
                self._halve()
            if phase not in self.series:
                self.series[phase] = np.zeros((len(self.hosts), _MOST_INTERVALS, 4))
            self.series[phase][self._places[host], int(at_s / self.interval_s)] += counts
        self._ongoing[rank] = recorded.ongoing
        self._stops += recorded.stops
        if len(self._stops) > 2 * _MOST_STOPS:
            self._stops = heapq.nlargest(_MOST_STOPS, self._stops, lambda s: s.end_s - s.start_s)
        if recorded.failures.count:
            self.failures.setdefault(host, Failures()).merge(recorded.failures)

    def _halve(self) -> None:
        self.interval_s *= 2
        for series in self.series.values():
            series[:, : _MOST_INTERVALS // 2] = series[:, ::2] + series[:, 1::2]
            series[:, _MOST_INTERVALS // 2 :] = 0
