"""The figures of one test or trial, from what its ranks did. Rounds add up in a fixed size."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raydlio.analysis.clients import cpu_shortage
from raydlio.analysis.warnings import cached_share
from raydlio.kinds.io.names import ON_OBJECTS, READS
from raydlio.kinds.io.rank import Done
from raydlio.kinds.io.result import HostRate, IoTest, Limit, Point
from raydlio.metrics.burst import INTERVALS, Burst, requests_per_s
from raydlio.metrics.latency import Histogram
from raydlio.metrics.usage import CpuUse, cpu_use
from raydlio.units import KIB

_BUSY_SHARE = 0.8
_SMALL_BYTES = 64 * KIB  # Up to here, most of a request's CPU time is under the interpreter lock.
_SHORTEST_INTERVAL_S = 0.2

Ranks = Mapping[str, Sequence[int]]
"""By host."""


@dataclass
class Work:
    """Of some ranks together."""

    operations: int = 0
    seconds: float = 0.0

    @property
    def per_s(self) -> float:
        return self.operations / self.seconds if self.seconds else 0.0


@dataclass
class Measured:
    name: str
    depth: int
    work: Work = field(default_factory=Work)
    by_host: dict[str, Work] = field(default_factory=dict)
    bytes: int = 0
    compared_bytes: int = 0
    cpu_s: float = 0.0
    histogram: Histogram = field(default_factory=Histogram)
    intervals: list[dict[str, Any]] = field(default_factory=list)
    """Rows of the result's table, without the test's name."""

    # Of the latest burst.
    medians_s: dict[str, float] = field(default_factory=dict)
    """Of a request, on each host's slowest rank."""
    cached_share: float | None = None
    shortage: str | None = None
    """The evidence that the ranks had no CPU left to ask for more."""
    uses_kernel_queue: bool = False

    def add(self, by_rank: Mapping[int, Done], ranks: Ranks) -> None:
        """One burst, of the ranks that took part."""
        done, bursts = by_rank.values(), [each.burst for each in by_rank.values()]
        self._count(self.work, bursts)
        for host, own in ranks.items():
            if of_host := [by_rank[rank].burst for rank in own if rank in by_rank]:
                self._count(self.by_host.setdefault(host, Work()), of_host)
                self.medians_s[host] = max(each.histogram.median_s() for each in of_host)
        self.bytes += sum(each.bytes for each in bursts)
        self.compared_bytes += sum(each.compared_bytes for each in done)
        self.cpu_s += sum(each.cpu.running_s for each in bursts)
        self.histogram.merge(Histogram.merged(each.histogram for each in bursts))
        self.intervals += self._intervals(bursts, min(each.start_s for each in done))
        self.cached_share = cached_share((each.bytes, each.bytes_from_storage) for each in bursts)
        self.shortage = self._shortage(cpu_use([each.cpu for each in bursts]), bursts[0].threads)
        self.uses_kernel_queue = all(each.uses_kernel_queue for each in done)

    @property
    def rate(self) -> float:
        """In operations a second."""
        return self.work.per_s

    @property
    def block_bytes(self) -> int:
        return self.bytes // max(1, self.work.operations)

    def slowest_median_s(self, hosts: Collection[str] = ()) -> float:
        return max(self.medians_s[host] for host in hosts or self.medians_s)

    def point(self, count: int, rate: float | None = None) -> Point:
        rate = self.rate if rate is None else rate
        return Point(count=count, bytes_per_s=rate * self.block_bytes, operations_per_s=rate)

    def as_test(self, name: str, limit: Limit, trials: Sequence[Measured]) -> IoTest:
        reads, cached = self.name in READS, self.cached_share
        return IoTest(
            name=name,
            bytes_per_s=self.rate * self.block_bytes,
            operations_per_s=self.rate,
            latency=self.histogram.latency(),
            block_bytes=self.block_bytes,
            depth=self.depth,
            queue="aio" if self.uses_kernel_queue else "threads",
            operations=self.work.operations,
            cpu_s_per_operation=self.cpu_s / max(1, self.work.operations),
            limit="clients" if self.shortage else limit,
            cpu_shortage=self.shortage,
            cached_percent=100 * cached if reads and cached is not None else None,
            compared_percent=100 * self.compared_bytes / self.bytes if reads else None,
            by_depth=tuple(trial.point(trial.depth) for trial in trials),
            hosts=tuple(
                HostRate(host=h, operations_per_s=w.per_s) for h, w in self.by_host.items()
            ),
        )

    def _count(self, work: Work, bursts: Sequence[Burst]) -> None:
        if per_s := requests_per_s(bursts):
            work.operations += self._operations(bursts)
            work.seconds += sum(each.requests for each in bursts) / per_s

    def _operations(self, bursts: Iterable[Burst]) -> int:
        return sum(each.tasks if self.name == "list" else each.requests for each in bursts)

    def _shortage(self, cpu: CpuUse, threads: int) -> str | None:
        busy = cpu.reader_cores + (cpu.queued_cores or 0.0)
        if threads == 1 and busy >= _BUSY_SHARE:
            return f"A rank's one thread used or awaited a CPU {min(busy, 1):.0%} of the time."
        if self.block_bytes <= _SMALL_BYTES and cpu.reader_cores >= _BUSY_SHARE:
            return (
                f"A rank's {threads} threads kept {cpu.reader_cores:.1f} cores busy, and they "
                "share Python's interpreter lock."
            )
        return cpu_shortage(cpu, threads, _BUSY_SHARE)

    def _intervals(self, bursts: Sequence[Burst], start_s: float) -> Iterator[dict[str, Any]]:
        """A metadata operation has one row for each round."""
        width_s, ended = bursts[0].seconds / INTERVALS, np.sum([b.ended for b in bursts], axis=0)
        ended = ended[: int(max(each.last_end_s for each in bursts) / width_s) + 1]
        each_request = self._operations(bursts) / max(1, sum(each.requests for each in bursts))
        step = (
            INTERVALS if self.name in ON_OBJECTS else max(1, round(_SHORTEST_INTERVAL_S / width_s))
        )
        for first in range(0, len(ended), step):
            operations = float(ended[first : first + step].sum() * each_request)
            yield {
                "start_s": start_s + first * width_s,
                "duration_s": min(step, len(ended) - first) * width_s,
                "operations": operations,
                "bytes": operations * self.block_bytes,
            }
