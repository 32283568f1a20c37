"""The kernel's counters of a rank and of its host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_CACHED_SHARE = 0.10


@dataclass(frozen=True, kw_only=True)
class CpuUse:
    """The mean CPU use of one rank, in cores: CPU seconds for each second of the run."""

    running_cores: float
    python_cores: float
    """The user time of the readers and the step loop, which share one interpreter lock."""
    reader_cores: float
    """The readers' user and system time."""
    queued_cores: float | None
    """Threads that could run and had no CPU. None where the kernel does not tell."""
    loop_queued_cores: float | None
    """The same for the step loop alone."""


@dataclass(frozen=True, kw_only=True)
class CpuCounters:
    """The seconds behind `CpuUse`, of one rank over `duration_s`."""

    duration_s: float = 0.0
    running_s: float = 0.0
    python_s: float = 0.0
    reader_s: float = 0.0
    queued_s: float | None = None
    loop_queued_s: float | None = None


class HostSample(NamedTuple):
    """One reading of a host's counters. All but the memory are running totals."""

    at_s: float
    cpu_busy_s: float
    cpu_total_s: float
    network_in_bytes: float
    network_out_bytes: float
    memory_available_bytes: float


def cpu_use(counters: Sequence[CpuCounters]) -> CpuUse:
    duration_s = sum(counter.duration_s for counter in counters)

    def cores(name: str) -> float | None:
        seconds = [getattr(counter, name) for counter in counters]
        return sum(seconds) / duration_s if duration_s and None not in seconds else None

    return CpuUse(
        running_cores=cores("running_s") or 0.0,
        python_cores=cores("python_s") or 0.0,
        reader_cores=cores("reader_s") or 0.0,
        queued_cores=cores("queued_s"),
        loop_queued_cores=cores("loop_queued_s"),
    )
