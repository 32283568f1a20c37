"""When a run's I/O stopped, slowed down or failed, from its record of operations."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydlio.analysis.slowdowns import LEAST_S, find_slowdowns, when
from raydlio.metrics.intervals import Floats, union
from raydlio.metrics.operations import BYTES, REQUESTS, Failures, OperationRecord, Stop
from raydlio.results.incidents import FailedRequests, Outage, Slowdown

_TIMES_A_REQUEST = 4
_TIMES_ITS_BYTES = 3  # The time that the awaited bytes take otherwise.
_TOGETHER_S = 1.0
_TRICKLE = 0.25  # Of a host's rate. While its other ranks get more, one that waits is only last.
_MOST_OUTAGES = 1000


class Incidents(NamedTuple):
    """Under the names that a result has for them."""

    outages: tuple[Outage, ...] = ()
    slowdowns: tuple[Slowdown, ...] = ()
    failed_requests: FailedRequests | None = None


def find_incidents(record: OperationRecord) -> Incidents:
    outages = find_outages(record)
    return Incidents(outages, find_slowdowns(record, outages), _failed_requests(record))


def find_outages(record: OperationRecord) -> tuple[Outage, ...]:
    """Stops that the storage's usual pace does not explain. The longest, if there are very many."""
    by_phase: dict[str, list[Stop]] = defaultdict(list)
    for stop in record.stops:
        by_phase[stop.phase].append(stop)
    ranks_on, found = Counter(record.host_of_rank), list[Stop]()
    for phase, stops in by_phase.items():
        series = record.series.get(phase)
        total = np.zeros((1, 4)) if series is None else series.sum(axis=0)
        for together in _ending_together(stops):
            if _is_unusual(together, total, record.interval_s):
                found += _of_idle_hosts(together, record, ranks_on, series)
    outages = [_outage(together, record) for together in _overlapping(found)]
    longest = sorted(outages, key=lambda outage: -outage.duration_s)[:_MOST_OUTAGES]
    return tuple(sorted(longest, key=lambda outage: outage.start_s))


def _overlapping(stops: Iterable[Stop]) -> Iterator[list[Stop]]:
    together: list[Stop] = []
    end_s = 0.0
    for stop in sorted(stops, key=lambda stop: stop.start_s):
        if together and stop.start_s >= end_s:
            yield together
            together = []
        together.append(stop)
        end_s = max(end_s, stop.end_s)
    if together:
        yield together


def _ending_together(stops: Iterable[Stop]) -> Iterator[list[Stop]]:
    """An outage ends for all ranks at about one moment."""
    together: list[Stop] = []
    for stop in sorted(stops, key=lambda stop: stop.end_s):
        if together and stop.end_s > together[0].end_s + _TOGETHER_S:
            yield together
            together = []
        together.append(stop)
    if together:
        yield together


def _is_unusual(stops: Sequence[Stop], intervals: Floats, width_s: float) -> bool:
    """Slow storage also answers nothing for seconds, but it does so for every request."""
    longest = max(stops, key=lambda stop: stop.end_s - stop.start_s)
    duration_s = longest.end_s - longest.start_s
    if duration_s < LEAST_S or longest.is_pause:
        return duration_s >= LEAST_S
    own = np.sum([(stop.bytes, stop.requests, stop.waited_s, 0) for stop in stops], axis=0)
    others = (intervals.sum(axis=0) - own).clip(0)
    # Buffers take a file's bytes at once, so only as much again tells how long its sync takes.
    if not others[REQUESTS] or (longest.is_sync and others[BYTES] < 0.9 * own[BYTES]):
        return False
    first, last = int(longest.start_s / width_s), int(longest.end_s / width_s)
    reach, each_bytes = math.ceil(duration_s / width_s), longest.bytes / longest.requests
    # The pace may have changed during the run, so the time just before and after counts too.
    nearby = (intervals[max(0, first - reach) : first], intervals[last + 1 :][:reach])
    sums = (each.sum(axis=0) for each in nearby)
    paces = [
        others,
        *(s for s in sums if s[REQUESTS] > longest.requests and s[BYTES] >= each_bytes),
    ]
    return all(
        duration_s * requests >= _TIMES_A_REQUEST * waited_s
        and duration_s * size >= _TIMES_ITS_BYTES * each_bytes * waited_s
        for size, requests, waited_s, _ in paces
    )


def _of_idle_hosts(
    stops: Sequence[Stop], record: OperationRecord, ranks_on: Counter[str], series: Floats | None
) -> Iterator[Stop]:
    by_host: dict[str, list[Stop]] = defaultdict(list)
    for stop in stops:
        by_host[record.host_of_rank[stop.rank]].append(stop)
    for host, own in by_host.items():
        if series is None:
            yield from own
            continue
        longest = max(own, key=lambda stop: stop.end_s - stop.start_s)
        of_host = series[record.hosts.index(host)]
        sizes, usual = of_host[:, BYTES], of_host[of_host.any(axis=1), BYTES].mean()
        first = math.ceil(longest.start_s / record.interval_s) + 1
        inside = sizes[first : max(first, int(longest.end_s / record.interval_s) - 1)]
        if not len(inside):
            yield from own if len({stop.rank for stop in own}) == ranks_on[host] else ()
        elif inside.mean() <= _TRICKLE * usual:
            yield from own


def _outage(stops: Sequence[Stop], record: OperationRecord) -> Outage:
    start_s, end_s = min(s.start_s for s in stops), max(s.end_s for s in stops)
    paused = union((stop.start_s, stop.end_s) for stop in stops if stop.is_pause)
    most_of_rank: dict[int, int] = defaultdict(int)
    for stop in stops:
        most_of_rank[stop.rank] = max(most_of_rank[stop.rank], stop.requests)
    return Outage(
        **when(record, start_s, end_s, {record.host_of_rank[stop.rank] for stop in stops}),
        requests=sum(most_of_rank.values()),
        clients_paused=sum(end - start for start, end in paused) > (end_s - start_s) / 2,
    )


def _failed_requests(record: OperationRecord) -> FailedRequests | None:
    if not record.failures:
        return None
    total = Failures()
    for failures in sorted(record.failures.values(), key=lambda each: each.first_s):
        total.merge(failures)
    return FailedRequests(
        **when(record, total.first_s, total.last_s, set(record.failures)),
        count=total.count,
        skipped_samples=total.skipped_samples,
        messages=tuple(total.messages),
    )
