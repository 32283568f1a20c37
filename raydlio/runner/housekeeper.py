"""Untimed work on a storage, outside any run. It has a deadline, and can be interrupted.

It is done by a child of the driver, which needs no cluster, or by a rank if only the hosts mount
the storage. Either keeps its leases until it is closed.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from raydlio.config.environment import Environment
from raydlio.errors import RunError
from raydlio.launch.ranks.watchdog import Watchdog
from raydlio.launch.waits import WaitLines
from raydlio.metrics.progress import Progress
from raydlio.rank.activity import Heartbeat
from raydlio.rank.context import RankContext
from raydlio.results.storage_process import StorageProcess
from raydlio.runner.session import Session

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

Value = TypeVar("Value")

_POLL_S = 0.25
_ANSWER_S = 30.0  # For the child itself, which may first have to start.

_context = RankContext()
_running: list[Future[Any]] = []


class Housekeeper(contextlib.ExitStack):
    def __init__(self, current: Session, location: str, *, by_rank: bool) -> None:
        self._session, self._location, self._by_rank = current, location, by_rank
        super().__init__()
        self._store = self.enter_context(StorageProcess(current.environment))
        self._group: RankGroup | None = None

    def run(self, task: Callable[..., Value], *arguments: Any, stage: Progress) -> Value:
        """`task(context, *arguments)`, as on a rank."""
        if not self._by_rank:
            try:
                return self._run_in_child(task, arguments, stage)
            except (KeyboardInterrupt, RunError):
                self._store.close()  # Or the task would go on.
                raise
        if not self._group:
            self._group = self.enter_context(self._session.start_ranks(1, checked=False))
        self._group.launch = launch = self._session.launch
        self._group.watchdog.timeout_s = launch.stall_timeout
        return self._group.all(task, *arguments, stage=stage)[0]

    def _run_in_child(self, task: Callable[..., Value], arguments: Any, stage: Progress) -> Value:
        current, place = self._session, self._location
        timeout_s = current.launch.stall_timeout
        self._store.run(place, _ANSWER_S, _start, current.environment, timeout_s, task, arguments)
        watchdog, lines = Watchdog([""], timeout_s), WaitLines()
        watchdog.restart(time.monotonic())
        while True:
            beat, values = self._store.run(place, _ANSWER_S, _poll)
            current.observer.progress(replace(stage, done=beat.done))
            if values:
                value: Value = values[0]
                return value
            if current.launch.cancel.is_set():
                raise KeyboardInterrupt
            watchdog.hear(0, beat, now := time.monotonic())
            if stall := watchdog.stall([0], now):
                raise RunError(
                    f"stalled: {self._described(stall.causes[0], beat)}",
                    "Check the storage from this machine. If it is only slow, raise "
                    "--stall-timeout.",
                )
            cause = watchdog.waits([0], now).get(0, "")
            lines.tell(current.observer, cause and self._described(cause, beat))

    def _described(self, cause: str, beat: Heartbeat) -> str:
        place = f"file {beat.file}" if beat.file else f"under {beat.root or self._location}"
        return f"this machine {cause}, in {beat.position()}, {place}"


def _start(
    environment: Environment, timeout_s: float, task: Callable[..., Any], arguments: Any
) -> None:
    def work() -> None:
        try:
            outcome.set_result(task(_context, *arguments))
        except Exception as error:
            outcome.set_exception(error)

    environment.apply()
    _context.stall_timeout_s, _context.activity.done = timeout_s, 0
    _running[:] = [outcome := Future[Any]()]
    threading.Thread(target=work, name="housekeeping", daemon=True).start()


def _poll() -> tuple[Heartbeat, list[Any]]:
    """The list holds the task's value once it has ended."""
    ended, _ = wait(_running, _POLL_S)
    return _context.activity.beat(), [each.result() for each in ended]
