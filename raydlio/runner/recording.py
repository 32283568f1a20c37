"""Keeps the record of a run's operations during its timing, and says what befalls them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.analysis.case import HostRequests
from raydlio.analysis.incidents import find_incidents
from raydlio.analysis.warnings import of_clients, of_incidents
from raydlio.metrics.latency import Histogram
from raydlio.metrics.operations import HostCpu, OperationRecord
from raydlio.metrics.progress import Observer, Progress
from raydlio.rank import recording as tasks
from raydlio.runner.job import ResultT

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_LOOK_EVERY_S = 2.0
_MOST_CPU_SHARE = 0.01


@contextlib.contextmanager
def recording(group: RankGroup) -> Iterator[None]:
    """Fills `group.operations`. After a failure, `group.collect` brings its last rows."""
    group.all(tasks.start)
    record = OperationRecord([group.host_of(rank) for rank in range(group.ranks)], time.time())
    observer, group.operations = group.observer, record
    group.observer = _Announcer(observer, record)
    try:
        yield
    finally:
        group.observer = observer
    used = group.all(tasks.stop)
    group.collect()
    record.cpu = [
        _host_cpu(facts.name, facts.cpus, used[first : first + facts.ranks])
        for facts, first in zip(group.facts, group.leaders, strict=True)
    ]


def with_incidents(result: ResultT, record: OperationRecord) -> ResultT:
    """The result of any kind, with what befell its operations and the warnings of that."""
    found = find_incidents(record)
    warnings = (*of_incidents(found), *of_clients(record.cpu, result.diagnosis), *result.warnings)
    return replace(result, warnings=warnings, **found._asdict())


def _host_cpu(name: str, cpus: int, ranks: Sequence[tasks.CpuTaken]) -> HostCpu:
    cores, machine = sum(rank.cores for rank in ranks), ranks[0]
    others_share = max(0.0, machine.busy_share - cores / machine.cpus)
    niceness, queued_share = max((rank.niceness, rank.queued_share) for rank in ranks)
    return HostCpu(name, len(ranks), cpus, cores, others_share, niceness, queued_share)


def by_host(group: RankGroup, requests: Sequence[tuple[int, int, Histogram]]) -> list[HostRequests]:
    """`requests` has a rank, its bytes and its histogram in each row."""
    rows: dict[str, list[tuple[int, Histogram]]] = {}
    for rank, size_bytes, histogram in requests:
        rows.setdefault(group.host_of(rank), []).append((size_bytes, histogram))
    return [
        HostRequests(
            host=host,
            bytes=sum(size_bytes for size_bytes, _ in own),
            histogram=Histogram.merged(histogram for _, histogram in own),
        )
        for host, own in rows.items()
    ]


class _Announcer(Observer):
    """Notes the first failed request, each slowdown as it shows, and each outage once it ends."""

    def __init__(self, inner: Observer, record: OperationRecord) -> None:
        self._inner, self._record = inner, record
        self._due_at = time.monotonic() + _LOOK_EVERY_S
        self._outages_until_s = self._slowdowns_until_s = -1.0
        self._has_failed = False

    def note(self, text: str) -> None:
        self._inner.note(text)

    def progress(self, progress: Progress) -> None:
        self._inner.progress(progress)
        if (now := time.monotonic()) < self._due_at:
            return
        outages, slowdowns, failed = find_incidents(self._record)
        if failed and not self._has_failed:
            self._has_failed = True
            self.note(f"a request failed, and the run goes on: {failed.messages[0]}")
        for outage in () if self._record.has_ongoing_stops else outages:
            if outage.start_s > self._outages_until_s:
                self._outages_until_s = outage.end_s
                self.note(f"outage: {outage}")
        for slowdown in slowdowns:
            if slowdown.start_s > self._slowdowns_until_s:
                self.note(f"slowdown, so far: {slowdown}")
            self._slowdowns_until_s = max(self._slowdowns_until_s, slowdown.end_s)
        self._due_at = now + max(_LOOK_EVERY_S, (time.monotonic() - now) / _MOST_CPU_SHARE)
