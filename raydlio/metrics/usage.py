"""The kernel's counters of a rank and of its host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raydlio.metrics.evidence import CpuUse


@dataclass(frozen=True, kw_only=True)
class CpuTally:
    """The seconds behind `CpuUse`, of one rank over `duration_s`."""

    duration_s: float = 0.0
    running_s: float = 0.0
    python_s: float = 0.0
    reader_s: float = 0.0
    queued_s: float | None = None
    loop_queued_s: float | None = None


class HostSample(NamedTuple):
    """All but the memory only ever grow."""

    at_s: float
    cpu_busy_s: float
    cpu_total_s: float
    network_in_bytes: float
    network_out_bytes: float
    memory_available_bytes: float


def cpu_use(tallies: Sequence[CpuTally]) -> CpuUse:
    duration_s = sum(tally.duration_s for tally in tallies)

    def cores(name: str) -> float | None:
        seconds = [getattr(tally, name) for tally in tallies]
        return sum(seconds) / duration_s if duration_s and None not in seconds else None

    return CpuUse(
        running_cores=cores("running_s") or 0.0,
        python_cores=cores("python_s") or 0.0,
        reader_cores=cores("reader_s") or 0.0,
        queued_cores=cores("queued_s"),
        loop_queued_cores=cores("loop_queued_s"),
    )
