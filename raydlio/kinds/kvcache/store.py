"""The chunks on the storage that all ranks share, as one rank reads, writes and evicts them."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.recipe import CacheContent, WrongBytesError
from raydlio.kinds.kvcache.workers import Workers
from raydlio.metrics.reads import ReadLog
from raydlio.storage.base import Lane, ReplacedError, Storage, WriteRaceError
from raydlio.units import GIB

_WRITE_BUFFER_BYTES = 5 * GIB  # LMCache's default host buffer, in which chunks await their write.
_RACES = 3  # Losing this many write races in a row, with no file there, is a storage fault.


@dataclass
class Traffic:
    """The times are `perf_counter`'s until the rank has finished, then from the run's start."""

    read: int = 0
    half_written: int = 0
    unwritten: int = 0
    written: list[tuple[int, float]] = field(default_factory=list)
    """Each chunk, and when it was complete."""
    evicted: list[tuple[int, float]] = field(default_factory=list)


class ChunkStore:
    """A rank evicts only what it wrote, within its share of the capacity. So the ranks need no
    shared index, and together never exceed the capacity."""

    def __init__(
        self,
        storage: Storage,
        plan: KvCachePlan,
        workers: Workers,
        logs: tuple[ReadLog, ReadLog],
    ) -> None:
        self._storage, self._plan, self._workers = storage, plan, workers
        self._content = CacheContent(storage, plan.request_bytes)
        self._read_log, self._write_log = logs
        # Where files are written in place, a short one is just another rank's work in progress.
        self._is_atomic = storage.capabilities().atomic_writes
        self._room = plan.chunks_per_rank
        writers = min(plan.write_concurrency, self._room or plan.write_concurrency)
        self._finders = workers.pool("look-up", plan.concurrency)
        self._readers = workers.pool("reader", plan.concurrency, plan.request_bytes)
        self._writers = workers.pool("writer", writers, plan.request_bytes)
        self.writer_lanes = workers.lanes[-writers:]
        self._changed = threading.Condition()
        self._own: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._pending: set[int] = set()
        self._in_flight = 0
        self.traffic = Traffic()
        self.give_up_at = math.inf
        """Writes that have not begun by then are dropped, so that an overloaded run ends."""

    def stored_prefix(self, chunks: Sequence[int]) -> int:
        """How many of these, from the first, are whole on the storage."""
        found, window = 0, 1
        while found < len(chunks):
            asked = [self._finders.submit(self._is_whole, c) for c in chunks[found:][:window]]
            for future in asked:
                if not self._workers.result(future):
                    return found
                found += 1
            window = min(2 * window, self._plan.concurrency)
        return found

    def read_prefix(self, chunks: Sequence[int]) -> int:
        """How many, from the first, could be read: another rank may evict one meanwhile."""
        with self._changed:
            for chunk in reversed(chunks):  # So a prefix is evicted after what follows it.
                if chunk in self._own:
                    self._own.move_to_end(chunk)
        asked = [self._readers.submit(self._read, chunk) for chunk in chunks]
        return [*map(self._workers.result, asked), False].index(False)

    def write_behind(self, chunks: Sequence[int]) -> None:
        """Returns once they fit into the buffer of chunks that wait to be written."""
        most = _WRITE_BUFFER_BYTES // self._plan.chunk_bytes
        with self._changed:
            for chunk in chunks:
                self._wait_for_fewer_than(most)
                if chunk not in self._pending:
                    self._pending.add(chunk)
                    self._writers.submit(self._write, chunk)

    def drain(self) -> None:
        with self._changed:
            self._wait_for_fewer_than(1)

    def _wait_for_fewer_than(self, count: int) -> None:
        self._workers.wait_for(
            lambda seconds: self._changed.wait_for(lambda: len(self._pending) < count, seconds)
        )

    def _size(self, lane: Lane, chunk: int) -> int | None:
        lane.key, lane.busy_since = self._plan.key(chunk), perf_counter()
        size_bytes = self._storage.size(lane.key)
        lane.finish(0)
        return size_bytes

    def _is_whole(self, lane: Lane, chunk: int) -> bool:
        size_bytes = self._size(lane, chunk)
        if self._is_atomic and size_bytes not in (None, self._plan.chunk_bytes):
            with self._changed:
                self.traffic.half_written += 1
        return size_bytes == self._plan.chunk_bytes

    def _read(self, lane: Lane, chunk: int) -> bool:
        try:
            with self._logged(self._read_log, lane):
                try:
                    self._content.read(self._plan.key(chunk), self._plan.chunk_bytes, lane)
                except ReplacedError:  # By another host that wrote it at the same time.
                    self._content.read(self._plan.key(chunk), self._plan.chunk_bytes, lane)
        except (NotFoundError, WriteRaceError):
            return False
        except (StorageError, DatasetError) as error:
            # Another host may have evicted the file while it was open here, which NFS calls stale.
            if isinstance(error, WrongBytesError) or self._is_whole(lane, chunk):
                raise
            return False
        with self._changed:
            self.traffic.read += 1
        return True

    def _write(self, lane: Lane, chunk: int) -> None:
        plan = self._plan
        size_bytes = self._size(lane, chunk)
        is_missing = size_bytes is None or (self._is_atomic and size_bytes != plan.chunk_bytes)
        if is_missing and perf_counter() > self.give_up_at:
            with self._changed:
                self.traffic.unwritten += 1
        elif is_missing:
            self._make_room(lane)
            is_own = self._store(lane, chunk)
            with self._changed:
                self._in_flight -= 1
                if is_own:
                    self._own[chunk] = None
                    self._own.move_to_end(chunk)
                    self.traffic.written.append((chunk, perf_counter()))
        with self._changed:
            self._pending.remove(chunk)
            self._changed.notify_all()

    def _store(self, lane: Lane, chunk: int, races: int = _RACES) -> bool:
        """Write the chunk. Returns False if another rank wrote it first."""
        plan = self._plan
        try:
            with self._logged(self._write_log, lane):
                # Without O_DIRECT, only a sync takes the bytes beyond this host's memory.
                self._content.write(plan.key(chunk), plan.chunk_bytes, lane, sync=not plan.direct)
        except WriteRaceError:
            if self._size(lane, chunk) is not None:
                return False
            if races == 1:
                raise
            return self._store(lane, chunk, races - 1)  # The winner may have evicted it by now.
        return True

    def _make_room(self, lane: Lane) -> None:
        """Evict a chunk if this rank's share is full. There are never more writers than slots."""
        with self._changed:
            self._in_flight += 1
            if self._room is None or len(self._own) + self._in_flight <= self._room:
                return
            victim, _ = self._own.popitem(last=False)
            self.traffic.evicted.append((victim, perf_counter()))
        lane.key, lane.busy_since = self._plan.key(victim), perf_counter()
        with contextlib.suppress(WriteRaceError):  # It now counts in its new writer's share.
            self._storage.delete(lane.key)
        lane.finish(0)

    @contextlib.contextmanager
    def _logged(self, log: ReadLog, lane: Lane) -> Iterator[None]:
        began = perf_counter()
        yield
        number = self._workers.lanes.index(lane)
        log.append((began, began, perf_counter(), self._plan.chunk_bytes, number, lane.key))
