"""Reads and writes within large files: from one thread with Linux AIO, or from many without."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import resource
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from raydlio.errors import StorageError, WrongBytesError
from raydlio.formats.pattern import PAGE_BYTES
from raydlio.kinds.io.bench import Bench
from raydlio.kinds.io.blocks import READ, Blocks, Request
from raydlio.kinds.io.names import TESTS
from raydlio.rank.burst import Window, Worker
from raydlio.rank.context import RankContext
from raydlio.rank.storage import expect_sync
from raydlio.storage import page_cache
from raydlio.storage.aio import KernelQueue
from raydlio.storage.base import Lane
from raydlio.storage.folders import UNSUPPORTED
from raydlio.storage.posix import PosixStorage
from raydlio.units import KIB, MIB

_HUGE_PAGE_BYTES = 2 * MIB
_ALONE_FROM_BYTES = 128 * KIB
_BATCHES = 4  # Of small requests, in a full queue.
_ASLEEP_SHARE = 0.2  # Of the requests' time. With more inside `submit`, there is no queue.


def create(bench: Bench, size_bytes: int) -> None:
    """At its full size, since writes that extend a file go one at a time. It is sparse."""
    storage, (key, _) = _posix(bench), bench.layout.place(bench.context.rank)
    page = memoryview(bytearray(PAGE_BYTES))
    bench.layout.pattern.fill(page, bench.layout.position(bench.context.rank))
    try:
        with open(storage.prefix + key, "xb", buffering=0) as file:
            file.write(page)
            try:
                file.truncate(size_bytes)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
    except OSError as error:
        raise storage.explain(error, key, "write") from None


class _File(NamedTuple):
    """One rank's stretch of an open file."""

    fd: int
    key: str
    start: int
    position: int
    """Of its first byte, in the pattern."""


class InPlace(Blocks):
    _queue: KernelQueue | None = None

    def begin(self, context: RankContext, window: Window) -> Sequence[Worker]:
        bench, lanes, size_bytes = self.bench, context.activity.lanes, self.size_bytes
        self._direct, self._opened = _posix(bench).direct, list[_File]()
        if not self.is_write:
            self._open(bench.peer, os.O_RDONLY, lanes[0])
        if not self.is_read:
            self._open(context.rank, os.O_WRONLY, lanes[0])
        self._files = self._opened[0], self._opened[-1]
        """For reads, and for writes."""
        self._buffers = dict(zip(lanes, _buffers(len(lanes), size_bytes), strict=True))
        # Only a test begins at a depth of 1, at which it is safe to find out.
        if self._direct and bench.has_kernel_queue.get(self.test, self.test in TESTS):
            with contextlib.suppress(OSError):  # The kernel may lack it, or have none left.
                self._queue = KernelQueue(
                    self._files[0].fd, self._files[1].fd, [*self._buffers.values()]
                )
                return [partial(self._work_in_queue, self._queue, lanes, window)]
        bench.has_kernel_queue[self.test] = False
        return super().begin(context, window)

    def move(self, request: Request, lane: Lane) -> None:
        (offset, pass_number), buffer = request, self._buffers[lane]
        fd, lane.key, start, position = self._files[writes := pass_number != READ]
        if writes:
            self.bench.layout.pattern.fill(buffer, position + offset, pass_number)
        lane.busy_since, at = perf_counter(), start + offset
        try:
            moved = (os.pwritev if writes else os.preadv)(fd, (buffer,), at)
        except OSError as error:
            moved = -(error.errno or errno.EIO)
        if moved != self.size_bytes:
            raise self._failure(moved, request)
        lane.finish(moved)
        if not self._direct:
            os.posix_fadvise(fd, at, moved, os.POSIX_FADV_DONTNEED)
        if not writes:
            self.bench.check(buffer, position + offset, lane.key, at, perf_counter())

    def sync(self, lane: Lane) -> bool:
        if self.is_read or not self.storage.capabilities().fsync:
            return False
        context = self.bench.context
        expect_sync(context, lane, sum(each.bytes_read for each in context.activity.lanes))
        context.activity.rest(lane.patience_s)
        lane.key, lane.busy_since = self._files[1].key, perf_counter()
        try:
            os.fsync(self._files[1].fd)
        except OSError as error:  # A second try could succeed although the bytes are lost.
            raise _posix(self.bench).explain(error, lane.key, "sync") from None
        lane.busy_since = 0.0
        return True

    def end(self, lanes: Sequence[Lane]) -> None:
        if self._queue:
            self._queue.close()
        for each in self._opened:
            with contextlib.suppress(OSError):  # The sync has told of any failure.
                os.close(each.fd)

    def _open(self, owner: int, flags: int, lane: Lane) -> None:
        """Without O_DIRECT each write is synced, or the page cache would take them by the GiB."""
        bench, storage = self.bench, _posix(self.bench)
        (lane.key, start), lane.busy_since = bench.layout.place(owner), perf_counter()
        try:
            flags |= os.O_DIRECT if self._direct else os.O_DSYNC
            fd = os.open(storage.prefix + lane.key, flags)
            self._opened.append(_File(fd, lane.key, start, bench.layout.position(owner)))
            page_cache.drop(fd)
            if not self._direct and self.test != "read":
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        except FileNotFoundError:
            raise bench.lost(storage.uri(lane.key), owner == bench.context.rank) from None
        except OSError as error:
            raise storage.explain(error, lane.key, "open") from None
        lane.busy_since = 0.0

    def _work_in_queue(self, queue: KernelQueue, lanes: Sequence[Lane], window: Window) -> None:
        is_first, self._asleep_s = self.test not in self.bench.has_kernel_queue, 0.0
        submit = partial(self._submit_and_time_sleeps, queue) if is_first else queue.submit
        try:
            self._keep_full(queue, submit, lanes, window)
        except OSError as error:
            raise _posix(self.bench).explain(error, lanes[0].key, "queue a request for") from None
        if is_first:
            busy_s = sum(lane.busy_s for lane in lanes)
            self.bench.has_kernel_queue[self.test] = self._asleep_s <= _ASLEEP_SHARE * busy_s

    def _keep_full(
        self, queue: KernelQueue, submit: Callable[[], None], lanes: Sequence[Lane], window: Window
    ) -> None:
        """The hot loop, in which each call costs a few percent of a small read.

        Small requests start a few at a time. One by one, each would cost the kernel far more. All
        at once, they would also end at once, and the storage would idle while they are checked.
        """
        bench, size_bytes, requests, files = self.bench, self.size_bytes, self.requests, self._files
        _, key, start, position = files[0]
        buffers, fill, check = list(self._buffers.values()), bench.layout.pattern.fill, bench.check
        prepare, add_end, add_duration = queue.prepare, window.ends.append, window.durations.append
        batch = 1 if size_bytes >= _ALONE_FROM_BYTES else max(1, len(lanes) // _BATCHES)
        is_one_page, begins_page = size_bytes == PAGE_BYTES, bench.layout.pattern.begins_page
        words = [buffer.cast("Q") for buffer in buffers]  # For the spot check, without its call.
        asked: list[Request | None] = [None] * len(lanes)
        ended: Iterable[tuple[int, int]] = ((slot, 0) for slot in range(len(lanes)))
        in_flight, now = len(lanes), window.began
        while True:
            goes_on, pauses = now <= window.deadline, True
            for slot, moved in ended:
                lane = lanes[slot]
                if request := asked[slot]:
                    offset, pass_number = request
                    if moved != size_bytes:
                        bench.go_past(self._failure(moved, request), lane, window, pauses)
                        writes = pass_number != READ
                        prepare(slot, files[writes].start + offset, writes)
                        pauses = False
                        continue
                    add_end(now)
                    add_duration(took_s := now - lane.busy_since)
                    lane.busy_s += took_s
                    lane.bytes_read += moved
                    lane.requests += 1
                    if pass_number == READ and not (
                        is_one_page
                        and now < bench.compare_from
                        and begins_page(words[slot][0], position + offset)
                    ):
                        check(buffers[slot], position + offset, key, start + offset, now)
                if not (goes_on and (request := next(requests, None))):
                    lane.busy_since, in_flight = 0.0, in_flight - 1
                    continue
                offset, pass_number = asked[slot] = request
                _, lane.key, own_start, own_position = files[writes := pass_number != READ]
                if writes:
                    fill(buffers[slot], own_position + offset, pass_number)
                lane.busy_since = perf_counter()
                if prepare(slot, own_start + offset, writes) >= batch:
                    submit()
            if not in_flight:
                return
            submit()
            ended, now = queue.wait(), perf_counter()

    def _submit_and_time_sleeps(self, queue: KernelQueue) -> None:
        """A filesystem with no queue serves each request within the call, and so one at a time."""
        sleeps, began = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, perf_counter()
        queue.submit()
        if resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > sleeps:
            self._asleep_s += perf_counter() - began

    def _failure(self, moved: int, request: Request) -> StorageError:
        """`moved` is the request's bytes, or its errno below zero."""
        storage, (offset, pass_number) = _posix(self.bench), request
        action = "read" if pass_number == READ else "write"
        _, key, start, _ = self._files[pass_number != READ]
        if moved < 0:
            return storage.explain(OSError(-moved, os.strerror(-moved)), key, action)
        problem = (
            f"{storage.uri(key)}: a {action} at offset {start + offset:,} moved "
            f"{moved:,} of {self.size_bytes:,} bytes"
        )
        if pass_number == READ:
            raise WrongBytesError(problem, "The storage lost the end of the file.")
        return StorageError(problem, "Check the free space and the quota.")


def _posix(bench: Bench) -> PosixStorage:
    assert isinstance(bench.storage, PosixStorage)
    return bench.storage


def _buffers(count: int, size_bytes: int) -> list[memoryview]:
    """In huge pages, so that a request has few segments. No page fault is left for the timing."""
    total_bytes = count * size_bytes
    memory = mmap.mmap(-1, total_bytes + -total_bytes % _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = memoryview(memory)
    whole[::PAGE_BYTES] = bytes(len(whole) // PAGE_BYTES)
    return [whole[at : at + size_bytes] for at in range(0, total_bytes, size_bytes)]
