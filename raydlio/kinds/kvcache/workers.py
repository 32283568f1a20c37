"""A rank's threads. They fail together, and all can be stopped before their files are removed."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from raydlio.rank.activity import Activity
from raydlio.storage.base import Lane

Value = TypeVar("Value")
_POLL_S = 0.1


class Stopped(Exception):
    """Another thread failed, or the run was ended."""


class Workers:
    def __init__(self, activity: Activity) -> None:
        self.lanes: list[Lane] = []
        self._activity = activity
        self._stopped = threading.Event()
        self._errors: list[BaseException] = []
        self._threads: list[threading.Thread] = []
        self._pools: list[LanePool] = []

    def pool(self, name: str, threads: int, request_bytes: int = 0) -> LanePool:
        self._pools.append(pool := LanePool(threads))
        for number in range(threads):
            self.lanes.append(lane := Lane(request_bytes, len(self.lanes)))
            thread = threading.Thread(
                target=self._work, args=(pool, lane), name=f"{name} {number}", daemon=True
            )
            self._threads.append(thread)
            thread.start()
        return pool

    def check(self) -> None:
        if self._stopped.is_set():
            raise self._errors[0] if self._errors else Stopped

    def rest_until(self, moment: float) -> None:
        """Sleep until this `perf_counter` time, which the watchdog does not count as a stall."""
        if (seconds := moment - time.perf_counter()) > 0:
            self._activity.plan_sleep(seconds)
            self._stopped.wait(seconds)
        self.check()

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
        for pool in self._pools:
            pool.close()
        deadline = time.monotonic() + patience_s
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self, pool: LanePool, lane: Lane) -> None:
        while (task := pool.tasks.get()) and not self._stopped.is_set():
            future, work, arguments = task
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

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.tasks: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], Any] | None]
        self.tasks = queue.SimpleQueue()

    def submit(self, work: Callable[..., Value], *arguments: Any) -> Future[Value]:
        future: Future[Value] = Future()
        self.tasks.put((future, work, arguments))
        return future

    def close(self) -> None:
        for _ in range(self._threads):
            self.tasks.put(None)
