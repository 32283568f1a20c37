"""The ranks' side of a timed load. It checks the bytes that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from raydlio.errors import DatasetError, NotFoundError
from raydlio.kinds.checkpoint.archives import INDEX_REQUEST_BYTES, Request, read_requests
from raydlio.kinds.checkpoint.content import SECTOR_BYTES, CheckpointContent, ReadCheck
from raydlio.kinds.checkpoint.folder_tasks import begin_after_sleep, storage_of
from raydlio.kinds.checkpoint.layout import FileRead
from raydlio.metrics.reads import ReadLog
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.bulk_reading import timed_load
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane

_SAVE_AGAIN = "The storage, or another program, changed the checkpoint. Save it again."

Visit = tuple[FileRead, Iterable[Request]]
"""One opening of a file, with its requests."""


@dataclass(frozen=True, kw_only=True)
class Load:
    """One load, as the driver sends it to every rank."""

    number: int
    name: str
    seed: str | None
    """None for a checkpoint that raydlio did not save, whose content cannot be checked."""
    threads: int
    request_bytes: int
    """A multiple of the alignment that O_DIRECT needs."""
    as_torch: bool
    """Whether to make the requests of PyTorch's reader of a filesystem, one at a time."""
    indexes: int
    """So many of each rank's first files are indexes. All ranks read those before going on."""
    after_s: float


def load(
    context: RankContext, order: Load, reads: Sequence[FileRead], evicted: Sequence[str]
) -> RankTransfer:
    storage = storage_of(context)
    lanes = [Lane(order.request_bytes) for _ in range(order.threads)]
    checking_s = dict.fromkeys(lanes, 0.0)
    log: ReadLog = context.state.setdefault(ReadLog, ReadLog(0, (0,)))
    buffer_bytes = storage.buffer_bytes()

    def read(visit: Visit, lane: Lane) -> None:
        file, requests = visit
        key = f"{order.name}/{file.name}"
        check = ReadCheck(CheckpointContent(order.seed or "", key, file.size_bytes))
        lane.opened_at = perf_counter()
        with storage.open(key, lane) as source:
            for offset, length, is_repeat in requests:
                for view in source.chunks(offset, offset + length):
                    if order.seed is not None and not is_repeat:
                        asked = perf_counter()
                        if (at := check.first_damage(offset, view)) is not None:
                            raise source.damaged(f"the bytes at offset {at:,} are not those saved")
                        checking_s[lane] += perf_counter() - asked
                    offset += len(view)

    def read_all() -> None:
        if order.indexes:
            for_each(_of_indexes(order, reads[: order.indexes]), read, context.activity)
            context.meet()  # DCP's ranks exchange their plans.
        for_each(_visits(order, reads[order.indexes :], buffer_bytes), read, context.activity)

    try:
        context.activity.begin("evicting", 0, lanes, storage.root)
        for_each((f"{order.name}/{name}" for name in evicted), storage.evict, context.activity)
        begin_after_sleep(context, "checkpoint load", order.number, lanes, order.after_s)
        for lane in lanes:
            lane.reset(log.append)
        record = timed_load(context, storage, order.name, read_all)
    except (DatasetError, NotFoundError) as error:
        raise DatasetError(error.message, _SAVE_AGAIN) from None
    log.fold()
    # Not the lanes' count, which has the bytes that PyTorch's small reads fetch again.
    size_bytes = sum(file.read_bytes for file in reads)
    return replace(record, bytes=size_bytes, client_s=sum(checking_s.values()) / order.threads)


def _of_indexes(order: Load, indexes: Sequence[FileRead]) -> Iterator[Visit]:
    step = INDEX_REQUEST_BYTES if order.as_torch else order.request_bytes
    for file in indexes:
        yield file, list(_cut(0, file.size_bytes, step))


def _visits(order: Load, reads: Sequence[FileRead], buffer_bytes: int) -> Iterator[Visit]:
    for file in reads:
        if not order.as_torch:
            yield from ((file, [share]) for share in _shares(order, file))
        elif file.archives is None:
            yield file, [Request(0, file.size_bytes)]
        else:
            yield file, read_requests(file.archives.tolist(), file.size_bytes, buffer_bytes)


def _shares(order: Load, file: FileRead) -> Iterator[Request]:
    """Each thread takes one contiguous share of each range, as in DLIO."""
    for start, stop in _merged(file):
        requests = -(-(stop - start) // (order.threads * order.request_bytes))
        yield from _cut(start, stop, requests * order.request_bytes)


def _merged(file: FileRead) -> list[list[int]]:
    """The starts and stops of the ranges to read, in whole sectors. Neighbours are joined."""
    if file.archives is None:
        return [[0, file.size_bytes]]
    ranges: list[list[int]] = []
    for offset, length in sorted(file.archives.tolist()):
        start, stop = offset - offset % SECTOR_BYTES, offset + length
        stop = min(file.size_bytes, stop + -stop % SECTOR_BYTES)
        if ranges and start <= ranges[-1][1]:
            ranges[-1][1] = max(stop, ranges[-1][1])
        else:
            ranges.append([start, stop])
    return ranges


def _cut(start: int, stop: int, step: int) -> Iterator[Request]:
    return (Request(at, min(step, stop - at)) for at in range(start, stop, step))
