"""Loading one rank's part of a checkpoint, in parallel ranges, and checking every byte."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter

from raydlio.errors import DatasetError, NotFoundError
from raydlio.kinds.checkpoint.content import CheckpointContent
from raydlio.kinds.checkpoint.folder_tasks import storage_of
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import StorageMeter
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane

SAVE_AGAIN = "The storage, or another program, changed the checkpoint. Save it again."


@dataclass(frozen=True, kw_only=True)
class Load:
    """The driver's orders for one load, the same for every rank."""

    number: int
    name: str
    seed: str | None
    """None for a checkpoint that raydlio did not save, whose content cannot be checked."""
    threads: int
    request_bytes: int
    """A multiple of the alignment that O_DIRECT needs."""
    evict: bool
    after_s: float


def load(context: RankContext, order: Load, sizes: Mapping[str, int]) -> RankTransfer:
    """`sizes` holds the size of each of the files, by its key."""
    try:
        return _load(context, order, sizes)
    except (DatasetError, NotFoundError) as error:
        raise DatasetError(error.message, SAVE_AGAIN) from None


def _load(context: RankContext, order: Load, sizes: Mapping[str, int]) -> RankTransfer:
    storage, activity = storage_of(context), context.activity
    lanes = [Lane(order.request_bytes) for _ in range(order.threads)]
    checking_s = dict.fromkeys(lanes, 0.0)

    def read(part: tuple[CheckpointContent, int, int], lane: Lane) -> None:
        content, offset, stop = part
        with storage.open(content.key, lane) as source:
            for view in source.chunks(offset, stop):
                if order.seed is not None:
                    asked = perf_counter()
                    if (at := content.first_damage(offset, view)) is not None:
                        raise source.damaged(f"the bytes at offset {at:,} are not those saved")
                    checking_s[lane] += perf_counter() - asked
                offset += len(view)

    activity.begin("checkpoint load", 0, lanes, storage.root)
    activity.step = order.number
    activity.plan_sleep(order.after_s)
    time.sleep(order.after_s)
    for key in sizes if order.evict else ():
        storage.evict(key, lanes[0])
    meter, retries = StorageMeter(storage), storage.retries
    context.meet()
    started_unix_s, began = time.time(), perf_counter()
    cpu_s = time.process_time()
    for_each(_ranges(order, sizes), read, activity)
    own_s, cpu_s = perf_counter() - began, time.process_time() - cpu_s
    context.meet()
    duration_s = perf_counter() - began
    loaded_bytes = sum(lane.bytes_read for lane in lanes)
    return RankTransfer(
        rank=context.rank,
        operation="load",
        name=order.name,
        started_unix_s=started_unix_s,
        own_s=own_s,
        duration_s=duration_s,
        bytes=loaded_bytes,
        cpu_s=cpu_s,
        retries=storage.retries - retries,
        client_s=sum(checking_s.values()) / order.threads,
        bytes_from_storage=meter.bytes_from_storage(loaded_bytes),
    )


def _ranges(order: Load, sizes: Mapping[str, int]) -> Iterator[tuple[CheckpointContent, int, int]]:
    """Each thread takes one contiguous share of each file, as in DLIO."""
    for key, size in sizes.items():
        content = CheckpointContent(order.seed or "", key, size)
        share = -(-size // (order.threads * order.request_bytes)) * order.request_bytes
        for start in range(0, size, share):
            yield content, start, min(size, start + share)
