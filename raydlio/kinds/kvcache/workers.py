"""A rank's threads. They fail together, and all can be stopped before their files are removed."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import count
from typing import Any, TypeVar

import numpy as np

from raydlio.rank.activity import Activity
from raydlio.storage.base import ALIGNMENT, Lane

Value = TypeVar("Value")
_Task = tuple[int, Future[Any], Callable[..., Any], Any]
_POLL_S = 0.1


class Stopped(Exception):
    """Another thread failed, or the run was ended."""


class Workers:
    def __init__(self, activity: Activity) -> None:
        self.lanes: list[Lane] = []
        self._activity = activity
        self._stopped = threading.Event()
        self._errors: list[BaseException] = []
        self._crews: list[_Crew] = []

    def pool(self, name: str, threads: int, request_bytes: int = 0) -> LanePool:
        return self.shared_pools(name, threads, [request_bytes])[0]

    def shared_pools(
        self, name: str, threads: int, request_bytes: Sequence[int], *, take_sides: bool = False
    ) -> list[LanePool]:
        """A pool for each size of request, all served by the same threads, oldest task first.

        With `take_sides`, each pool has an equal share of the threads, which serve the others only
        when their own has no task.
        """
        self._crews.append(crew := _Crew(name, threads, take_sides, self._work))
        for size_bytes in request_bytes:
            lanes = [Lane(size_bytes, len(self.lanes) + number) for number in range(threads)]
            self.lanes += lanes
            crew.pools.append(LanePool(crew, lanes))
        return crew.pools

    def check(self) -> None:
        if self._stopped.is_set():
            raise self._errors[0] if self._errors else Stopped

    def rest_until(self, moment: float) -> None:
        """Sleep until this `perf_counter` time, which the watchdog does not count as a stall."""
        if (seconds := moment - time.perf_counter()) > 0:
            self._activity.plan_sleep(seconds)
            self._stopped.wait(seconds)
        self.check()

    def allow(self, seconds: float) -> None:
        """This much longer with no progress is no stall."""
        self._activity.rest(seconds)

    def wait_for(self, is_done: Callable[[float], object]) -> None:
        """`is_done` waits for up to the time that it is given."""
        while not is_done(_POLL_S):
            self.check()
        self.check()

    def result(self, future: Future[Value]) -> Value:
        while True:
            try:
                return future.result(_POLL_S)
            except TimeoutError:
                self.check()

    def stop(self, patience_s: float = 0.0) -> bool:
        """Stop the threads. Returns whether all have ended within `patience_s`."""
        self._stopped.set()
        threads = [thread for crew in self._crews for thread in crew.close()]
        deadline = time.monotonic() + patience_s
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in threads)

    def _work(self, crew: _Crew, number: int) -> None:
        while (taken := crew.take(number)) and not self._stopped.is_set():
            lane, (_, future, work, arguments) = taken
            try:
                future.set_result(work(lane, *arguments))
            except BaseException as error:
                if not self._stopped.is_set():
                    self._activity.failed_key = lane.key
                    self._errors.append(error)
                    self._stopped.set()
            lane.busy_since = 0.0


class LanePool:
    """Runs `work(lane, *arguments)` in order of submission."""

    def __init__(self, crew: _Crew, lanes: list[Lane]) -> None:
        self._crew, self.lanes = crew, lanes
        self.tasks: deque[_Task] = deque()

    def map_buffers(self, most_bytes: int) -> None:
        """Take the first lanes' page faults now. A real engine pins its buffers when it starts."""
        for lane in self.lanes[: most_bytes // self.lanes[0].request_bytes]:
            np.frombuffer(lane.buffer(lane.request_bytes), np.uint8)[::ALIGNMENT] = 0

    def submit(self, work: Callable[..., Value], *arguments: Any) -> Future[Value]:
        future: Future[Value] = Future()
        self._crew.put(self, future, work, arguments)
        return future


class _Crew:
    """Threads start when first needed, so that idle ones and their buffers cost nothing."""

    def __init__(
        self, name: str, size: int, take_sides: bool, work: Callable[[_Crew, int], None]
    ) -> None:
        self._name, self._size, self._take_sides, self._work = name, size, take_sides, work
        self.pools: list[LanePool] = []
        self._threads: list[threading.Thread] = []
        self._changed, self._numbers = threading.Condition(), count()
        self._idle, self._is_closed = 0, False

    def put(
        self, pool: LanePool, future: Future[Any], work: Callable[..., Any], arguments: Any
    ) -> None:
        with self._changed:
            pool.tasks.append((next(self._numbers), future, work, arguments))
            self._changed.notify()
            is_short = sum(len(each.tasks) for each in self.pools) > self._idle
            if is_short and (number := len(self._threads)) < self._size and not self._is_closed:
                name = f"{self._name} {number}"
                thread = threading.Thread(None, self._work, name, (self, number), daemon=True)
                self._threads.append(thread)
                thread.start()

    def take(self, number: int) -> tuple[Lane, _Task] | None:
        """This thread's next task, and its lane in that task's pool. None once closed."""
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._is_closed or any(p.tasks for p in self.pools))
            self._idle -= 1
            if self._is_closed:
                return None
            pool = self.pools[number % len(self.pools)]
            if not (self._take_sides and pool.tasks):
                pool = min((p for p in self.pools if p.tasks), key=lambda p: p.tasks[0][0])
            return pool.lanes[number], pool.tasks.popleft()

    def close(self) -> list[threading.Thread]:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            return self._threads
