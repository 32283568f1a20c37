"""What `io` returns. Its fields, except the table, are the keys of `result.json`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from raydlio.kinds.io.names import ON_FILES
from raydlio.kinds.io.plan import IoPlan
from raydlio.kinds.io.requirements import Requirement
from raydlio.metrics.latency import Latency
from raydlio.results.base import RunResult, table_field

Limit = Literal["storage", "clients", "depth", "hosts", "unknown"]
"""`storage`: the rate levelled off, with CPU to spare. `clients`: they had none. `depth` and
`hosts`: it still grew with the last step of those. `unknown`: only one depth was tried."""


@dataclass(frozen=True, kw_only=True)
class Point:
    """The rate at one depth, or with one number of hosts."""

    count: int
    bytes_per_s: float
    operations_per_s: float


@dataclass(frozen=True, kw_only=True)
class HostRate:
    host: str
    operations_per_s: float
    """While all hosts worked."""
    alone_operations_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class IoTest:
    name: str
    bytes_per_s: float
    operations_per_s: float
    """Of `list`, the names listed. Of `metadata`, with equally many of each other operation."""
    latency: Latency | None
    block_bytes: int = 0
    depth: int | None = None
    """Requests in flight on each rank."""
    queue: Literal["aio", "threads"] = "threads"
    operations: int = 0
    cpu_s_per_operation: float | None = None
    limit: Limit = "unknown"
    cpu_shortage: str | None = None
    """The evidence, if the limit is `clients`."""
    cached_percent: float | None = None
    """Of the bytes read, from the clients' memory. None where the filesystem does not tell."""
    compared_percent: float | None = None
    """Of the bytes read, those compared one by one. The other reads were checked in spots."""
    passes: float | None = None
    """How many times over it read the bytes that there were."""
    by_depth: tuple[Point, ...] = ()
    by_hosts: tuple[Point, ...] = ()
    enough_hosts: int | None = None
    """The number at which the rate stopped growing, if it did."""
    hosts: tuple[HostRate, ...] = ()
    parts: tuple[IoTest, ...] = ()
    """Of `metadata`."""

    @property
    def is_lower_bound(self) -> bool:
        return self.limit in ("clients", "depth", "hosts")


@dataclass(frozen=True, kw_only=True)
class SlowHost:
    host: str
    test: str
    """The one in which it fell furthest behind."""
    share: float
    """Of the median host's rate."""
    alone: bool
    """Whether each was measured by itself."""


@dataclass(frozen=True, kw_only=True)
class Fed:
    """The most accelerators of a preset that the rates could hold at its bar for AU."""

    model: str
    accelerator_type: str
    accelerators: float
    limited_by: Literal["bytes", "files"]


@dataclass(frozen=True, kw_only=True)
class IoFigures:
    tests: tuple[IoTest, ...] = ()
    """Those that were finished."""
    slow_hosts: tuple[SlowHost, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    meets_requirements: bool | None = None
    """None if there are none."""
    feeds: tuple[Fed, ...] = ()
    stored_bytes: int = 0
    """In large files, when they were read."""

    def test(self, name: str) -> IoTest | None:
        """Also an operation of the metadata test, by its name for files or for objects."""
        everything = (each for test in self.tests for each in (test, *test.parts))
        wanted = ON_FILES.get(name, name)
        return next((t for t in everything if ON_FILES.get(t.name, t.name) == wanted), None)


@dataclass(frozen=True, kw_only=True)
class IoResult(RunResult):
    kind: Literal["io"] = "io"
    data_dir: str
    plan: IoPlan
    io: IoFigures
    retries: int
    intervals: Any = table_field("test start_s duration_s operations bytes")
    """What all ranks together finished in each short stretch of each test."""
