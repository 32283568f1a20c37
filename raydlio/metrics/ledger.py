"""The driver's account of a run: the ranks' tallies, merged by host as each epoch ends."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, pairwise
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raydlio.metrics.evidence import CpuUse, Evidence, HostEvidence, Latency, Probe, SlowRead
from raydlio.metrics.latency import EDGES_S, Histogram
from raydlio.metrics.losses import Idleness
from raydlio.metrics.reads import SLOWEST_READS, Read, ReadTally
from raydlio.metrics.records import EpochTally
from raydlio.metrics.timeline import timeline_table
from raydlio.metrics.usage import HostSample, cpu_use
from raydlio.plan.hosts import HostPlan

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLED_READS = 100_000
_SAMPLED_READS_OF_A_RANK = 5_000
_WORST_HOSTS = 3
_FOLDED = ReadTally()
_BEFORE_SAVING = ("start_s", "wait_s", "compute_s", "barrier_s")


def sampled_reads(ranks: int, epochs: int) -> int:
    """How many reads a rank keeps one by one in each training epoch."""
    return min(_SAMPLED_READS // (ranks * epochs), _SAMPLED_READS_OF_A_RANK)


@dataclass
class _Host:
    plan: HostPlan
    ranks: slice
    histogram: Histogram = dataclasses.field(default_factory=Histogram)
    tallies: list[EpochTally] = dataclasses.field(default_factory=list)
    samples: list[HostSample] = dataclasses.field(default_factory=list)


class _Supply(NamedTuple):
    """An epoch's compute time, and the span in which its slowest rank read."""

    compute_s: float
    start_s: float
    end_s: float


class Ledger:
    def __init__(self, hosts: Sequence[HostPlan]) -> None:
        bounds = pairwise(accumulate((host.ranks for host in hosts), initial=0))
        self._hosts = [_Host(h, slice(*b)) for h, b in zip(hosts, bounds, strict=True)]
        self.tallies: list[EpochTally] = []
        """Of training and evaluation, without their reads."""
        self.epochs: list[int] = []
        """The training epochs that were entered."""
        self._supplies: list[_Supply] = []
        self._open_s = 0.0
        self._slowest: list[SlowRead] = []
        self._sample: list[tuple[int, Read]] = []

    def enter(self, tallies: Sequence[EpochTally]) -> None:
        """One epoch's tallies, in the order of the ranks."""
        light = [replace(tally, reads=_FOLDED) for tally in tallies]
        self.tallies += light
        for host in self._hosts:
            host.samples += tallies[host.ranks][0].host_samples
        if tallies[0].phase != "train":
            return
        for host in self._hosts:
            host.tallies += light[host.ranks]
            for tally in tallies[host.ranks]:
                self._enter_reads(host, tally.rank, tally.reads)
        self._slowest = heapq.nlargest(SLOWEST_READS, self._slowest, lambda read: read.duration_s)
        last = max(tallies, key=lambda tally: tally.reads.last_end_s - tally.start_s)
        compute_s = fmean(tally.planned_compute_s for tally in tallies)
        if compute_s and last.reads.last_end_s > last.start_s:
            self._supplies.append(_Supply(compute_s, last.start_s, last.reads.last_end_s))
        self.epochs.append(tallies[0].epoch)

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
        self, steps: pa.Table, idle: Idleness, hosts: Sequence[HostEvidence], probe: Probe | None
    ) -> Evidence:
        tallies = [tally for host in self._hosts for tally in host.tallies]
        histogram = Histogram.merged(host.histogram for host in self._hosts)
        latency, fetched = histogram.latency(), _from_storage(tallies)
        bytes_read = sum(tally.bytes_read for tally in tallies)
        planned_s = sum(tally.planned_compute_s for tally in tallies)
        cached_percent = None
        if fetched is not None and bytes_read:
            cached_percent = max(0.0, 100 - 100 * fetched / bytes_read)
        return Evidence(
            loss=idle.loss,
            sustained_percent=self.sustained_percent(steps),
            latency=latency,
            open_percent=100 * self._open_s / histogram.total_s if latency else None,
            mean_request_bytes=bytes_read / latency.reads if latency else None,
            mean_reads_in_flight=histogram.total_s / sum(t.cpu.duration_s for t in tallies),
            slowest_reads=tuple(self._slowest),
            bytes_from_storage=fetched,
            cached_percent=cached_percent,
            late_wake_mean_s=sum(tally.late_wake_s for tally in tallies) / idle.sleeps,
            late_wake_max_s=max(tally.latest_wake_s for tally in tallies),
            oversleep_percent=100 * (idle.slept_s / planned_s - 1) if planned_s else 0.0,
            cpu=cpu_use([tally.cpu for tally in tallies]),
            worst_hosts=tuple(heapq.nlargest(_WORST_HOSTS, hosts, lambda h: h.held_up_percent)),
            probe=probe,
        )

    def hosts(self, idle: Idleness) -> list[HostEvidence]:
        return [_host_evidence(host, idle) for host in self._hosts]

    def tables(self, steps: pa.Table, hosts: Sequence[HostEvidence]) -> dict[str, pa.Table]:
        """By the names of the result's fields."""
        plans, samples = [h.plan for h in self._hosts], [h.samples for h in self._hosts]
        return {
            "reads": self._reads_table(),
            "latencies": self._latencies_table(),
            "host_figures": _hosts_table(hosts),
            "timeline": timeline_table(steps, plans, samples),
        }

    def _enter_reads(self, host: _Host, rank: int, reads: ReadTally) -> None:
        host.histogram.merge(reads.histogram)
        self._open_s += reads.open_s
        self._sample += [(rank, read) for read in reads.sample]
        self._slowest += [
            SlowRead(
                rank=rank,
                host=host.plan.name,
                file=_text(read.file),
                start_s=read.start_s,
                duration_s=read.duration_s,
                bytes=read.bytes,
            )
            for read in reads.slowest
        ]

    def _reads_table(self) -> pa.Table:
        import pyarrow as pa

        reads = [read for _, read in self._sample]
        columns = {
            "rank": pa.array([rank for rank, _ in self._sample], pa.int32()),
            "lane": pa.array([read.lane for read in reads], pa.int32()),
            "start_s": pa.array([read.start_s for read in reads], pa.float64()),
            "duration_s": pa.array([read.duration_s for read in reads], pa.float64()),
            "bytes": pa.array([read.bytes for read in reads], pa.int64()),
            "file": pa.array([_text(read.file) for read in reads], pa.string()),
        }
        return pa.table(columns).sort_by("start_s")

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


def _text(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which Parquet and JSON cannot."""
    return name.encode(errors="backslashreplace").decode()


def _from_storage(tallies: Sequence[EpochTally]) -> int | None:
    known = [t.bytes_from_storage for t in tallies if t.bytes_from_storage is not None]
    return sum(known) if len(known) == len(tallies) else None


def _host_evidence(host: _Host, idle: Idleness) -> HostEvidence:
    epochs = [tally.host_samples for tally in host.tallies if tally.host_samples]
    spans = (np.subtract(samples[-1], samples[0]) for samples in epochs)
    grown = HostSample(*sum(spans, np.zeros(len(HostSample._fields))).tolist())
    available = (int(sample.memory_available_bytes) for sample in host.samples)
    return HostEvidence(
        host=host.plan.name,
        ranks=host.plan.ranks,
        bytes_read=sum(tally.bytes_read for tally in host.tallies),
        bytes_from_storage=_from_storage(host.tallies),
        latency=host.histogram.latency(),
        wait_percent=float(idle.wait_percent[host.ranks].mean()),
        held_up_percent=float(idle.held_up_percent[host.ranks].sum()),
        cpu=cpu_use([tally.cpu for tally in host.tallies]),
        cpu_percent=100 * grown.cpu_busy_s / grown.cpu_total_s if grown.cpu_total_s else None,
        network_in_bytes_per_s=grown.network_in_bytes / grown.at_s if grown.at_s else None,
        network_out_bytes_per_s=grown.network_out_bytes / grown.at_s if grown.at_s else None,
        memory_available_bytes=min(available, default=None),
        rank_memory_bytes=max(tally.peak_memory_bytes for tally in host.tallies),
    )


def _hosts_table(hosts: Sequence[HostEvidence]) -> pa.Table:
    import pyarrow as pa

    rows = [asdict(host) for host in hosts]
    for row in rows:
        for name, kind in (("latency", Latency), ("cpu", CpuUse)):
            row |= row.pop(name) or dict.fromkeys(each.name for each in dataclasses.fields(kind))
    return pa.Table.from_pylist(rows)
