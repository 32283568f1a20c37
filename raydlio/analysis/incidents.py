"""When a run's I/O stopped, slowed down or failed, from its record of operations."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.metrics.intervals import seconds_inside, union
from raydlio.metrics.operations import Failures, OperationRecord, Stop
from raydlio.results.incidents import FailedRequests, Outage, Slowdown

Floats = NDArray[np.float64]

LEAST_S = 2.0
"""Anything shorter shows in the latencies."""
_TIMES_A_REQUEST = 4
_TOGETHER_S = 1.0
_TRICKLE = 0.25  # Of a host's rate. While its other ranks get more, one that waits is only last.
_MOST_OUTAGES = 1000
_MOST_SLOWDOWNS = 10  # Of each phase.
_FALL = 2.0
_SLOWER_REQUESTS = 1.5
_SMALLER_REQUESTS = 3  # A job that reads headers for a while gets fewer bytes from any storage.
_WAITING_SHARE = 0.8
_FEWEST_REQUESTS = 8
_LEAST_USUAL_S = 1.0
_BYTES, _REQUESTS, _WAITED = range(3)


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
        total = np.zeros((1, 3)) if series is None else series.sum(axis=0)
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
    totals = intervals.sum(axis=0)
    awaited_bytes = sum(stop.bytes for stop in stops)
    other_bytes = totals[_BYTES] - awaited_bytes
    other_requests = totals[_REQUESTS] - sum(stop.requests for stop in stops)
    other_s = max(0.0, totals[_WAITED] - sum(stop.waited_s for stop in stops))
    # Buffers take a file's bytes at once, so only as much again tells how long its sync takes.
    if other_requests < 1 or (longest.is_sync and other_bytes < 0.9 * awaited_bytes):
        return False
    usual_s = other_s / other_requests
    first, last = int(longest.start_s / width_s), int(longest.end_s / width_s)
    reach, each_bytes = math.ceil(duration_s / width_s), longest.bytes / longest.requests
    if each_bytes:
        usual_s = max(usual_s, each_bytes * other_s / other_bytes if other_bytes > 0 else math.inf)
    for nearby in (intervals[max(0, first - reach) : first], intervals[last + 1 :][:reach]):
        size, requests, waited_s = nearby.sum(axis=0)  # The pace may have changed during the run.
        if requests > longest.requests and size:
            usual_s = max(usual_s, waited_s / requests, waited_s * min(1, each_bytes / size))
    return bool(duration_s >= _TIMES_A_REQUEST * usual_s)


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
        sizes, usual = of_host[:, _BYTES], of_host[of_host.any(axis=1), _BYTES].mean()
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
        **_when(record, start_s, end_s, {record.host_of_rank[stop.rank] for stop in stops}),
        requests=sum(most_of_rank.values()),
        clients_paused=sum(end - start for start, end in paused) > (end_s - start_s) / 2,
    )


def find_slowdowns(record: OperationRecord, outages: Sequence[Outage]) -> tuple[Slowdown, ...]:
    """The rate also follows what the job asks for, so only the time counts in which it waits."""
    found = (each for phase in record.series for each in _slowdowns(record, phase, outages))
    return tuple(sorted(found, key=lambda slowdown: slowdown.start_s))


def _slowdowns(
    record: OperationRecord, phase: str, outages: Sequence[Outage]
) -> Iterator[Slowdown]:
    series, width_s = record.series[phase], record.interval_s
    total = series.sum(axis=0)
    edges_s: Floats = np.arange(len(total) + 1, dtype=np.float64) * width_s
    out = seconds_inside(edges_s[:-1], edges_s[1:], [(o.start_s, o.end_s) for o in outages])
    left = np.flatnonzero(total.any(axis=1) & (out == 0))
    syncs = union((stop.start_s, stop.end_s) for stop in record.stops if stop.is_sync)
    for _ in range(_MOST_SLOWDOWNS):
        if not (span := _slowest_stretch(total[left], width_s)):
            return
        slow, left = left[span], np.delete(left, span)
        usual, during = _rate(total[left], width_s), _rate(total[slow], width_s)
        sync_s = seconds_inside(edges_s[slow], edges_s[slow + 1], syncs).sum()
        if sync_s > len(slow) * width_s / 2 or not _is_steady(total[slow], width_s, usual):
            return
        with np.errstate(divide="ignore", invalid="ignore"):
            now, before = (series[:, each].sum(axis=1) for each in (slow, left))
            slower = now[:, _WAITED] / now[:, _BYTES] * before[:, _BYTES] / before[:, _WAITED]
        if not (
            hosts := {h for h, x in zip(record.hosts, slower, strict=True) if x >= _SLOWER_REQUESTS}
        ):
            return
        yield Slowdown(
            **_when(record, edges_s[slow[0]], edges_s[slow[-1] + 1], hosts),
            phase=phase,
            bytes_per_s=during,
            usual_bytes_per_s=usual,
        )


def _rate(intervals: Floats, width_s: float) -> float:
    """Over the time in which any request may have been waiting, so never too high."""
    waiting_s = float(np.minimum(intervals[:, _WAITED], width_s).sum())
    return float(intervals[:, _BYTES].sum()) / waiting_s if waiting_s else 0.0


def _slowest_stretch(intervals: Floats, width_s: float) -> slice | None:
    """The intervals in a row whose rate differs most from the rest, if it is under half of it."""
    columns = (*intervals.T, np.minimum(intervals[:, _WAITED], width_s))
    sums = [np.concatenate([[0], np.cumsum(column)]) for column in columns]
    starts, stops = np.triu_indices(len(intervals) + 1, math.ceil(LEAST_S / width_s))
    size, requests, waited_s, waiting_s = (each[stops] - each[starts] for each in sums)
    all_size, all_requests, all_waited_s, all_waiting_s = (each[-1] for each in sums)
    length_s, other_size = (stops - starts) * width_s, all_size - size
    with np.errstate(divide="ignore", invalid="ignore"):
        rate, usual = size / waiting_s, other_size / (all_waiting_s - waiting_s)
        fits = (
            (size > 0)
            & (usual >= _FALL * rate)
            & (waited_s / size >= _SLOWER_REQUESTS * (all_waited_s - waited_s) / other_size)
            & (size / requests >= other_size / (all_requests - requests) / _SMALLER_REQUESTS)
            & (waiting_s >= _WAITING_SHARE * length_s)
            & (length_s >= 3 * waited_s / requests)
            & (np.minimum(requests, all_requests - requests) >= _FEWEST_REQUESTS)
            & (all_requests - requests >= 3 * waited_s / length_s)
            & (
                len(intervals) * width_s - length_s
                >= np.maximum(_LEAST_USUAL_S, 2 * waited_s / requests)
            )
        )
        # The likelihood of two rates, were the bytes to arrive at random.
        likelihood = size * np.log(rate) + other_size * np.log(usual)
    if not fits.any():
        return None
    best = np.flatnonzero(fits)[likelihood[fits].argmax()]
    return slice(starts[best], stops[best])


def _is_steady(intervals: Floats, width_s: float, usual_bytes_per_s: float) -> bool:
    """A few slow requests among quick ones halve the rate too, but in fits and starts."""
    size, requests, waited_s = intervals.T
    request_s = (size / requests.clip(1)).max() * waited_s.sum() / size.sum()  # Of the largest.
    count = min(len(intervals), math.ceil(request_s / width_s))
    rates = np.convolve(size, np.ones(count), "valid") / (count * width_s)
    return bool(np.mean(rates < 0.7 * usual_bytes_per_s) >= 0.85 and np.mean(rates > 0) >= 0.7)


def _failed_requests(record: OperationRecord) -> FailedRequests | None:
    if not record.failures:
        return None
    total = Failures()
    for failures in sorted(record.failures.values(), key=lambda each: each.first_s):
        total.merge(failures)
    return FailedRequests(
        **_when(record, total.first_s, total.last_s, set(record.failures)),
        count=total.count,
        skipped_samples=total.skipped_samples,
        messages=tuple(total.messages),
    )


def _when(record: OperationRecord, start_s: float, end_s: float, hosts: set[str]) -> dict[str, Any]:
    at = datetime.fromtimestamp(record.began_at + start_s).astimezone()
    return {
        "start_s": float(start_s),
        "duration_s": float(end_s - start_s),
        "at": at.isoformat(timespec="milliseconds"),
        "hosts": tuple(host for host in record.hosts if host in hosts),
    }
