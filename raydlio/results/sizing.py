"""What a kind tells `size` about a result: a job's demand, and what one system gave it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from raydlio.config.parsing.keys import flatten
from raydlio.config.workload import Workload
from raydlio.results.base import Outcome

if TYPE_CHECKING:
    from raydlio.results.summary import Score, Summary


class Span(NamedTuple):
    """A figure above 0, and its range. An end is None where it is open."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, score: Score) -> Span:
        return cls(score.mean, *score.range)

    def times(self, factor: float) -> Span:
        low, high = (end and end * factor for end in (self.low, self.high))
        return Span(self.value * factor, low, high)

    def dividing(self, amount: float) -> Span:
        """`amount` divided by this figure."""
        low, high = (end and amount / end for end in (self.high, self.low))
        return Span(amount / self.value, low, high)


@dataclass(frozen=True, kw_only=True)
class Reads:
    """A workload that accelerators read as they train."""

    workload: str
    bytes_per_s: float | None
    """What one accelerator needs to be always busy. None if unknown, like the next."""
    operations_per_s: float | None
    """With samples of the full size."""
    au_bar_percent: float
    fed: Span | None
    """The accelerators that one system keeps at the bar. With an open end, the value is a bound.
    None if no sample was read."""
    kept_busy: Span | None
    """The accelerators that one system would keep busy all of the time."""
    measured_bytes_per_s: float | None
    measured_operations_per_s: float | None
    most_on_a_host: int
    """The most accelerators that one client host was seen to keep at the bar, or else 1."""
    hosts_were_full: bool = False
    """Whether the clients could have fed no more."""
    is_shrunk: bool = False
    """Whether it was measured with smaller samples."""
    waits_alone: bool = False
    """Whether latency starves each accelerator, however few there are."""


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """The checkpoints of a job of the wanted size, with the model at its full size."""

    model: str
    save_bytes: int
    restore_bytes: int
    save_bytes_per_s: Span | None
    load_bytes_per_s: Span | None
    """Of one system. The upper ends are open unless the storage was the limit."""
    is_as_measured: bool
    """Whether the measured job had the wanted ranks and the full size."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReadCeiling:
    """The most that one system can give any workload."""

    bytes_per_s: Span


Fact = Reads | Checkpoints | ReadCeiling
Sizing = Callable[["Summary", Sequence[Outcome], int], Iterable[Fact]]
"""Takes a completed job's summary, those of its single runs that were found, and the number of
accelerators. Raises a `UsageError` that says why, if the job can give no size."""


def workload_of(summary: Summary) -> Workload:
    """Of a kind that runs a DLIO workload."""
    known = flatten(Workload().to_dict())
    return Workload.from_dict({k: v for k, v in summary.settings.items() if k in known})
