"""The files on the storage that all engines share, as one engine reads, writes and evicts them."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from time import perf_counter

from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.kinds.kvcache.engine_threads import Queue, engine_threads
from raydlio.kinds.kvcache.order_of_use import OwnFiles
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.recipe import CacheContent, WrongBytesError
from raydlio.kinds.kvcache.workers import Workers
from raydlio.metrics.reads import ReadLog
from raydlio.storage.base import Lane, ReplacedError, Storage, WriteRaceError
from raydlio.units import GIB, MIB

_WRITE_BUFFER_BYTES = 5 * GIB  # LMCache's default host buffer, in which chunks await their write.
_MAPPED_BYTES = 128 * MIB  # Before the run, of the readers' buffers and again of the writers'.
_SLOWEST_BYTES_PER_S = 10 * MIB  # Of an engine. Below it, a long wait counts as a stall.
_RACES = 3  # Losing this many write races in a row, with no file there, is a storage fault.


@dataclass
class Traffic:
    """The times are `perf_counter`'s until the rank has finished, then from the run's start."""

    read: int = 0
    half_written: int = 0
    unwritten: int = 0
    written: list[tuple[int, float]] = field(default_factory=list)
    """Each file, and when it was complete."""
    evicted: list[tuple[int, float]] = field(default_factory=list)


class ChunkStore:
    """An engine evicts only what it wrote, within its share of the capacity. So the engines need
    no shared index, and together never exceed the capacity."""

    def __init__(
        self,
        storage: Storage,
        plan: KvCachePlan,
        workers: Workers,
        logs: tuple[ReadLog, ReadLog],
        own: OwnFiles,
        longest_s: float,
    ) -> None:
        self._storage, self._plan, self._workers, self._own = storage, plan, workers, own
        self._content = CacheContent(storage, plan.piece_bytes)
        self._read_log, self._write_log = logs
        # Where files are written in place, a short one is just another rank's work in progress.
        self._is_atomic = storage.capabilities().atomic_writes
        self._room = plan.files_per_engine or math.inf
        self._threads = engine_threads(plan, workers)
        self.writer_lanes = self._threads.writes.pool.lanes
        self._threads.writes.pool.map_buffers(min(_MAPPED_BYTES, plan.distinct_bytes))
        self._threads.reads.pool.map_buffers(min(_MAPPED_BYTES, plan.reusable_bytes or 0))
        self._changed = threading.Condition()
        self._pending: set[int] = set()
        self._in_flight = 0
        self.traffic = Traffic()
        self._origin, self._longest_s = 0.0, longest_s
        self.give_up_at = math.inf
        """Writes that have not begun by then are dropped, so that an overloaded run ends."""

    def start(self, origin: float) -> None:
        self._origin, self.give_up_at = origin, origin + (self._plan.give_up_s or math.inf)

    def look_up(self, files: Sequence[int]) -> tuple[set[int], float]:
        """Those that are whole on the storage, and how long the look-up waited behind writes."""
        queue, began = self._threads.look_ups, perf_counter()
        is_behind_writes = queue.waits_for_writes and bool(self._pending)
        asked = [queue.pool.submit(self._look_up, batch) for batch in queue.split(files)]
        answers = list(map(self._workers.result, asked))
        waited_s = max((at - began for _, at in answers if is_behind_writes), default=0.0)
        return {file for whole, _ in answers for file in whole}, waited_s

    def read(self, files: Sequence[int]) -> set[int]:
        """Those that could be read: another engine may evict one meanwhile."""
        queue = self._threads.reads
        self._be_patient(queue, len(files))
        asked = [queue.pool.submit(self._read_batch, batch) for batch in queue.split(files)]
        return {file for each in asked for file in self._workers.result(each)}

    def write_behind(self, files: Sequence[int]) -> None:
        """Returns once they fit into the buffer of files that wait to be written."""
        queue = self._threads.writes
        most = max(1, self._plan.tensor_parallel * _WRITE_BUFFER_BYTES // self._plan.chunk_bytes)
        with self._changed:
            for start in range(0, len(files), most):
                some = files[start : start + most]
                self._wait_for_fewer_than(most - len(some) + 1)
                new = [file for file in some if file not in self._pending]
                self._pending.update(new)
                self._be_patient(queue, len(new))
                for batch in queue.split(new):
                    queue.pool.submit(self._write_batch, batch)

    def drain(self) -> None:
        with self._changed:
            self._wait_for_fewer_than(1)
        unsettled_bytes = len(self.traffic.written) * self._plan.chunk_bytes
        self._workers.allow(min(self._longest_s, unsettled_bytes / _SLOWEST_BYTES_PER_S))
        self._storage.settle()  # What only the page cache holds is not yet written.

    def _wait_for_fewer_than(self, count: int) -> None:
        self._workers.wait_for(
            lambda seconds: self._changed.wait_for(lambda: len(self._pending) < count, seconds)
        )

    def _be_patient(self, queue: Queue, more_files: int) -> None:
        """A file is one request. On slow storage, many at once show no progress until all end."""
        lanes = queue.pool.lanes
        in_flight = min(len(lanes), more_files + sum(bool(lane.busy_since) for lane in lanes))
        seconds = min(self._longest_s, in_flight * self._plan.chunk_bytes / _SLOWEST_BYTES_PER_S)
        self._workers.allow(seconds)
        for lane in lanes:
            lane.patience_s = max(lane.patience_s, seconds)

    def _look_up(self, lane: Lane, files: Sequence[int]) -> tuple[list[int], float]:
        began = perf_counter()
        return [file for file in self._until_stopped(files) if self._is_whole(lane, file)], began

    def _read_batch(self, lane: Lane, files: Sequence[int]) -> list[int]:
        return list(takewhile(partial(self._read, lane), self._until_stopped(files)))

    def _write_batch(self, lane: Lane, files: Sequence[int]) -> None:
        for file in self._until_stopped(files):
            self._write(lane, file)

    def _until_stopped(self, files: Sequence[int]) -> Iterator[int]:
        for file in files:
            self._workers.check()
            yield file

    def _size(self, lane: Lane, file: int) -> int | None:
        lane.key, lane.busy_since = self._plan.key(file), perf_counter()
        size_bytes = self._storage.size(lane.key)
        lane.finish(0)
        return size_bytes

    def _is_whole(self, lane: Lane, file: int) -> bool:
        size_bytes = self._size(lane, file)
        if self._is_atomic and size_bytes not in (None, self._plan.chunk_bytes):
            with self._changed:
                self.traffic.half_written += 1
        return size_bytes == self._plan.chunk_bytes

    def _read(self, lane: Lane, file: int) -> bool:
        try:
            with self._logged(self._read_log, lane):
                try:
                    self._content.read(self._plan.key(file), self._plan.chunk_bytes, lane)
                except ReplacedError:  # By another host that wrote it at the same time.
                    self._content.read(self._plan.key(file), self._plan.chunk_bytes, lane)
        except (NotFoundError, WriteRaceError):
            return False
        except (StorageError, DatasetError) as error:
            # Another host may have evicted the file while it was open here, which NFS calls stale.
            if isinstance(error, WrongBytesError) or self._is_whole(lane, file):
                raise
            return False
        with self._changed:
            self.traffic.read += 1
        return True

    def _write(self, lane: Lane, file: int) -> None:
        plan = self._plan
        size_bytes = self._size(lane, file)
        is_missing = size_bytes is None or (self._is_atomic and size_bytes != plan.chunk_bytes)
        if is_missing and perf_counter() > self.give_up_at:
            with self._changed:
                self.traffic.unwritten += 1
        elif is_missing:
            self._make_room(lane)
            is_own = self._store(lane, file)
            with self._changed:
                self._in_flight -= 1
                if is_own:
                    self._own.add(file, perf_counter() - self._origin)
                    self.traffic.written.append((file, perf_counter()))
        with self._changed:
            self._pending.remove(file)
            self._changed.notify_all()

    def _store(self, lane: Lane, file: int, races: int = _RACES) -> bool:
        """Write the file. Returns False if another rank wrote it first."""
        folder = (key := self._plan.key(file)).rpartition("/")[0]
        try:
            with self._logged(self._write_log, lane):
                if folder:  # vLLM makes the folder every time.
                    lane.busy_since = perf_counter()
                    self._storage.make_folder(folder)
                self._content.write_whole(key, self._plan.chunk_bytes, lane)
        except WriteRaceError:
            if self._size(lane, file) is not None:
                return False
            if races == 1:
                raise
            return self._store(lane, file, races - 1)  # The winner may have evicted it by now.
        return True

    def _make_room(self, lane: Lane) -> None:
        """Evict a file if this engine's share is full."""
        with self._changed:
            self._workers.wait_for(
                lambda seconds: self._changed.wait_for(
                    lambda: self._in_flight < self._room, seconds
                )
            )
            self._in_flight += 1
            if len(self._own) + self._in_flight <= self._room:
                return
            victim = self._own.pop_oldest(perf_counter() - self._origin)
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
