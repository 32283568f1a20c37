"""What the judge is told of a run's reads, or of its writes. Every kind gives the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from raydlio.analysis.incidents import Incidents
from raydlio.metrics.latency import Histogram
from raydlio.metrics.operations import HostCpu
from raydlio.metrics.probe import Probe

Operation = Literal["read", "write"]


class Advice(NamedTuple):
    """A change of settings, as flags and as the keywords of the Python function."""

    flags: str
    settings: Mapping[str, Any]

    @classmethod
    def params(cls, keys: Mapping[str, Any]) -> Advice:
        pairs = " ".join(f"{key}={value}" for key, value in keys.items())
        return cls(f"--params {pairs}", {"params": dict(keys)})

    @classmethod
    def flag(cls, name: str, value: int) -> Advice:
        return cls(f"--{name.replace('_', '-')} {value}", {name: value})


class Depth(NamedTuple):
    """So many requests in flight on each rank."""

    in_flight: int
    request_bytes: int
    advice: Advice | None = None
    """What gives a run this depth, if any setting does."""


class Tail(NamedTuple):
    """A few requests that took most of the time."""

    fact: str
    next_step: str
    advice: Advice | None = None


@dataclass(frozen=True, kw_only=True)
class HostRequests:
    host: str
    bytes: int
    histogram: Histogram
    held_up_percent: float | None = None
    """Where ranks go in step: the share of the idle time in which the others waited for it."""
    elapsed_s: float | None = None
    """Where each host has its own share of a transfer: until it was done."""


@dataclass(frozen=True, kw_only=True)
class Case:
    operation: Operation
    hosts: Sequence[HostRequests]
    ranks: int
    depth: Depth
    """The most that the run could have in flight."""
    elapsed_s: float
    """The time over which it moved its bytes."""
    opens: Histogram = field(default_factory=Histogram)
    """The part of each file's first request that went on opening it."""
    lookup_share: float = 0.0
    """Of the job's waiting, for one that looks files up before it asks for them."""
    requests_are_alike: bool = True
    """Whether one that takes much longer than the others is an outlier, and not just larger."""
    is_trial: bool = False
    """A trial is short on purpose, and the one that ends a search fails only narrowly."""
    needed_bytes_per_s: float | None = None
    """To lose no time. None for a job that goes as fast as it can, and so waits all the time."""
    lost_s: float | None = None
    """By default all of `elapsed_s`."""
    other_bytes_per_s: float = 0.0
    """What the job moved the other way meanwhile, which may share the same limit."""
    cached_share: float | None = None
    shortage: str | None = None
    """The kind's evidence that its own threads lacked CPU during the run."""
    running_cores: float = 0.0
    """What a rank itself computed meanwhile."""
    tail: Tail | None = None
    """The kind's own finding of one, with its remedy. By default the histogram decides."""
    deeper: Callable[[int], Depth | None] = lambda factor: None
    """The depth that is about so many times the run's, if the job can have it."""
    lighter: Callable[[float], tuple[str, Advice | None]] = lambda bytes_per_s: ("", None)
    """What a storage with this ceiling can feed, as a sentence, and the setting for that load."""
    incidents: Incidents = field(default_factory=Incidents)
    cpu: Sequence[HostCpu] = ()
    probe: Probe | None = None

    @cached_property
    def histogram(self) -> Histogram:
        return Histogram.merged(host.histogram for host in self.hosts)

    @property
    def bytes_per_s(self) -> float:
        return sum(host.bytes for host in self.hosts) / self.elapsed_s if self.elapsed_s else 0.0

    @property
    def mean_in_flight(self) -> float:
        return self.histogram.total_s / (self.elapsed_s * self.ranks) if self.elapsed_s else 0.0

    @property
    def open_share(self) -> float:
        total_s = self.histogram.total_s
        return max(self.lookup_share, self.opens.total_s / total_s if total_s else 0.0)

    @property
    def time_lost_s(self) -> float:
        return self.elapsed_s if self.lost_s is None else self.lost_s

    @property
    def doing(self) -> str:
        return "reading" if self.operation == "read" else "writing"

    @property
    def requests(self) -> str:
        return f"{self.operation}s"
