"""A rank's side of the probe: a short burst of reads or writes at full speed, at a given depth.

A kind leaves a `Target` in the rank's state, which says what its requests are like.
"""

from __future__ import annotations

import itertools
import secrets
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, Generic, TypeVar

from raydlio.formats.pattern import Pattern
from raydlio.metrics.burst import Burst
from raydlio.rank.bulk_reading import ByteRange
from raydlio.rank.burst import Load, Window, Worker, run_burst
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import ALIGNMENT, Lane, Storage, StorageOptions, partial_name
from raydlio.units import MIB

Task = TypeVar("Task")

_REQUESTS_A_TASK = 8
_FILES_A_LANE = 8  # Of a burst of writes, which bounds the space that it takes.
_PIECE_BYTES = MIB


class Target(Load, Generic[Task]):
    """Each burst goes on with the tasks where the last stopped, and starts over at their end."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._tasks: Iterator[Task] | None = None
        self._lock = threading.Lock()
        self.started_over, self.moves = False, True

    @abstractmethod
    def tasks(self) -> Iterator[Task]: ...

    @abstractmethod
    def move(self, task: Task, lane: Lane) -> Iterator[object]:
        """Yields after each request. It may be left at any of those points."""

    @abstractmethod
    def key(self, task: Task) -> str: ...

    def look_up(self, task: Task, lane: Lane) -> None:
        """The same with no data to move. An object is not opened, so it is asked for a byte."""
        with self.storage.open(self.key(task), lane) as source:
            if not self.storage.evicts:
                source.read(0, 1)

    def prepare(self, context: RankContext) -> None:
        """Untimed, before each burst."""

    def begin(self, context: RankContext, window: Window) -> Sequence[Worker]:
        self.prepare(context)
        self._activity = context.activity
        self._pending = self.of_burst(len(context.activity.lanes))
        return super().begin(context, window)

    def of_burst(self, lanes: int) -> Iterator[Task]:
        self._tasks = self._tasks or self.tasks()
        while True:
            if (task := next(self._tasks, None)) is None:
                self._tasks, self.started_over = self.tasks(), True
                if (task := next(self._tasks, None)) is None:
                    return
            yield task

    def work(self, lane: Lane, window: Window) -> None:
        while perf_counter() < window.deadline:
            with self._lock:
                if (task := next(self._pending, None)) is None:
                    return
            if self.moves:
                for _ in self.move(task, lane):
                    if perf_counter() > window.deadline:
                        break
            else:
                self.look_up(task, lane)
            with self._lock:
                self._activity.done += 1


class Ranges(Target[ByteRange]):
    """Files that a job reads in ranges. Through the page cache, a burst reads each byte once."""

    def __init__(self, storage: Storage, ranges: Sequence[ByteRange]) -> None:
        super().__init__(storage)
        self._ranges, self._task_bytes = ranges, 0
        self._is_cached = storage.evicts and not storage.options.direct

    def prepare(self, context: RankContext) -> None:
        lanes, size_bytes = context.activity.lanes, sum(r.stop - r.start for r in self._ranges)
        request_bytes = lanes[0].request_bytes
        requests = size_bytes // (2 * len(lanes) * request_bytes)
        self._task_bytes = min(max(1, requests), _REQUESTS_A_TASK) * request_bytes
        if self._is_cached:
            for_each({each.key for each in self._ranges}, self.storage.evict, context.activity)
        self._tasks = None

    def of_burst(self, lanes: int) -> Iterator[ByteRange]:
        return self.tasks() if self._is_cached else super().of_burst(lanes)

    def tasks(self) -> Iterator[ByteRange]:
        for key, start, stop in self._ranges:
            for at in range(start, stop, self._task_bytes):
                yield ByteRange(key, at, min(stop, at + self._task_bytes))

    def move(self, task: ByteRange, lane: Lane) -> Iterator[object]:
        lane.opened_at = perf_counter()
        with self.storage.open(task.key, lane) as source:
            read = source.drained if self.storage.options.dropping else source.chunks
            yield from read(task.start, task.stop)

    def key(self, task: ByteRange) -> str:
        return task.key


class Writes(Target[str]):
    """Synced files of noise, under names that listings leave out and `raydlio clean` knows."""

    is_read = False

    def __init__(self, storage: Storage, folder: str, file_bytes: int, most_files: int) -> None:
        super().__init__(storage)
        self._folder, self._file_bytes = folder, -(-file_bytes // ALIGNMENT) * ALIGNMENT
        self._pattern = Pattern(secrets.randbits(64))
        self._positions = itertools.count(0, _PIECE_BYTES)
        self._written: list[str] = []
        self._most_files = most_files

    def tasks(self) -> Iterator[str]:
        while True:
            self._written.append(key := f"{self._folder}/{partial_name()}".lstrip("/"))
            yield key

    def of_burst(self, lanes: int) -> Iterator[str]:
        return itertools.islice(self.tasks(), min(_FILES_A_LANE * lanes, self._most_files))

    def move(self, task: str, lane: Lane) -> Iterator[object]:
        self._write(task, lane, self._file_bytes)
        yield task

    def look_up(self, task: str, lane: Lane) -> None:
        self._write(task, lane, 0)

    def key(self, task: str) -> str:
        return task

    def end(self, lanes: Sequence[Lane]) -> None:
        while self._written:
            lanes[0].key, lanes[0].busy_since = self._written[-1], perf_counter()
            self.storage.delete(self._written.pop())
            lanes[0].busy_since = 0.0

    def _write(self, key: str, lane: Lane, size_bytes: int) -> None:
        """The whole file is one request, whose opening lasts until its first piece is asked for."""

        def pieces() -> Iterator[memoryview]:
            lane.busy_since = perf_counter()
            for offset in range(0, size_bytes, _PIECE_BYTES):
                length = min(_PIECE_BYTES, size_bytes - offset)
                piece = lane.buffer(length)[:length]
                self._pattern.fill(piece, next(self._positions))
                yield piece

        lane.key, lane.opened_at, lane.busy_since = key, perf_counter(), perf_counter()
        self.storage.write(key, pieces(), sync=True)
        lane.finish(size_bytes)


def aim_at_ranges(
    context: RankContext, location: str, options: StorageOptions, own: Sequence[ByteRange]
) -> None:
    storage = context.open_storage(location, options)
    context.state[Target] = Ranges(storage, own)


def aim_at_writes(
    context: RankContext, location: str, folder: str, direct: bool, file_bytes: int, most_files: int
) -> bool:
    """Returns whether the probe's files can be deleted again."""
    options = StorageOptions(direct_writes=direct, timed_writes=True, large_writes=True)
    storage = context.open_storage(location, options)
    context.state[Target] = Writes(storage, folder, file_bytes, most_files)
    return storage.capabilities().delete


def burst(
    context: RankContext, in_flight: int, request_bytes: int, seconds: float, moves: bool
) -> tuple[Burst, bool]:
    """Also returns whether the probe has run out of files by now, and read some again."""
    target: Target[Any] = context.state[Target]
    target.moves = moves
    done = run_burst(context, target, "probe", in_flight, request_bytes, seconds)
    return done, target.started_over
