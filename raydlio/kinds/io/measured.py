"""The figures of one test or trial, from what its ranks did."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raydlio.analysis.clients import cpu_shortage
from raydlio.analysis.warnings import cached_share
from raydlio.kinds.io.rank import Done
from raydlio.kinds.io.result import IoTest, Limit, Point
from raydlio.metrics.burst import INTERVALS, Burst, requests_per_s
from raydlio.metrics.latency import Histogram
from raydlio.metrics.usage import cpu_use
from raydlio.units import KIB

_BUSY_SHARE = 0.8
_SMALL_BYTES = 64 * KIB  # Up to here, most of a request's CPU time is under the interpreter lock.
_SHORTEST_INTERVAL_S = 0.2


@dataclass(frozen=True)
class Measured:
    name: str
    depth: int
    rounds: Sequence[Mapping[int, Done]]
    """Each has the ranks that took part."""

    def operations_per_s(self, ranks: Collection[int] | None = None) -> float:
        """Of these ranks, or of all."""
        operations = seconds = 0.0
        for by_rank in self.rounds:
            bursts = [by_rank[rank].burst for rank in ranks or by_rank]
            if per_s := requests_per_s(bursts):
                operations += sum(map(self._operations, bursts))
                seconds += sum(each.requests for each in bursts) / per_s
        return operations / seconds if seconds else 0.0

    @cached_property
    def rate(self) -> float:
        return self.operations_per_s()

    @cached_property
    def operations(self) -> int:
        return sum(map(self._operations, self._bursts))

    @cached_property
    def bytes(self) -> int:
        return sum(each.bytes for each in self._bursts)

    @cached_property
    def histogram(self) -> Histogram:
        return Histogram.merged(each.histogram for each in self._bursts)

    def slowest_median_s(self, ranks: Collection[int] | None = None) -> float:
        """Of a request, on the rank where that is longest."""
        last = self.rounds[-1]
        return max(last[rank].burst.histogram.median_s() for rank in ranks or last)

    def point(self, count: int, rate: float | None = None) -> Point:
        rate = self.rate if rate is None else rate
        return Point(count=count, bytes_per_s=rate * self.block_bytes, operations_per_s=rate)

    def shortage(self) -> str | None:
        """The evidence that the ranks had no CPU left to ask for more."""
        cpu = cpu_use([each.cpu for each in self._bursts])
        threads, busy = self._bursts[0].threads, cpu.reader_cores + (cpu.queued_cores or 0.0)
        if threads == 1 and busy >= _BUSY_SHARE:
            return f"A rank's one thread used or awaited a CPU {min(busy, 1):.0%} of the time."
        if self.block_bytes <= _SMALL_BYTES and cpu.reader_cores >= _BUSY_SHARE:
            return (
                f"A rank's {threads} threads kept {cpu.reader_cores:.1f} cores busy, and they "
                "share Python's interpreter lock."
            )
        return cpu_shortage(cpu, threads, _BUSY_SHARE)

    def as_test(self, name: str, limit: Limit, trials: Sequence[Measured]) -> IoTest:
        done = [each for by_rank in self.rounds for each in by_rank.values()]
        shortage, reads = self.shortage(), self.name in ("read", "randread")
        cached = cached_share((each.bytes, each.bytes_from_storage) for each in self._bursts)
        compared = sum(each.compared_bytes for each in done) / max(1, self.bytes)
        return IoTest(
            name=name,
            bytes_per_s=self.rate * self.block_bytes,
            operations_per_s=self.rate,
            latency=self.histogram.latency(),
            block_bytes=self.block_bytes,
            depth=self.depth,
            queue="aio" if all(each.uses_kernel_queue for each in done) else "threads",
            operations=self.operations,
            cpu_s_per_operation=sum(b.cpu.running_s for b in self._bursts)
            / max(1, self.operations),
            limit="clients" if shortage else limit,
            cpu_shortage=shortage,
            cached_percent=100 * cached if reads and cached is not None else None,
            compared_percent=100 * compared if reads else None,
            by_depth=tuple(trial.point(trial.depth) for trial in trials),
        )

    def intervals(self, name: str) -> Iterator[dict[str, Any]]:
        """The rows of the result's table."""
        for by_rank in self.rounds:
            bursts, start_s = [d.burst for d in by_rank.values()], by_rank[min(by_rank)].start_s
            requests, width_s = sum(each.requests for each in bursts), bursts[0].seconds / INTERVALS
            ended = np.sum([each.ended for each in bursts], axis=0)
            ended = ended[: int(max(each.last_end_s for each in bursts) / width_s) + 1]
            each_request = sum(map(self._operations, bursts)) / max(1, requests)
            step = max(1, round(_SHORTEST_INTERVAL_S / width_s))
            for first in range(0, len(ended), step):
                operations = float(ended[first : first + step].sum() * each_request)
                yield {
                    "test": name,
                    "start_s": start_s + first * width_s,
                    "duration_s": min(step, len(ended) - first) * width_s,
                    "operations": operations,
                    "bytes": operations * self.block_bytes,
                }

    @cached_property
    def _bursts(self) -> list[Burst]:
        return [each.burst for by_rank in self.rounds for each in by_rank.values()]

    @property
    def block_bytes(self) -> int:
        return self.bytes // max(1, self.operations)

    def _operations(self, burst: Burst) -> int:
        return burst.tasks if self.name == "list" else burst.requests
