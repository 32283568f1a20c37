"""Reads and writes within one large file: from one thread with Linux AIO, or from many without."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import resource
from collections.abc import Sequence
from functools import partial
from time import perf_counter

from raydlio.errors import StorageError, WrongBytesError
from raydlio.formats.pattern import PAGE_BYTES
from raydlio.kinds.io.bench import Bench
from raydlio.kinds.io.blocks import READ, Blocks, Request
from raydlio.rank.burst import Window, Worker
from raydlio.rank.context import RankContext
from raydlio.rank.storage import FLUSH_PATIENCE
from raydlio.storage import page_cache
from raydlio.storage.aio import KernelQueue
from raydlio.storage.base import Lane
from raydlio.storage.posix import PosixStorage
from raydlio.units import KIB, MIB

_HUGE_PAGE_BYTES = 2 * MIB
_ALONE_FROM_BYTES = 128 * KIB  # Such a write starts at once, and not after the others are made.
_SLEEPS_A_REQUEST = 0.2
_SLOWEST_SYNC_BYTES_PER_S = 10 * MIB


def create(bench: Bench, size_bytes: int) -> None:
    """At its full size, since writes that extend a file go one at a time. It is sparse."""
    storage, (key, _) = _posix(bench), bench.layout.place(bench.context.rank)
    page = memoryview(bytearray(PAGE_BYTES))
    bench.layout.pattern.fill(page, bench.layout.position(bench.context.rank))
    try:
        with open(storage.prefix + key, "xb", buffering=0) as file:
            file.write(page)
            file.truncate(size_bytes)
    except OSError as error:
        raise storage.explain(error, key, "write") from None


class InPlace(Blocks):
    _fd = -1
    _queue: KernelQueue | None = None

    def begin(self, context: RankContext, window: Window) -> Sequence[Worker]:
        bench, lanes, size_bytes = self.bench, context.activity.lanes, self.size_bytes
        self._key, self._start = bench.layout.place(self.owner)
        self._position, self._direct = bench.layout.position(self.owner), _posix(bench).direct
        for lane in lanes:
            lane.key = self._key
        self._open(lanes[0])
        self._buffers = dict(zip(lanes, _buffers(len(lanes), size_bytes), strict=True))
        if self._direct and bench.has_kernel_queue.get(self.test, True):
            with contextlib.suppress(OSError):  # The kernel may lack it, or have none left.
                self._queue = KernelQueue(self._fd, list(self._buffers.values()))
                return [partial(self._work_in_queue, self._queue, lanes, window)]
        bench.has_kernel_queue[self.test] = False
        return super().begin(context, window)

    def move(self, request: Request, lane: Lane) -> None:
        (offset, pass_number), buffer = request, self._buffers[lane]
        if writes := pass_number != READ:
            self.bench.layout.pattern.fill(buffer, self._position + offset, pass_number)
        lane.busy_since, at = perf_counter(), self._start + offset
        try:
            moved = (os.pwritev if writes else os.preadv)(self._fd, (buffer,), at)
        except OSError as error:
            moved = -(error.errno or errno.EIO)
        if moved != self.size_bytes:
            raise self._failure(moved, request)
        lane.finish(moved)
        if not self._direct:
            os.posix_fadvise(self._fd, at, moved, os.POSIX_FADV_DONTNEED)
        if not writes:
            self.bench.check(buffer, self._position + offset, self._key, at, perf_counter())

    def sync(self, lane: Lane) -> bool:
        if self.is_read or not self.storage.capabilities().fsync:
            return False
        context = self.bench.context
        lane.unsynced_bytes = sum(each.bytes_read for each in context.activity.lanes)
        lane.patience_s = min(
            FLUSH_PATIENCE * context.stall_timeout_s,
            lane.unsynced_bytes / _SLOWEST_SYNC_BYTES_PER_S,
        )
        context.activity.rest(lane.patience_s)
        lane.busy_since = perf_counter()
        try:
            os.fsync(self._fd)
        except OSError as error:  # A second try could succeed although the bytes are lost.
            raise _posix(self.bench).explain(error, self._key, "sync") from None
        lane.busy_since = 0.0
        return True

    def end(self, lanes: Sequence[Lane]) -> None:
        if self._queue:
            self._queue.close()
        if self._fd >= 0:
            with contextlib.suppress(OSError):  # The sync has told of any failure.
                os.close(self._fd)

    def _open(self, lane: Lane) -> None:
        """Without O_DIRECT each write is synced, or the page cache would take them by the GiB."""
        storage, flags = _posix(self.bench), os.O_RDONLY if self.is_read else os.O_RDWR
        lane.busy_since = perf_counter()
        try:
            flags |= os.O_DIRECT if self._direct else os.O_DSYNC
            self._fd = os.open(storage.prefix + self._key, flags)
            page_cache.drop(self._fd)
            if not self._direct and self.test != "read":
                os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_RANDOM)
        except FileNotFoundError:
            is_own = self.owner == self.bench.context.rank
            raise self.bench.lost(storage.uri(self._key), is_own) from None
        except OSError as error:
            raise storage.explain(error, self._key, "open") from None
        lane.busy_since = 0.0

    def _work_in_queue(self, queue: KernelQueue, lanes: Sequence[Lane], window: Window) -> None:
        """The hot loop, in which each call costs a few percent of a small read."""
        bench, size_bytes, key = self.bench, self.size_bytes, self._key
        start, position, requests = self._start, self._position, self.requests
        buffers, fill, check = list(self._buffers.values()), bench.layout.pattern.fill, bench.check
        prepare, add_end, add_duration = queue.prepare, window.ends.append, window.durations.append
        is_first, is_large = (
            self.test not in bench.has_kernel_queue,
            size_bytes >= _ALONE_FROM_BYTES,
        )
        submit = partial(self._submit_and_count_sleeps, queue) if is_first else queue.submit
        asked: list[Request] = [(0, READ)] * len(lanes)
        free, self._sleeps = list(range(len(lanes))), 0
        in_flight = 0
        try:
            while True:
                for slot, request in zip(free, requests, strict=False):
                    offset, pass_number = asked[slot] = request
                    if writes := pass_number != READ:
                        fill(buffers[slot], position + offset, pass_number)
                    lanes[slot].busy_since = perf_counter()
                    prepare(slot, start + offset, writes)
                    in_flight += 1
                    if writes and is_large:
                        submit()
                if not in_flight:
                    break
                submit()
                ended, now, free = queue.wait(), perf_counter(), []
                failed = []
                for slot, moved in ended:
                    if moved != size_bytes:
                        failed.append((slot, moved))
                        continue
                    lane, (offset, pass_number) = lanes[slot], asked[slot]
                    add_end(now)
                    add_duration(took_s := now - lane.busy_since)
                    lane.busy_since = 0.0
                    lane.busy_s += took_s
                    lane.bytes_read += moved
                    lane.requests += 1
                    if pass_number == READ:
                        check(buffers[slot], position + offset, key, start + offset, now)
                    free.append(slot)
                in_flight -= len(free)
                for number, (slot, moved) in enumerate(failed, 1):
                    error = self._failure(moved, asked[slot])
                    bench.go_past(error, lanes[slot], window, pauses=number == len(failed))
                    prepare(slot, start + asked[slot][0], asked[slot][1] != READ)
                if now > window.deadline:
                    free = []
        except OSError as error:
            raise _posix(bench).explain(error, key, "queue a request for") from None
        if is_first:
            done = sum(lane.requests for lane in lanes)
            bench.has_kernel_queue[self.test] = self._sleeps <= _SLEEPS_A_REQUEST * done

    def _submit_and_count_sleeps(self, queue: KernelQueue) -> None:
        """A filesystem with no queue serves each request within the call, and so one at a time."""
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        queue.submit()
        self._sleeps += resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > before

    def _failure(self, moved: int, request: Request) -> StorageError:
        """`moved` is the request's bytes, or its errno below zero."""
        storage, (offset, pass_number) = _posix(self.bench), request
        action = "read" if pass_number == READ else "write"
        if moved < 0:
            return storage.explain(OSError(-moved, os.strerror(-moved)), self._key, action)
        problem = (
            f"{storage.uri(self._key)}: a {action} at offset {self._start + offset:,} moved "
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
