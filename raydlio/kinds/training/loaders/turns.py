"""Workers whose small files may be cached. While they are, one thread serves them all in turn.

Threads that read side by side hand the GIL over at every system call, which costs more than a read
from the cache. There is still a thread for each worker. Before a worker first waits, it passes the
turn on, and from then on reads beside the others. So slow storage gets a read from each worker.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial

from raydlio.kinds.training.loaders.workers import Worker, WorkerLoader
from raydlio.storage.base import Lane

SAMPLES_APART = 1024
"""After a wait, a worker reads so many before it tries a turn again, since a miss costs time."""


class _TurnTaker(Worker):
    def __init__(self, turns: Turns, lane: Lane, batches: Iterator[int]) -> None:
        super().__init__(turns.loader)
        self._turns, self.lane, self.batches = turns, lane, batches
        self.apart_until = 0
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
        self._in_turn: deque[_TurnTaker] = deque()
        self._apart: deque[_TurnTaker] = deque()
        self._has_turn: _TurnTaker | None = None
        self._idle, self._threads_coming = loader.wakeup(), 0
        self._workers_left = 0

    def add_worker(self, lane: Lane, batches: Iterator[int]) -> None:
        """`batches` reads on this lane, and yields how many more samples are complete."""
        self._workers_left += 1
        _TurnTaker(self, lane, batches).resume()
        self.loader.add_thread(self._work, lane)

    def schedule(self, worker: _TurnTaker) -> None:
        (self._apart if worker.ready < worker.apart_until else self._in_turn).append(worker)
        self._wake_helper()

    def _wake_helper(self) -> None:
        needed = len(self._apart) + bool(self._in_turn and not self._has_turn)
        if self._threads_coming < needed and self._idle.waiting:
            self._threads_coming += 1
            self._idle.notify()

    def _before_waiting(self, worker: _TurnTaker) -> None:
        worker.lane.before_waiting, worker.lane.tells_of_waits = None, False
        with self.loader.lock:
            worker.apart_until, self._has_turn = worker.ready + SAMPLES_APART, None
            self._wake_helper()

    def _work(self, _: Lane) -> None:
        loader, worker, samples = self.loader, None, None
        while True:
            with loader.lock:
                if worker:
                    self._count(worker, samples)
                if not (worker := self._next_worker()):
                    return
            try:
                samples = next(worker.batches, None)
            except BaseException as error:
                loader.fail(error, worker.lane.key)
                return

    def _next_worker(self) -> _TurnTaker | None:
        while self._workers_left and not self.loader.closed:
            if self._apart:
                return self._apart.popleft()
            if self._in_turn and not self._has_turn:
                worker = self._has_turn = self._in_turn.popleft()
                worker.lane.before_waiting = partial(self._before_waiting, worker)
                return worker
            self._idle.wait()
            self._threads_coming -= 1
        self._idle.notify_all()
        return None

    def _count(self, worker: _TurnTaker, samples: int | None) -> None:
        if worker is self._has_turn:
            self._has_turn = None
        if samples is None:
            worker.ended = True
            self._workers_left -= 1
        else:
            worker.ready += samples
        worker.busy = False
        self._threads_coming += 1  # This one is free.
        worker.resume()
        self.loader.progressed()
        self._threads_coming -= 1
