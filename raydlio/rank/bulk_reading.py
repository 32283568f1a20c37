"""What loads of checkpoints and of models share: a cold start, and the timing of each rank."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import StorageMeter
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Storage


class ByteRange(NamedTuple):
    key: str
    start: int
    stop: int


def drop_from_cache(context: RankContext, location: str, keys: Sequence[str]) -> None:
    """Untimed, on one rank of each host."""
    storage, lanes = context.open_storage(location), [Lane(0) for _ in range(8)]
    if storage.evicts:
        context.activity.begin("evicting", 0, lanes, location)
        for_each(keys, storage.evict, context.activity)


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
