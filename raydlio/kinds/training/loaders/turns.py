"""Workers whose small files may be cached. While they are, one thread serves them all in turn.

Threads that read side by side hand the GIL over at every system call, which costs more than a read
from the cache. There is still a thread for each worker. Before one first waits, it passes the turn
to another, and reads the rest of its batch beside it. So slow storage gets a read from each worker.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial

from raydlio.kinds.training.loaders.workers import Worker, WorkerLoader
from raydlio.storage.base import Lane


class _TurnTaker(Worker):
    def __init__(self, turns: Turns, lane: Lane, batches: Iterator[int]) -> None:
        super().__init__(turns.loader)
        self._turns, self.lane, self.batches = turns, lane, batches
        self.before_waiting = partial(turns.pass_on, lane)
        self.busy = False
        """Whether a thread is serving it, or it is queued for one."""

    def resume(self) -> None:
        if self.ready < self.ordered and not (self.busy or self.ended):
            self.busy = True
            self._turns.schedule(self)


class Turns:
    """The reads must call their lane's `before_waiting` ahead of anything that may wait."""

    def __init__(self, loader: WorkerLoader) -> None:
        self.loader = loader
        self._runnable: deque[_TurnTaker] = deque()
        self._idle = loader.wakeup()
        self._is_taken = False
        self._workers_left = 0

    def add_worker(self, lane: Lane, batches: Iterator[int]) -> None:
        """`batches` reads on this lane, and yields how many more samples are complete."""
        self._workers_left += 1
        _TurnTaker(self, lane, batches).resume()
        self.loader.add_thread(self._work, lane)

    def schedule(self, worker: _TurnTaker) -> None:
        self._runnable.append(worker)
        if not self._is_taken and len(self._runnable) == 1:
            self._idle.notify()

    def pass_on(self, lane: Lane) -> None:
        lane.before_waiting, lane.tells_of_waits = None, False
        with self.loader.lock:
            self._is_taken = False
            if self._runnable:
                self._idle.notify()

    def _work(self, _: Lane) -> None:
        loader, worker, samples = self.loader, None, None
        while True:
            with loader.lock:
                if worker:
                    self._count(worker, samples)
                if not (worker := self._take_turn()):
                    return
            try:
                samples = next(worker.batches, None)
            except BaseException as error:
                loader.fail(error, worker.lane.key)
                return

    def _take_turn(self) -> _TurnTaker | None:
        while self._workers_left and not self.loader.closed:
            if self._runnable and not self._is_taken:
                worker, self._is_taken = self._runnable.popleft(), True
                worker.lane.before_waiting = worker.before_waiting
                return worker
            self._idle.wait()
        self._idle.notify_all()
        return None

    def _count(self, worker: _TurnTaker, samples: int | None) -> None:
        is_others = self._is_taken and not worker.lane.before_waiting
        self._is_taken = True  # This thread is free, so wake no other.
        if samples is None:
            worker.ended = True
            self._workers_left -= 1
        else:
            worker.ready += samples
        worker.busy = False
        worker.resume()
        self.loader.progressed()
        self._is_taken = is_others
