"""What the untimed probe after a run found."""

from __future__ import annotations

from dataclasses import dataclass

from raydlio.metrics.usage import CpuUse


@dataclass(frozen=True, kw_only=True)
class ProbePoint:
    reads_in_flight: int
    """On each rank. For a probe of writes, the files being written."""
    bytes_per_s: float
    """Of all ranks together."""
    bytes_read: int
    cpu: CpuUse
    files_per_s: float | None = None
    reread: bool = False
    """Whether the probe had run out of files by now, and read some again."""
    median_s: float | None = None
    """Of a request."""


@dataclass(frozen=True, kw_only=True)
class Lookups:
    """Files opened and not read, objects asked for their first byte, or empty files made."""

    files_per_s: float
    mean_s: float


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Reading or writing at full speed after the run, at several depths."""

    narrow: ProbePoint
    wide: ProbePoint
    """The deepest. `narrow` is the one before it."""
    setting: str | None
    """The `key=value` that gives a run the wide depth. None if the run had that depth already."""
    lookups: Lookups | None = None
    """At the wide depth. Made only where the limit may be one on operations."""
    shallower: tuple[ProbePoint, ...] = ()

    @property
    def points(self) -> tuple[ProbePoint, ...]:
        """By depth."""
        return (*self.shallower, self.narrow, self.wide)

    @property
    def best_bytes_per_s(self) -> float:
        return max(point.bytes_per_s for point in self.points)
