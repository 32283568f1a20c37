"""Reading ranges of large files at full speed, on a few threads."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import NamedTuple

from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.byte_samples import ByteSampler, sampler_of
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
    """How to read, as the driver sends it to every rank."""

    location: str
    direct: bool
    threads: int
    request_bytes: int
    shares_requests: bool = False
    """Whether threads take requests from one queue, instead of each reading a contiguous run."""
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

    The runs in `first` are read before them: headers that give the ranges' offsets, for one.
    """
    storage = context.open_storage(order.location, StorageOptions(direct=order.direct))
    lanes = [Lane(order.request_bytes, number) for number in range(order.threads)]
    for lane in lanes:
        lane.reset(log)
    context.activity.begin(order.name or "reading", 0, lanes, order.location)
    sampler = sampler_of(context)
    runs: Sequence[Iterable[ByteRange]]
    if order.shares_requests:  # Threads may share a list's iterator, but not a generator.
        runs = [iter(list(_requests(ranges, order.request_bytes)))] * order.threads
    else:
        runs = list(_runs(ranges, order.threads, order.request_bytes))

    def read_all() -> None:
        until = perf_counter() + order.seconds
        for stage in filter(None, (first, runs)):
            for_each(stage, partial(_read_run, storage, sampler, until), context.activity)

    return timed_load(context, storage, order.name, read_all)


def timed_load(
    context: RankContext, storage: Storage, name: str, read_all: Callable[[], None]
) -> RankTransfer:
    """Time `read_all` between two barriers. It reads on the lanes of the rank's activity."""
    meter, retries_before = StorageMeter(storage), storage.retries
    context.meet()
    started_unix_s, began, cpu_before_s = time.time(), perf_counter(), time.process_time()
    read_all()
    own_s, cpu_s = perf_counter() - began, time.process_time() - cpu_before_s
    context.meet()
    duration_s = perf_counter() - began
    size_bytes = sum(lane.bytes_read for lane in context.activity.lanes)
    return RankTransfer(
        rank=context.rank,
        operation="load",
        name=name,
        started_unix_s=started_unix_s,
        own_s=own_s,
        duration_s=duration_s,
        bytes=size_bytes,
        retries=storage.retries - retries_before,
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


def _read_run(
    storage: Storage,
    sampler: ByteSampler | None,
    until: float,
    run: Iterable[ByteRange],
    lane: Lane,
) -> None:
    for key, ranges in groupby(run, lambda each: each.key):
        lane.opened_at = perf_counter()
        with storage.open(key, lane) as source:
            if sampler:
                source.witness = sampler.witness(key)
            for _, start, stop in ranges:
                for _ in source.chunks(start, stop):
                    if perf_counter() > until:
                        return
