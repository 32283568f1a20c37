"""Runs one rank's tasks on a thread of their own, and reports on them from any other."""

from __future__ import annotations

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from raydlio.launch.ranks.messages import Parcel, Report, Request
from raydlio.launch.ranks.tasks import run_task
from raydlio.metrics.operations import Recorded
from raydlio.rank.activity import Heartbeat
from raydlio.rank.context import RankContext


class _Ending(NamedTuple):
    reply: bytes
    has_failed: bool
    beat: Heartbeat


class Executor:
    def __init__(self, context: RankContext) -> None:
        self.context = context
        self._changed = threading.Condition()
        self._stage = 0
        self._ending: _Ending | None = None
        self._orders: SimpleQueue[Request] = SimpleQueue()
        self._idle_threads = 0
        self._watchers: list[Callable[[], object]] = []
        self._parcels: list[Parcel] = []
        self._last_parcel, self._had_ongoing_stops = 0, False

    def answer(self, request: Request, wait_s: float) -> tuple[bytes, bool]:
        """As `report`, once the wanted reply is there or the time is up."""
        self.accept(request)
        with self._changed:
            self._changed.wait_for(lambda: self.is_ready(request), wait_s)
        return self.report(request)

    def accept(self, request: Request) -> None:
        """Start the request's task if it is new, and forget what the driver has received."""
        with self._changed:
            self._parcels = [each for each in self._parcels if each[0] > request.received]
            if request.stage >= self._stage and not request.wants_reply:
                self._ending = None
            if request.task is None or request.stage <= self._stage:
                return
            activity = self.context.activity
            activity.done, activity.rest_until = 0, 0.0  # The last task's patience ends with it.
            self._stage, self._ending = request.stage, None
            # A further thread is needed only to clean up beside a task that never ended.
            if self._idle_threads:
                self._idle_threads -= 1
            else:
                threading.Thread(target=self._work, name="task", daemon=True).start()
            self._orders.put(request)

    def is_ready(self, request: Request) -> bool:
        """Whether the request has nothing more to wait for."""
        return not request.wants_reply or request.stage != self._stage or self._ending is not None

    @contextlib.contextmanager
    def watched(self, wake: Callable[[], object]) -> Iterator[None]:
        """During the block, `wake` is called whenever a task ends."""
        with self._changed:
            self._watchers.append(wake)
        try:
            yield
        finally:
            with self._changed:
                self._watchers.remove(wake)

    def report(self, request: Request) -> tuple[bytes, bool]:
        """Returns the pickled `Report`, and whether it tells of a failure."""
        with self._changed:
            ending = self._ending if request.wants_reply and request.stage == self._stage else None
            beat = ending.beat if ending else self._beat()
            self._gather_records()
            report: Report = (self._stage, beat, self._parcels, ending.reply if ending else None)
            return pickle.dumps(report, pickle.HIGHEST_PROTOCOL), bool(ending and ending.has_failed)

    def _work(self) -> None:
        while True:
            self._run(self._orders.get())

    def _run(self, order: Request) -> None:
        reply, has_failed = run_task(self.context, order.task or b"", order.own_arguments)
        with self._changed:
            self._idle_threads += 1
            if order.stage == self._stage:
                self._ending = _Ending(reply, has_failed, self.context.activity.beat())
            self._changed.notify_all()
            for wake in self._watchers:
                wake()

    def _beat(self) -> Heartbeat:
        beat, recorder = self.context.activity.beat(), self.context.recorder
        silent_s = recorder.silent_s() if recorder else 0.0
        return replace(beat, silent_s=silent_s) if silent_s else beat

    def _gather_records(self) -> None:
        rows, recorder = self.context.steps.take(), self.context.recorder
        operations: Recorded | None = recorder.take() if recorder else None
        if operations == Recorded() and not self._had_ongoing_stops:
            operations = None
        if operations:
            self._had_ongoing_stops = bool(operations.ongoing)
        if rows or operations:
            self._last_parcel += 1
            self._parcels.append((self._last_parcel, rows, operations))
