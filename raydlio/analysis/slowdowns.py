"""When the storage gave a run much less than at other times."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import groupby
from statistics import median_high
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydlio.metrics.intervals import Floats, seconds_inside, union
from raydlio.metrics.operations import BYTES, SERVED, WAITED, OperationRecord, Round
from raydlio.results.incidents import Outage, Slowdown
from raydlio.units import MIB

LEAST_S = 2.0
"""Of any incident. Anything shorter shows in the latencies."""
_MOST_SLOWDOWNS = 10  # Of each phase.
_MOST_EDGES = 256  # Every pair is tried, so a long run is first searched coarsely.
_FALL = 2.0
_SLOWER_REQUESTS = 1.5
_SLOWER_INTERVALS = 0.75  # Of a slowdown's. Those at its two ends may be quick.
_SMALLER_REQUESTS = 3  # A job that reads headers for a while gets fewer bytes from any storage.
_LARGE_BYTES = MIB  # Such requests bring their bytes in lumps at any rate.
_WAITING_SHARE = 0.8
_FEWEST_REQUESTS = 8
_LEAST_USUAL_S = 1.0


def find_slowdowns(record: OperationRecord, outages: Sequence[Outage]) -> tuple[Slowdown, ...]:
    """The rate also follows what the job asks for, so only the time counts in which it waits."""
    found = [each for phase in record.series for each in _slowdowns(record, phase, outages)]
    known = [*outages, *found]
    found += (
        slow
        for slow in _slow_rounds(record)
        if not any(each.start_s < slow.end_s and slow.start_s < each.end_s for each in known)
    )
    return tuple(sorted(found, key=lambda slowdown: slowdown.start_s))


def _slow_rounds(record: OperationRecord) -> Iterator[Slowdown]:
    """Where buffers or large requests hide the pace, equal rounds of work still show it."""
    for phase, group in groupby(record.rounds, lambda each: each.phase):
        rounds = list(group)
        usual = median_high(_rate_of([each]) for each in rounds)
        is_slow = [_FALL * _rate_of([each]) <= usual for each in rounds]
        for slow, pairs in groupby(zip(is_slow, rounds, strict=True), lambda pair: pair[0]):
            stretch = [each for _, each in pairs]
            if slow and sum(each.end_s - each.start_s for each in stretch) >= LEAST_S:
                yield Slowdown(
                    **when(record, stretch[0].start_s, stretch[-1].end_s, set(record.hosts)),
                    phase=phase,
                    bytes_per_s=_rate_of(stretch),
                    usual_bytes_per_s=usual,
                )


def _rate_of(rounds: Sequence[Round]) -> float:
    return sum(each.bytes for each in rounds) / sum(each.end_s - each.start_s for each in rounds)


def _slowdowns(
    record: OperationRecord, phase: str, outages: Sequence[Outage]
) -> Iterator[Slowdown]:
    series, width_s = record.series[phase], record.interval_s
    total = series.sum(axis=0)
    all_bytes = sum(each[:, :, BYTES].sum(axis=0) for each in record.series.values())
    edges_s: Floats = np.arange(len(total) + 1, dtype=np.float64) * width_s
    out = seconds_inside(edges_s[:-1], edges_s[1:], [(o.start_s, o.end_s) for o in outages])
    left = np.flatnonzero(total.any(axis=1) & (out == 0))
    syncs = union((stop.start_s, stop.end_s) for stop in record.stops if stop.is_sync)
    for _ in range(_MOST_SLOWDOWNS):
        if not (span := _slowest_stretch(total[left], width_s)):
            return
        slow, left = left[span], np.delete(left, span)
        usual, during = _rate(total[left], width_s), _rate(total[slow], width_s)
        before = left[left < slow[0]]
        # A slow start is a cache that warms up. And the job's own writes may take the reads' share.
        if (
            len(before) * width_s < _LEAST_USUAL_S
            or _rate(total[before], width_s) < _SLOWER_REQUESTS * during
        ):
            continue
        if _FALL * np.asarray(all_bytes)[slow].mean() / width_s > usual:
            continue
        sync_s = seconds_inside(edges_s[slow], edges_s[slow + 1], syncs).sum()
        if sync_s > len(slow) * width_s / 2:
            return
        if not (
            _is_steady(total[slow], width_s, usual) and _most_were_slower(total[slow], total[left])
        ):
            return
        with np.errstate(divide="ignore", invalid="ignore"):
            now, other = (series[:, each].sum(axis=1) for each in (slow, left))
            slower = now[:, WAITED] / now[:, BYTES] * other[:, BYTES] / other[:, WAITED]
        if not (
            hosts := {h for h, x in zip(record.hosts, slower, strict=True) if x >= _SLOWER_REQUESTS}
        ):
            return
        yield Slowdown(
            **when(record, edges_s[slow[0]], edges_s[slow[-1] + 1], hosts),
            phase=phase,
            bytes_per_s=during,
            usual_bytes_per_s=usual,
        )


def _rate(intervals: Floats, width_s: float) -> float:
    """Over the time in which any request may have been waiting, so never too high."""
    waiting_s = float(np.minimum(intervals[:, WAITED], width_s).sum())
    return float(intervals[:, BYTES].sum()) / waiting_s if waiting_s else 0.0


def _slowest_stretch(intervals: Floats, width_s: float) -> slice | None:
    """The intervals in a row whose rate differs most from the rest, if it is under half of it."""
    stride = math.ceil((len(intervals) + 1) / _MOST_EDGES)
    edges = np.union1d(np.arange(0, len(intervals), stride), [len(intervals)])
    if (span := _slowest_between(edges, intervals, width_s)) and stride > 1:
        near = np.add.outer([span.start, span.stop], np.arange(-stride, stride + 1))
        return _slowest_between(np.unique(near.clip(0, len(intervals))), intervals, width_s)
    return span


def _slowest_between(edges: NDArray[np.intp], intervals: Floats, width_s: float) -> slice | None:
    columns = (*intervals.T[:SERVED], np.minimum(intervals[:, WAITED], width_s))
    sums = [np.concatenate([[0], np.cumsum(column)]) for column in columns]
    starts, stops = edges[np.array(np.triu_indices(len(edges), 1))]
    size, requests, waited_s, waiting_s = (each[stops] - each[starts] for each in sums)
    all_size, all_requests, all_waited_s, all_waiting_s = (each[-1] for each in sums)
    length_s, other_size = (stops - starts) * width_s, all_size - size
    with np.errstate(divide="ignore", invalid="ignore"):
        rate, usual = size / waiting_s, other_size / (all_waiting_s - waiting_s)
        # Bytes count when they arrive, so those in flight at its ends flatter the other times.
        carried = waited_s / length_s * size / requests
        fits = (
            (size > 0)
            & (length_s >= LEAST_S)
            & (usual * (1 - carried / other_size) >= _FALL * rate)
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
    """A few very slow requests among quick ones halve the rate too, but in fits and starts."""
    size, requests, waited_s, _ = intervals.T
    largest_bytes = (size / requests.clip(1)).max()
    parts = size.sum() / largest_bytes if largest_bytes >= _LARGE_BYTES else requests.sum()
    count = min(len(intervals), math.ceil(waited_s.sum() / parts / width_s))
    rates = np.convolve(size, np.ones(count), "valid") / (count * width_s)
    return bool(np.mean(rates < 0.7 * usual_bytes_per_s) >= 0.85 and np.mean(rates > 0) >= 0.7)


def _most_were_slower(slow: Floats, usual: Floats) -> bool:
    """One very slow request lifts the mean of its whole interval. So a tail can lift the median,
    but it leaves quick intervals in between."""

    def s_a_byte(intervals: Floats) -> tuple[Floats, float]:
        """Of each interval that brought bytes, and of the median byte."""
        sizes, _, _, served_s = intervals[intervals[:, BYTES] > 0].T
        order = np.argsort(times_s := served_s / sizes)
        middle = np.searchsorted(np.cumsum(sizes[order]), sizes.sum() / 2)
        return times_s, float(times_s[order][middle])

    (each_s, median_s), (_, usual_s) = s_a_byte(slow), s_a_byte(usual)
    slower_share = float(np.mean(each_s >= _SLOWER_REQUESTS * usual_s))
    return median_s >= _FALL * usual_s and slower_share >= _SLOWER_INTERVALS


def when(record: OperationRecord, start_s: float, end_s: float, hosts: set[str]) -> dict[str, Any]:
    """The fields that all incidents have."""
    at = datetime.fromtimestamp(record.began_at + start_s).astimezone()
    return {
        "start_s": float(start_s),
        "duration_s": float(end_s - start_s),
        "at": at.isoformat(timespec="milliseconds"),
        "hosts": tuple(host for host in record.hosts if host in hosts),
    }
