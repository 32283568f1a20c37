"""The one runner of all studies. It owns the folder, the deadline, Ctrl-C and saving."""

from __future__ import annotations

import contextlib
import contextvars
import math
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from raydlio.config.locations import PathLike
from raydlio.config.workload import Workload
from raydlio.errors import Interrupted, RaydlioError, RunError, StorageError, UsageError
from raydlio.launch.cluster.keeping import Kept, keeping_hosts
from raydlio.launch.options import Launch
from raydlio.launch.signals import deferred
from raydlio.metrics.progress import Observer, Progress
from raydlio.results.base import Failure, Record, RecordFields, RecordT
from raydlio.results.folder import ResultsFolder
from raydlio.runner.ending import Ending
from raydlio.runner.run import Work
from raydlio.runner.session import Gate, Session
from raydlio.runner.settings import RunSettings
from raydlio.storage.base import join_key
from raydlio.units import format_seconds

LaunchT = TypeVar("LaunchT", bound=Launch)
Span = tuple[float, float]
"""When a run's timing began and ended, by the clock."""

_POLL_S = 0.1
_UNFINISHED = Failure(message="unfinished: it is still going, or its driver was killed")


class Study(Work[RecordT]):
    """A policy: which runs to make, and what to conclude from them. It names no kind."""

    def __init__(
        self,
        settings: RunSettings,
        name: str,
        workload: Workload | None = None,
        max_seconds: float | None = None,
    ) -> None:
        super().__init__(settings, name, workload)
        self.began, self.max_seconds = time.monotonic(), max_seconds

    @abstractmethod
    def direct(self, runner: StudyRunner) -> None:
        """Hand the runner each run. A `UsageError` before any has a result is a refusal."""

    @abstractmethod
    def conclude(self, fields: RecordFields) -> RecordT:
        """From the runs so far. It is also asked between them, and after a failure."""

    def clean_up(self, runner: StudyRunner) -> None:
        """However the study ended."""

    def run_below(self, current: Session, root: PathLike, name: str) -> RecordT:
        folder = self.new_folder(current, root, name)
        with keeping_hosts() as kept:
            result: RecordT = StudyRunner(self, current, folder, kept).conduct()
        return result


@dataclass(frozen=True, kw_only=True)
class Step(Generic[RecordT]):
    """One run of a study. It may be a study itself."""

    work: Work[RecordT]
    label: str
    """Begins its lines of progress, and the message of its failure."""
    origin: str = ""
    """The file and line that describe it."""
    folder: str = ""
    """Where its own folder goes, below the study's."""
    name: str = ""
    """Begins the name of its own folder. By default as if it ran alone."""
    start_s: float = 0.0
    """Among steps that run together, when its timing begins."""
    keep: Callable[[RecordT], object] = lambda result: None
    """Receives its result, also a partial one."""


class OutOfTimeError(RunError):
    """The runs under a `time_limit` were stopped."""


class StudyRunner:
    def __init__(
        self, study: Study[Any], current: Session, folder: ResultsFolder, kept: Kept
    ) -> None:
        self.session, self.ending = current, Ending(folder, current.launch, study.command)
        self.kept, self._waited_before_s = kept, kept.waited_s
        self.has_begun = False
        """From now on the study leaves a result, however it ends."""
        self.leaves_line: Callable[[str], bool] = lambda remark: True
        """Whether a run's remark stays in the terminal. Others only pass by as progress."""
        self._study, self._cancel = study, current.launch.cancel
        self._observers: dict[str, _Named] = {}
        self._failed: list[tuple[RaydlioError, Step[Any]]] = []

    def conduct(self) -> Any:
        study, ending = self._study, self.ending
        with ending.folder.opened(self.session.environment):
            try:
                ending.capture(self._direct, lambda: not self.has_begun)
            finally:
                study.clean_up(self)
            return ending.deliver(ending.save(study.conclude))

    def run(self, step: Step[RecordT]) -> RecordT:
        """Raises as the run would alone."""
        self.save_so_far()
        self.session.connect()
        launch = self.attached(step.work.settings, step.label)
        return self._run(step, launch, self.observer(step.label), Gate())

    def run_together(self, steps: Sequence[Step[Any]]) -> tuple[float, list[Span]]:
        """All are prepared before any is timed, and timed before any is checked or cleaned up.

        If one fails, all end. Returns the moment from which `start_s` counted, and their spans.
        """
        self.save_so_far()
        self.session.connect()
        meeting, observer = _Meeting(len(steps)), self.session.observer
        gates = [_SharedGate(meeting, step.start_s) for step in steps]
        watchers = [_Named(step.label, observer, is_quiet=True) for step in steps]
        launches = [replace(s.work.settings, cancel=meeting.cancel, retries=0) for s in steps]
        with ThreadPoolExecutor(len(steps), "together") as pool:
            try:
                orders = zip(steps, launches, watchers, gates, strict=True)
                # Each thread is to find the hosts that the study keeps.
                calls = [partial(self._run, *order) for order in orders]
                runs = [pool.submit(contextvars.copy_context().run, call) for call in calls]
                while (state := wait(runs, _POLL_S)).not_done:
                    for run in state.done:
                        run.result()
                    if self._cancel.is_set():
                        raise KeyboardInterrupt
                    stages = (
                        f"{step.label}: {gate.state or watcher.stage}"
                        for step, gate, watcher in zip(steps, gates, watchers, strict=True)
                    )
                    observer.progress(Progress("; ".join(stages)))
                for run in runs:
                    run.result()
            finally:
                meeting.end()
        return meeting.origin, [gate.span for gate in gates]

    def now(self) -> float:
        """The monotonic clock, which here stands still while the study waits for hosts."""
        return time.monotonic() - (self.kept.waited_s - self._waited_before_s)

    def has_time_for(self, seconds: float) -> bool:
        study = self._study
        return self.now() + seconds <= study.began + (study.max_seconds or math.inf)

    @contextlib.contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Work that is still going on then is interrupted, and `OutOfTimeError` is raised."""
        outer, limit, over = self._cancel, threading.Event(), threading.Event()
        deadline = self.now() + seconds

        def watch() -> None:
            while not over.wait(_POLL_S):
                if outer.is_set() or self.now() > deadline:
                    limit.set()

        threading.Thread(target=watch, name="time limit", daemon=True).start()
        self._cancel = limit
        try:
            yield
        except Interrupted as interrupted:
            if not limit.is_set() or outer.is_set():
                raise
            error = OutOfTimeError(f"It was stopped after {format_seconds(max(0, seconds))}")
            error.result = interrupted.result
            raise error from None
        finally:
            self._cancel = outer
            over.set()

    def attached(self, settings: LaunchT, label: str) -> LaunchT:
        """These settings, for work that shows its progress here and is cancelled from here."""
        return replace(settings, progress=self.observer(label), cancel=self._cancel)

    def observer(self, label: str) -> Observer:
        return self._observers.setdefault(
            label, _Named(label, self.session.observer, leaves_line=self.leaves_line)
        )

    def save_so_far(self) -> None:
        """In case the driver is killed. A failure to save shows when the study ends."""
        folder, fields = self.ending.folder, self.ending.fields()
        if not self.ending.failure:
            fields |= {"status": "interrupted", "error": _UNFINISHED}
        with contextlib.suppress(StorageError), deferred() as signals:
            if self.has_begun and folder.can_replace():
                folder.save(self._study.conclude(fields))
        if signals and not self.ending.failure:
            raise KeyboardInterrupt

    def _direct(self) -> None:
        try:
            self._study.direct(self)
        except RaydlioError as error:
            step = next((step for each, step in self._failed if each is error), None)
            if step and (self.has_begun or step.origin or not isinstance(error, UsageError)):
                origin = f" ({step.origin})" if step.origin else ""
                error.message = f"{step.label}{origin}: {error.message}"
            raise

    def _run(self, step: Step[RecordT], launch: Launch, observer: Observer, gate: Gate) -> RecordT:
        work, root = step.work, join_key(self.ending.folder.path, step.folder).rstrip("/")
        work.command = work.command or self._study.command
        result: RecordT | None = None
        try:
            child = self.session.child(launch, work.workload, observer)
            child.gate, name = gate, step.name or launch.folder_name(work.name)
            result = work.run_below(child, root, name)
            return result
        except (RaydlioError, Interrupted) as error:
            result = getattr(error, "result", None)
            if isinstance(error, RaydlioError):
                self._failed.append((error, step))
            raise
        finally:
            if isinstance(result, Record):
                self.has_begun = True
                step.keep(result)


class _Named(Observer):
    """Passes on the progress of one of several runs, under its name."""

    def __init__(
        self,
        name: str,
        inner: Observer,
        *,
        is_quiet: bool = False,
        leaves_line: Callable[[str], bool] = bool,
    ) -> None:
        """One that `is_quiet` only remembers its `stage`."""
        self._name, self._inner, self._is_quiet = name, inner, is_quiet
        self._leaves_line, self._said = leaves_line, set[str]()
        self.stage = "starting"

    def progress(self, progress: Progress) -> None:
        self.stage = progress.label
        if not self._is_quiet:
            self._inner.progress(replace(progress, label=f"{self._name}: {progress.label}"))

    def note(self, text: str) -> None:
        if not self._leaves_line(text):
            self.progress(Progress(text))
        elif text not in self._said:  # Each run of a job has the same remarks.
            self._said.add(text)
            self._inner.note(f"{self._name}: {text}")


class _Meeting:
    """Where the drivers of runs that go together wait for each other."""

    def __init__(self, runs: int) -> None:
        self.origin, self.cancel = 0.0, threading.Event()
        self.prepared = threading.Barrier(runs, action=self._start_clock)
        self.measured = threading.Barrier(runs)

    def end(self) -> None:
        self.cancel.set()
        self.prepared.abort()
        self.measured.abort()

    def _start_clock(self) -> None:
        self.origin = time.time()


class _SharedGate(Gate):
    def __init__(self, meeting: _Meeting, start_s: float) -> None:
        self._meeting, self._start_s = meeting, start_s
        self.state = ""
        """Why the run waits, if it does."""
        self.span: Span = (0.0, 0.0)

    def enter(self) -> None:
        meeting = self._meeting
        self._wait(meeting.prepared, "waiting")
        if meeting.cancel.wait(max(0.0, meeting.origin + self._start_s - time.time())):
            raise KeyboardInterrupt
        self.state, self.span = "", (time.time(), math.inf)

    def leave(self) -> None:
        self.span = (self.span[0], time.time())
        self._wait(self._meeting.measured, "done")

    def _wait(self, barrier: threading.Barrier, state: str) -> None:
        self.state = state
        try:
            barrier.wait()
        except threading.BrokenBarrierError:
            raise KeyboardInterrupt from None
