"""How a kind's job is fitted to its share of a suite's time and space.

Sizes follow from the budgets alone, so that two systems get the same work. Only storage that would
be done with it too soon gets more, and only storage that could not finish it gets less.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic

from raydlio.errors import UsageError
from raydlio.results.base import Record, ResultWarning
from raydlio.results.figures import Bound
from raydlio.results.summary import Summary
from raydlio.results.view import View
from raydlio.runner.trials import RunSettingsT
from raydlio.units import MIB, format_bytes

MODEST_BYTES_PER_S = 100e6
"""What the work is sized for. Storage of half that speed still finishes it within the budget."""
SLOW_BYTES_PER_S, FAST_BYTES_PER_S = 0.4 * MODEST_BYTES_PER_S, 4 * MODEST_BYTES_PER_S
SMALLEST_PART_BYTES = 8 * MIB
SPACE_MARGIN = 0.95
SCRATCH_SHARE = 0.5
"""Of the space, for a job that writes as much as it can. Datasets may then stay beside it."""
UNSIZED = ResultWarning(
    "unsized", "Its kind does not say how much it stores, so the space budget does not bound it."
)


@dataclass
class Speed:
    """What a suite has learnt of its storage's ceiling. None where it has learnt nothing."""

    write_bytes_per_s: float | None = None
    read_bytes_per_s: float | None = None
    reads_per_s: float | None = None
    is_read_limit: bool = False
    """Whether the storage was shown to read no faster, in a test that nothing disturbed."""
    generated_bytes_per_s: float | None = None
    """The fastest that a whole dataset was written. A short test may only fill a cache."""

    @property
    def sustained_bytes_per_s(self) -> float | None:
        return min(filter(None, (self.write_bytes_per_s, self.generated_bytes_per_s)), default=None)


@dataclass(frozen=True)
class Room:
    """What a part may use."""

    seconds: float
    """Its share of the budget, however much the other parts take or leave."""
    space_bytes: int
    speed: Speed

    @property
    def is_fast(self) -> bool:
        return (self.speed.sustained_bytes_per_s or 0) >= FAST_BYTES_PER_S

    def modest_bytes(self, share: float) -> float:
        """What modest storage writes in this share of the time. Slow storage gets a half or a
        quarter of that and so on, so that systems of about one speed still get the same."""
        rates = filter(None, (self.speed.write_bytes_per_s, self.speed.read_bytes_per_s))
        halvings = max(
            0, math.ceil(math.log2(SLOW_BYTES_PER_S / min(rates, default=math.inf) or 1))
        )
        return self._within_space(MODEST_BYTES_PER_S / 2**halvings * share)

    def writable_bytes(self, share: float) -> float:
        """As `modest_bytes`, but at the measured rate if the storage is fast."""
        rate = self.speed.sustained_bytes_per_s
        return (
            self._within_space(rate * share) if rate and self.is_fast else self.modest_bytes(share)
        )

    def _within_space(self, bytes_per_s: float) -> float:
        return min(SPACE_MARGIN * self.space_bytes, bytes_per_s * self.seconds)

    def require(self, needed_bytes: float) -> None:
        if needed_bytes > self.space_bytes:
            raise UsageError(
                f"it needs {format_bytes(needed_bytes)}, and the suite may use "
                f"{format_bytes(self.space_bytes)}",
                "Raise --space-budget, free some space, or make that job smaller.",
            )


class Part(Generic[RunSettingsT]):
    """By default a job runs as it was written, and nobody knows how much it stores."""

    own_data: ClassVar[type[Part[Any]] | None] = None
    """Stands in for this class where a job names its own place, which it then only reads."""
    is_ceiling: ClassVar[bool] = False
    """Whether it measures the raw speed, and so runs first."""
    has_input: ClassVar[bool] = False
    """Whether its runs read what `prepare` wrote."""
    trials_in_its_time: ClassVar[int] = 40
    """A search's trial lasts the part's share of the time, divided by this."""

    def __init__(self, settings: RunSettingsT, given: Collection[str]) -> None:
        """`given` names the settings that the suite's file has. Those stay as they are."""
        self.written, self.given = settings, given
        self.settings = settings
        """The settings to run with, once `fit` has sized them."""
        self.data_bytes = 0.0
        self.warnings: list[ResultWarning] = []
        self.growth = 1.0
        """How many times as large its input is to be for the next run."""

    def fit(self, room: Room) -> None:
        """Sets `settings` and `data_bytes`, or raises if the room is too small. It is called for
        the plan, and again before the first run, when more is known of the storage's speed."""
        self.warnings = [UNSIZED]

    def most_bytes(self, room: Room) -> float:
        """What it may store at the most, from now on."""
        return room.space_bytes if UNSIZED in self.warnings else self.data_bytes

    def settled(self, room: Room) -> Summary | None:
        """Its answer, if the ceiling leaves no doubt of it. It then does not run."""
        return None

    def prepare(self, room: Room) -> None:
        """Writes its input: before the first run, and again if that had to make room."""

    def trial_seconds(self, room: Room) -> float:
        """How long each trial lasts, if the job is a search."""
        given: float | None = getattr(self.written, "trial_seconds", None)
        return given or min(30, max(2, room.seconds / self.trials_in_its_time))

    def expected_load(self, speed: Speed) -> float | None:
        """What the ceiling predicts for a search."""
        return None

    def review(self, results: Sequence[Record]) -> None:
        """After each run, to correct `data_bytes` where only the runs can tell."""

    def scored(self, view: View) -> View:
        """Figures that depend on a size that the suite chose are projected, or left out."""
        return view

    def learn(self, summary: Summary, speed: Speed) -> None:
        """Notes what its runs showed of the ceiling."""

    def describe(self) -> str:
        """For the suite's plan. By default the kind's summary."""
        return ""


def projected(view: View, factor: float, subject: str) -> View:
    """The view for work `factor` times as large: times that grow with it are multiplied. Where
    the clients' CPUs held the run back, the storage may need less."""
    is_bound = view.bottleneck == "client_cpu" or any(
        warning.code == "client_bound" for warning in view.result.warnings
    )
    bound: Bound = "at most" if is_bound else ""
    figures = [
        f.times(factor, subject)._replace(bound=bound) if f.quantity.grows_with else f
        for f in view.figures
    ]
    times = (
        f"{f.quantity.label} {f.qualified(f.quantity.show(f.value))}" for f in figures if f.subject
    )
    how = ", projected" * any(figure.projected for figure in figures)
    return replace(view, figures=figures, answer=f"{'; '.join(times)} ({subject}{how})")


def rounded_down(scale: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(scale)) - 1)
    return float(f"{math.floor(scale / unit + 1e-9) * unit:.2g}")
