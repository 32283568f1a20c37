"""How a kind's job is fitted to its share of a suite's time and space."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

from raydlio.errors import UsageError
from raydlio.results.base import Record, ResultWarning
from raydlio.runner.trials import RunSettingsT
from raydlio.units import MIB, format_bytes

MODEST_BYTES_PER_S = 100e6
"""What any storage is expected to write. Only this, and not a measured rate, may change a
workload, so that two systems given the same budgets run the same one."""
SMALLEST_PART_BYTES = 8 * MIB
SPACE_MARGIN = 0.95
UNSIZED = ResultWarning(
    "unsized", "Its kind does not say how much it stores, so the space budget does not bound it."
)


@dataclass
class Room:
    """What a part may use."""

    seconds: float
    space_bytes: int
    write_bytes_per_s: float | None = None
    """The best that the suite has seen so far."""

    def writable_bytes(self, share: float) -> float:
        """In this share of the time."""
        rate = self.write_bytes_per_s or MODEST_BYTES_PER_S
        return min(SPACE_MARGIN * self.space_bytes, rate * self.seconds * share)

    def require(self, needed_bytes: float) -> None:
        if needed_bytes > self.space_bytes:
            raise UsageError(
                f"it needs {format_bytes(needed_bytes)}, and the suite may use "
                f"{format_bytes(self.space_bytes)}",
                "Raise --space-budget, free some space, or make that job smaller.",
            )


class Part(Generic[RunSettingsT]):
    """By default a job runs as it was written, and nobody knows how much it stores."""

    unscored: ClassVar[tuple[str, ...]] = ()
    """Figures that depend on the size or the load that the suite chose."""
    own_data: ClassVar[type[Part[Any]] | None] = None
    """Stands in for this class where a job names its own place, which it then only reads."""

    def __init__(self, settings: RunSettingsT, given: Collection[str]) -> None:
        """`given` names the settings that the suite's file has. Those stay as they are."""
        self.written, self.given = settings, given
        self.settings = settings
        """Those to run with."""
        self.data_bytes = 0.0
        self.warnings: list[ResultWarning] = []

    def fit(self, room: Room) -> None:
        """Sets `settings` and `data_bytes`, or raises if the room is too small."""
        self.warnings = [UNSIZED]

    def prepare(self, room: Room) -> None:
        """Just before the first run, when more may be known of the storage's speed."""
        self.fit(room)

    def review(self, results: Sequence[Record]) -> None:
        """After its runs, to correct `data_bytes` where only they can tell."""

    def describe(self) -> str:
        """For the suite's plan. By default the kind's summary."""
        return ""


def rounded_down(scale: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(scale)) - 1)
    return float(f"{math.floor(scale / unit + 1e-9) * unit:.2g}")
