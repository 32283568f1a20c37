"""A run's totals on the driver: the ranks' counters, merged by host as each epoch ends."""

from __future__ import annotations

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from statistics import fmean, median_low
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.analysis.case import HostRequests
from raydlio.analysis.judge import SLOW_FACTOR
from raydlio.analysis.storage_limits import has_few_outliers
from raydlio.config.host_plan import HostPlan
from raydlio.kinds.training.diagnosis.evidence import (
    Evidence,
    HostEvidence,
    SlowRank,
    SlowRead,
)
from raydlio.kinds.training.diagnosis.losses import IdleTime
from raydlio.kinds.training.diagnosis.operations import OperationTotals
from raydlio.kinds.training.diagnosis.warnings import cached_share
from raydlio.metrics.latency import EDGES_S, Histogram, Latency
from raydlio.metrics.probe import Probe
from raydlio.metrics.reads import SLOWEST_READS, Read, ReadCounters, file_text, reads_table
from raydlio.metrics.records import EpochCounters
from raydlio.metrics.timeline import timeline_table
from raydlio.metrics.usage import CpuUse, HostSample, cpu_use

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLED_READS = 100_000
_SAMPLED_READS_OF_A_RANK = 5_000
_WORST_HOSTS = 3
_MOST_HOST_SAMPLES = 960
_BEFORE_SAVING = ("start_s", "wait_s", "compute_s", "barrier_s")


def sampled_reads(ranks: int, epochs: int) -> int:
    """How many reads a rank keeps one by one in each training epoch."""
    return min(_SAMPLED_READS // (ranks * epochs), _SAMPLED_READS_OF_A_RANK)


@dataclass
class _Host:
    plan: HostPlan
    ranks: slice
    histogram: Histogram = dataclasses.field(default_factory=Histogram)
    counters: list[EpochCounters] = dataclasses.field(default_factory=list)
    """Each rank's, over all training epochs."""
    grown: NDArray[np.float64] = dataclasses.field(
        default_factory=lambda: np.zeros(len(HostSample._fields))
    )
    """By how much its counters grew in those epochs."""
    samples: list[HostSample] = dataclasses.field(default_factory=list)


class _Supply(NamedTuple):
    """An epoch's compute time, and the span in which its slowest rank read."""

    compute_s: float
    start_s: float
    end_s: float


class RunTotals:
    def __init__(self, hosts: Sequence[HostPlan]) -> None:
        bounds = pairwise(accumulate((host.ranks for host in hosts), initial=0))
        self._hosts = [_Host(h, slice(*b)) for h, b in zip(hosts, bounds, strict=True)]
        self.counters: list[EpochCounters] = []
        """Each rank's, over training and evaluation."""
        self.entered = self.epochs = 0
        """How many counters went into those, and how many training epochs."""
        self.most_epoch_bytes = 0
        self.first_batches_s = 0.0
        """See `TimeSpent.first_batches_s`."""
        self._supplies: list[_Supply] = []
        self.requests = OperationTotals()
        self._by_endpoint: dict[str, OperationTotals] = defaultdict(OperationTotals)
        self._typical_s: dict[int, float] = defaultdict(float)
        """Each rank's typical read, summed over the epochs. The next is of its median read."""
        self._median_s: dict[int, float] = defaultdict(float)
        self._maybe_unlucky: set[int] = set()
        """The ranks that had a few outliers in some epoch."""
        self._slowest: list[SlowRead] = []
        self._sample: list[tuple[int, Read]] = []

    @property
    def planned_s(self) -> float:
        return sum(counter.planned_compute_s for counter in self.counters)

    def enter(self, counters: Sequence[EpochCounters], steps: pa.Table) -> None:
        """One epoch's counters, in the order of the ranks, and its step records."""
        self.counters, self.entered = _added(self.counters, counters), self.entered + len(counters)
        self.most_epoch_bytes = max(self.most_epoch_bytes, sum(c.bytes_read for c in counters))
        self.first_batches_s += _lead_kept_s(counters, steps)
        for host in self._hosts:
            host.samples += counters[host.ranks][0].host_samples
            if len(host.samples) > _MOST_HOST_SAMPLES:  # They are running totals.
                del host.samples[1:-1:2]
        if counters[0].phase != "train":
            return
        for host in self._hosts:
            host.counters = _added(host.counters, counters[host.ranks])
            if samples := counters[host.ranks][0].host_samples:
                host.grown += np.subtract(samples[-1], samples[0])
            for counter in counters[host.ranks]:
                self._enter_reads(host, counter.rank, counter.reads)
        for counter in counters:
            self.requests.enter(counter)
            if counter.endpoint:
                self._by_endpoint[counter.endpoint].enter(counter)
        self._slowest = heapq.nlargest(SLOWEST_READS, self._slowest, lambda read: read.duration_s)
        last = max(counters, key=lambda counter: counter.reads.last_end_s - counter.start_s)
        compute_s = fmean(counter.planned_compute_s for counter in counters)
        if compute_s and last.reads.last_end_s > last.start_s:
            self._supplies.append(_Supply(compute_s, last.start_s, last.reads.last_end_s))
        self.epochs += 1

    def sustained_percent(self, steps: pa.Table) -> float | None:
        """Checkpoints are left out: they hold the readers up through no fault of the reads."""
        rows = np.flatnonzero(steps["checkpoint_s"].to_numpy())
        began_s = np.sum([steps[name].take(rows).to_numpy() for name in _BEFORE_SAVING], axis=0)
        ended_s = began_s + steps["checkpoint_s"].take(rows).to_numpy()
        ranks = self._hosts[-1].ranks.stop

        def percent(supply: _Supply) -> float:
            span = (supply.start_s, supply.end_s)
            paused_s = float((ended_s.clip(*span) - began_s.clip(*span)).sum()) / ranks
            reading_s = supply.end_s - supply.start_s - paused_s
            return 100 * (supply.compute_s / max(reading_s, supply.compute_s))

        return fmean(map(percent, self._supplies)) if self._supplies else None

    def evidence(
        self, steps: pa.Table, idle: IdleTime, hosts: Sequence[HostEvidence], probe: Probe | None
    ) -> Evidence:
        counters = [counter for host in self._hosts for counter in host.counters]
        histogram = self.requests.reads
        latency, fetched = histogram.latency(), _from_storage(counters)
        bytes_read = sum(counter.bytes_read for counter in counters)
        planned_s = sum(counter.planned_compute_s for counter in counters)
        cached = cached_share(counters)
        duration_s = (
            sum(counter.cpu.duration_s for counter in counters) / self._hosts[-1].ranks.stop
        )
        return Evidence(
            loss=idle.loss,
            sustained_percent=self.sustained_percent(steps),
            latency=latency,
            open_percent=100 * self.requests.opens.total_s / histogram.total_s if latency else None,
            mean_request_bytes=bytes_read / latency.reads if latency else None,
            mean_reads_in_flight=histogram.total_s / sum(t.cpu.duration_s for t in counters),
            slowest_reads=tuple(self._slowest),
            bytes_from_storage=fetched,
            cached_percent=None if cached is None else 100 * cached,
            late_wake_mean_s=sum(counter.late_wake_s for counter in counters) / idle.sleeps,
            late_wake_max_s=max(counter.latest_wake_s for counter in counters),
            oversleep_percent=100 * (idle.slept_s / planned_s - 1) if planned_s else 0.0,
            cpu=cpu_use([counter.cpu for counter in counters]),
            worst_hosts=tuple(heapq.nlargest(_WORST_HOSTS, hosts, lambda h: h.held_up_percent)),
            probe=probe,
            operations=self.requests.operations(duration_s) if latency else None,
            endpoints=tuple(
                totals.of_endpoint(endpoint, duration_s)
                for endpoint, totals in sorted(self._by_endpoint.items())
            ),
            slow_rank=self._slow_rank(idle),
        )

    def hosts(self, idle: IdleTime) -> list[HostEvidence]:
        return [_host_evidence(host, idle) for host in self._hosts]

    def requests_by_host(self, idle: IdleTime) -> list[HostRequests]:
        return [
            HostRequests(
                host=host.plan.name,
                bytes=sum(counter.bytes_read for counter in host.counters),
                histogram=host.histogram,
                held_up_percent=float(idle.held_up_percent[host.ranks].sum()),
            )
            for host in self._hosts
        ]

    def tables(self, steps: pa.Table, hosts: Sequence[HostEvidence]) -> dict[str, pa.Table]:
        """By the names of the result's fields."""
        plans, samples = [h.plan for h in self._hosts], [h.samples for h in self._hosts]
        return {
            "reads": reads_table(self._sample),
            "latencies": self._latencies_table(),
            "host_figures": _hosts_table(hosts),
            "timeline": timeline_table(steps, plans, samples),
        }

    def _slow_rank(self, idle: IdleTime) -> SlowRank | None:
        typical_s = {rank: total_s / self.epochs for rank, total_s in self._typical_s.items()}
        median_s = median_low(typical_s.values() or [0.0])
        slow = [rank for rank, seconds in typical_s.items() if seconds > SLOW_FACTOR * median_s]
        usual_s = median_low(self._median_s.values() or [0.0])
        slow = [
            rank
            for rank in slow
            if self._median_s[rank] > SLOW_FACTOR * usual_s or rank not in self._maybe_unlucky
        ]
        if not slow:
            return None
        worst = max(slow, key=lambda rank: idle.held_up_percent[rank])
        return SlowRank(
            rank=worst,
            host=next(host.plan.name for host in self._hosts if worst < host.ranks.stop),
            endpoint=self.counters[worst].endpoint,
            typical_s=typical_s[worst],
            median_rank_s=median_s,
            slow_ranks=len(slow),
            held_up_percent=float(idle.held_up_percent[slow].sum()),
        )

    def _enter_reads(self, host: _Host, rank: int, reads: ReadCounters) -> None:
        host.histogram.merge(reads.histogram)
        if (typical_s := reads.histogram.typical_s()) is not None:
            self._typical_s[rank] += typical_s
            self._median_s[rank] += reads.histogram.median_s()
            if has_few_outliers(reads.histogram):
                self._maybe_unlucky.add(rank)
        self._sample += [(rank, read) for read in reads.sample]
        self._slowest += [
            SlowRead(
                rank=rank,
                host=host.plan.name,
                file=file_text(read.file),
                start_s=read.start_s,
                duration_s=read.duration_s,
                bytes=read.bytes,
            )
            for read in reads.slowest
        ]

    def _latencies_table(self) -> pa.Table:
        import pyarrow as pa

        counts = np.array([host.histogram.counts for host in self._hosts])
        hosts, buckets = np.nonzero(counts)
        return pa.table(
            {
                "host": pa.array([host.plan.name for host in self._hosts]).take(hosts),
                "low_s": EDGES_S[buckets],
                "high_s": EDGES_S[buckets + 1],
                "reads": counts[hosts, buckets],
            }
        )


def _added(sums: Sequence[EpochCounters], counters: Sequence[EpochCounters]) -> list[EpochCounters]:
    return [new.added_to(sums[place] if sums else None) for place, new in enumerate(counters)]


def _lead_kept_s(counters: Sequence[EpochCounters], steps: pa.Table) -> float:
    """The wait for the first batch, but no more than the steps went on after the last read.

    On storage that is too slow, the reads go on to the end, and nothing is forgiven.
    """
    first_s = float(steps["wait_s"].to_numpy()[steps["step"].to_numpy() == 1].max())
    end_s = float(np.sum([steps[name].to_numpy() for name in _BEFORE_SAVING], axis=0).max())
    return max(0.0, min(first_s, end_s - max(counter.reads.last_end_s for counter in counters)))


def _from_storage(counters: Sequence[EpochCounters]) -> int | None:
    known = [t.bytes_from_storage for t in counters if t.bytes_from_storage is not None]
    return sum(known) if len(known) == len(counters) else None


def _host_evidence(host: _Host, idle: IdleTime) -> HostEvidence:
    grown = HostSample(*host.grown.tolist())
    available = (int(sample.memory_available_bytes) for sample in host.samples)
    return HostEvidence(
        host=host.plan.name,
        ranks=host.plan.ranks,
        bytes_read=sum(counter.bytes_read for counter in host.counters),
        bytes_from_storage=_from_storage(host.counters),
        latency=host.histogram.latency(),
        wait_percent=float(idle.wait_percent[host.ranks].mean()),
        held_up_percent=float(idle.held_up_percent[host.ranks].sum()),
        cpu=cpu_use([counter.cpu for counter in host.counters]),
        cpu_percent=_cpu_percent(grown),
        network_in_bytes_per_s=grown.network_in_bytes / grown.at_s if grown.at_s else None,
        network_out_bytes_per_s=grown.network_out_bytes / grown.at_s if grown.at_s else None,
        memory_available_bytes=min(available, default=None),
        rank_memory_bytes=max(counter.peak_memory_bytes for counter in host.counters),
    )


def _hosts_table(hosts: Sequence[HostEvidence]) -> pa.Table:
    import pyarrow as pa

    rows = [asdict(host) for host in hosts]
    for row in rows:
        for name, kind in (("latency", Latency), ("cpu", CpuUse)):
            row |= row.pop(name) or dict.fromkeys(each.name for each in dataclasses.fields(kind))
    return pa.Table.from_pylist(rows)


def _cpu_percent(grown: HostSample) -> float | None:
    """Rounding would put a host that never idles just above 100."""
    return min(100.0, 100 * grown.cpu_busy_s / grown.cpu_total_s) if grown.cpu_total_s else None
