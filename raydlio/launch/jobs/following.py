"""Following a Ray job from elsewhere, through connections that drop."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from raydlio.errors import ClusterError
from raydlio.launch.jobs.dashboard import Dashboard, JobRecord, UnreachableError
from raydlio.launch.jobs.outbox import events_file, folder_of
from raydlio.launch.jobs.submission import MARK
from raydlio.launch.options import Launch
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.progress import Observer, Progress

Value = TypeVar("Value")

_EAGER_POLL_S, _EAGER_S = 0.1, 30.0  # A short job's time matters, and Ray logs each request.
_POLL_S, _RECORD_S = 0.5, 1.0


class Follower:
    """It keeps its place, so `events` can be called again after an interruption."""

    def __init__(self, dashboard: Dashboard, job: str, launch: Launch, observer: Observer) -> None:
        self.dashboard, self._launch, self._observer = dashboard, launch, observer
        self.record = JobRecord(id=job, status="PENDING")
        self.is_cancellable = True
        self._began, self._recorded_at = time.monotonic(), 0.0
        self._lines = WaitLines()
        self._part = self._seen = 0
        self._waiting: deque[dict[str, Any]] = deque()

    @property
    def folder(self) -> str:
        return folder_of(self.record.id)

    def events(self) -> Iterator[dict[str, Any]]:
        """Until the job has ended. The log of a job that raydlio did not submit is its `stderr`."""
        while True:
            while self._waiting:
                yield self._waiting.popleft()
            if not self.record.node_id or time.monotonic() - self._recorded_at > _RECORD_S:
                self.refresh()
            has_more = self._read_events() if MARK in self.record.metadata else self._read_log()
            if self._waiting or has_more:
                continue
            if self.record.has_ended:
                return
            if self.record.status == "PENDING":
                self._observer.progress(Progress("waiting for Ray to start the job"))
                starting = driver_wait(self._began, "Ray to start the job")
                self._lines.tell(self._observer, starting)
            is_eager = MARK in self.record.metadata and time.monotonic() - self._began < _EAGER_S
            self._pause(_EAGER_POLL_S if is_eager else _POLL_S)

    def refresh(self) -> JobRecord:
        self.record = self.patiently(lambda: self.dashboard.job(self.record.id))
        self._recorded_at = time.monotonic()
        return self.record

    def patiently(self, request: Callable[[], Value]) -> Value:
        """Repeats a request for as long as the stall timeout."""
        began = time.monotonic()
        while True:
            try:
                return request()
            except UnreachableError as error:
                if time.monotonic() - began > self._launch.stall_timeout:
                    raise UnreachableError(error.message) from None
            awaited = f"the dashboard at {self.dashboard.address}"
            self._lines.tell(self._observer, driver_wait(began, awaited))
            self._pause(_POLL_S)

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)
        if self.is_cancellable and self._launch.cancel.is_set():
            raise KeyboardInterrupt

    def _read_events(self) -> bool:
        """Returns whether another part follows."""
        if not (node_id := self.record.node_id):
            return False
        name = f"{self.folder}/{events_file(self._part)}"
        content = self.patiently(lambda: self.dashboard.read_file(node_id, name)) or b""
        whole = content[self._seen : content.rfind(b"\n") + 1]
        try:
            events = [json.loads(line) for line in whole.splitlines()]
        except ValueError:
            hint = "The disk of Ray's logs on the head may be full."
            raise ClusterError(f"{name} on the head is damaged", hint) from None
        self._waiting += events
        self._seen += len(whole)
        if is_full := bool(events and "next" in events[-1]):
            self._part, self._seen = self._part + 1, 0
        return is_full

    def _read_log(self) -> bool:
        try:
            log = self.dashboard.log(self.record.id)
        except UnreachableError:  # Its driver's node may be gone. `refresh` finds a dead head.
            return False
        if new := log[self._seen :]:
            self._waiting.append({"stderr": new})
            self._seen = len(log)
        return False
