"""The interface between the step loop and a loader, and the base of the threaded loaders."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from queue import SimpleQueue
from typing import Protocol

from raydlio.dataset.shards import Piece
from raydlio.storage.base import Lane
from raydlio.storage.deadline import expendable

Read = Callable[[Piece, Lane], Iterator[int]]
"""Reads a piece, and yields how many more of its samples are complete."""

_bytes_of = attrgetter("bytes_read")
_JOIN_POLL_S = 0.25


class BatchSource(Protocol):
    """One epoch's batches for one rank."""

    @property
    def bytes_read(self) -> int:
        """The bytes read so far in this epoch."""

    def start(self) -> None:
        """Begin to read. The clock is running."""

    def next_batch(self) -> None:
        """Wait for the next batch, or raise what kept it from coming."""

    def refill(self) -> None:
        """Replace the batch just taken. Waking a thread is slow, so the loop calls this once the
        compute time has begun."""

    def close(self, wait: bool = False) -> None:
        """Stop reading. Only a finished epoch waits: a failed one may have a reader stuck."""


@dataclass(frozen=True)
class Readers:
    """The threads that a loader may run, one for each lane."""

    read: Read
    lanes: Sequence[Lane]
    on_error: Callable[[str], None] = lambda key: None
    """Called with the key of the file that failed first."""
    at_exit: Callable[[], None] = lambda: None
    """Each thread calls it as it ends."""


class Wakeup:
    """Like a `threading.Condition`, at half the cost. It is used with the loader's lock held."""

    __slots__ = ("_lock", "_tokens", "waiting")

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock
        self._tokens: SimpleQueue[None] = SimpleQueue()
        self.waiting = 0

    def wait(self) -> None:
        self.waiting += 1
        self._lock.release()
        self._tokens.get()
        self._lock.acquire()

    def notify(self, threads: int = 1) -> None:
        while self.waiting and threads > 0:
            self.waiting -= 1
            threads -= 1
            self._tokens.put(None)

    def notify_all(self) -> None:
        self.notify(self.waiting)


class ThreadedSource(ABC):
    """Bytes are dropped once checked, so all that passes from the readers to the loop is a count.

    One lock guards every count, those of the subclasses too.
    """

    def __init__(self, readers: Readers, batch_size: int, ahead_samples: int) -> None:
        self.readers = readers
        self.lock = threading.Lock()
        self.closed = False
        self._batch_size, self._ahead = batch_size, ahead_samples
        self._limit = ahead_samples
        """The samples that the loop has asked for, those that it prefetches included."""
        self._ready = 0
        """The samples that have reached the loop's queue, in the loader's order."""
        self._taken = 0
        self._error: BaseException | None = None
        self._wakeups: list[Wakeup] = []
        # The loop waits by taking a lock that is held, and a reader wakes it by releasing that. A
        # Condition does the same in Python, which costs a short step several microseconds.
        self._arrival = threading.Lock()
        self._arrival.acquire()
        self._loop_waits = False
        self._threads: dict[Lane, threading.Thread] = {}
        self._live_threads = 0

    @property
    def bytes_read(self) -> int:
        return sum(map(_bytes_of, self.readers.lanes))

    def start(self) -> None:
        # The lanes go to the workers in turn, so no worker's requests all queue behind another's.
        for lane in self.readers.lanes:
            if thread := self._threads.get(lane):
                thread.start()

    def next_batch(self) -> None:
        self._taken += self._batch_size
        if self._ready < self._taken:
            with self.lock:
                self._ask(self._taken)  # The read-ahead may be less than one batch.
                waits = self._loop_waits = bool(
                    self._ready < self._taken and self._live_threads and not self._error
                )
            if waits:
                self._arrival.acquire()
        if self._error:
            raise self._error
        if self._ready < self._taken:
            raise RuntimeError(f"the shard ended after {self._ready} of {self._taken} samples")

    def refill(self) -> None:
        with self.lock:
            self._ask(self._taken + self._ahead)

    def close(self, wait: bool = False) -> None:
        with self.lock:
            self.closed = True
            for wakeup in self._wakeups:
                wakeup.notify_all()
        if wait:
            for thread in self._threads.values():
                while thread.is_alive() and not self._error:  # A stuck reader never ends.
                    thread.join(_JOIN_POLL_S)
            if self._error:
                raise self._error

    def wakeup(self) -> Wakeup:
        """For readers to wait on. `close` wakes them."""
        self._wakeups.append(wakeup := Wakeup(self.lock))
        return wakeup

    def add_thread(self, work: Callable[[Lane], None], lane: Lane) -> None:
        name = f"reader {len(self._threads)}"
        self._threads[lane] = threading.Thread(
            target=self._run, args=(work, lane), name=name, daemon=True
        )
        self._live_threads += 1

    def progressed(self) -> None:
        """A reader calls this, with the lock held, when it has more samples."""
        self._advance()
        if self._loop_waits and self._ready >= self._taken:
            self._loop_waits = False
            self._arrival.release()

    def fail(self, error: BaseException, key: str) -> None:
        """A reader has ended, or is stuck for good. The loop gets the first error."""
        with self.lock:
            if not self._error:
                self.readers.on_error(key)
                self._error = error
            self._wake_loop()

    @abstractmethod
    def _advance(self) -> None:
        """With the lock held: add to `_ready` what is next in order, and wake the readers that
        `_limit` now lets go on."""

    def _ask(self, limit: int) -> None:
        if limit > self._limit:
            self._limit = limit
            self._advance()

    def _run(self, work: Callable[[Lane], None], lane: Lane) -> None:
        try:
            with expendable(self._give_up):
                work(lane)
        except BaseException as error:
            self.fail(error, lane.key)
        finally:
            with self.lock:
                self._live_threads -= 1
                if not self._live_threads:
                    self._wake_loop()
            self.readers.at_exit()

    def _give_up(self, error: BaseException) -> None:
        """Blame the oldest request, since some loaders' threads have no fixed lane."""
        oldest = min(self.readers.lanes, key=lambda lane: lane.busy_since or math.inf)
        self.fail(error, oldest.key)

    def _wake_loop(self) -> None:
        if self._loop_waits:
            self._loop_waits = False
            self._arrival.release()


def left_unread(key: str, samples: int) -> RuntimeError:
    """The error for a format that yields too few samples, which would otherwise hang the loop."""
    return RuntimeError(f"{key}: the format left {samples} samples unread")
