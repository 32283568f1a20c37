"""Reading ranges of large files at full speed, on a few threads."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from time import perf_counter
from typing import NamedTuple

from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import StorageMeter
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Storage, StorageOptions


class ByteRange(NamedTuple):
    key: str
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class BulkRead:
    """The driver's orders, the same for every rank."""

    location: str
    direct: bool
    threads: int
    request_bytes: int
    shares_requests: bool = False
    """Whether a free thread takes the next request, in place of a run of its own."""
    name: str = ""
    seconds: float = float("inf")
    """Start no request after this long."""


def drop_from_cache(context: RankContext, location: str, keys: Sequence[str]) -> None:
    """Untimed, on one rank of each host."""
    storage, lanes = context.open_storage(location), [Lane(0) for _ in range(8)]
    if storage.evicts:
        context.activity.begin("evicting", 0, lanes, location)
        for_each(keys, storage.evict, context.activity)


def read_ranges(
    context: RankContext,
    order: BulkRead,
    ranges: Sequence[ByteRange],
    log: Callable[[tuple[object, ...]], None] | None = None,
    first: Sequence[Sequence[ByteRange]] = (),
) -> RankTransfer:
    """All ranks start together, and read the ranges in order.

    The runs in `first` are read before any of those, such as headers that say where they lie.
    """
    storage = context.open_storage(order.location, StorageOptions(direct=order.direct))
    lanes = [Lane(order.request_bytes, number) for number in range(order.threads)]
    for lane in lanes:
        lane.reset(log)
    context.activity.begin(order.name or "reading", 0, lanes, order.location)
    meter, retries = StorageMeter(storage), storage.retries
    runs: Sequence[Iterable[ByteRange]]
    if order.shares_requests:  # Threads may share a list's iterator, but not a generator.
        runs = [iter(list(_requests(ranges, order.request_bytes)))] * order.threads
    else:
        runs = list(_runs(ranges, order.threads, order.request_bytes))
    context.meet()
    started_unix_s, began, cpu_s = time.time(), perf_counter(), time.process_time()
    until = began + order.seconds
    for stage in filter(None, (first, runs)):
        for_each(stage, lambda run, lane: _read_run(storage, run, lane, until), context.activity)
    own_s, cpu_s = perf_counter() - began, time.process_time() - cpu_s
    context.meet()
    size_bytes = sum(lane.bytes_read for lane in lanes)
    return RankTransfer(
        rank=context.rank,
        operation="load",
        name=order.name,
        started_unix_s=started_unix_s,
        own_s=own_s,
        duration_s=perf_counter() - began,
        bytes=size_bytes,
        retries=storage.retries - retries,
        bytes_from_storage=meter.bytes_from_storage(size_bytes),
        cpu_s=cpu_s,
    )


def _requests(ranges: Sequence[ByteRange], request_bytes: int) -> Iterator[ByteRange]:
    for key, start, stop in ranges:
        for at in range(start, stop, request_bytes):
            yield ByteRange(key, at, min(at + request_bytes, stop))


def _runs(
    ranges: Sequence[ByteRange], threads: int, request_bytes: int
) -> Iterator[list[ByteRange]]:
    """Equal shares of the bytes, none smaller than a request."""
    total = sum(each.stop - each.start for each in ranges)
    share = -(-total // (threads * request_bytes)) * request_bytes
    run: list[ByteRange] = []
    room = share
    for key, start, stop in ranges:
        while start < stop:
            size = min(room, stop - start)
            run.append(ByteRange(key, start, start + size))
            start, room = start + size, room - size
            if not room:
                yield run
                run, room = [], share
    if run:
        yield run


def _read_run(storage: Storage, run: Iterable[ByteRange], lane: Lane, until: float) -> None:
    for key, ranges in groupby(run, lambda each: each.key):
        lane.opened_at = perf_counter()
        with storage.open(key, lane) as source:
            for _, start, stop in ranges:
                for _ in source.chunks(start, stop):
                    if perf_counter() > until:
                        return
