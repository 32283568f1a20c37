"""`start`: a job in the background, with a handle to follow it and to cancel it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

import raydlio
from raydlio.api.checking import require_function
from raydlio.api.keywords import VerbKeywords
from raydlio.config.workload import Workload
from raydlio.launch.signals import before_exit
from raydlio.metrics.progress import Observer, Progress
from raydlio.output.progress import Lines

if TYPE_CHECKING:
    from raydlio.kinds.checkpoint.result import CheckpointResult
    from raydlio.kinds.training.result import Result

Value = TypeVar("Value")

_SIGNAL_POLL_S = 0.2

_running: set[Handle[Any]] = set()


class _Latest(Observer):
    def __init__(self, next_observer: Observer) -> None:
        self.latest = Progress("starting")
        self.notes: list[str] = []
        self._next = next_observer

    def progress(self, progress: Progress) -> None:
        self.latest = progress
        self._next.progress(progress)

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._next.note(text)


class Handle(Generic[Value]):
    """As a context manager, it cancels a job that has not ended when the block does."""

    def __init__(
        self, work: Callable[[], Value], observer: _Latest, cancel: threading.Event
    ) -> None:
        self._observer, self._cancel = observer, cancel
        self._ended = threading.Event()
        self._value: Value
        self._ending: BaseException | None = None
        _running.add(self)
        # Not a daemon: a script that ends first must not cost the run its result.
        threading.Thread(target=self._run, args=(work,), name="raydlio-job").start()

    @property
    def progress(self) -> Progress:
        """The stage under way, or the last one."""
        return self._observer.latest

    @property
    def notes(self) -> tuple[str, ...]:
        """The lines that the command would have printed so far."""
        return tuple(self._observer.notes)

    def done(self) -> bool:
        return self._ended.is_set()

    def cancel(self) -> None:
        """Returns at once. The job saves what it has, and `result` then raises `Interrupted`."""
        self._cancel.set()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the job has ended within that many seconds.

        Ctrl-C here cancels it. SIGTERM or SIGHUP ends the script, once all its jobs have saved.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with before_exit(_cancel_all):
            try:
                # A signal that the kernel gives to another thread does not end a wait in this one.
                while not self._ended.wait(min(_SIGNAL_POLL_S, deadline - time.monotonic())):
                    if time.monotonic() >= deadline:
                        return False
                return True
            except KeyboardInterrupt:
                self.cancel()
                raise

    def result(self, timeout: float | None = None) -> Value:
        """Returns or raises as the job would have. After a `TimeoutError` the job goes on."""
        if not self.wait(timeout):
            raise TimeoutError(f"the job has not ended after {timeout:g} s: {self.progress.label}")
        if self._ending:
            raise self._ending
        return self._value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if not self.done():
            self.cancel()
        self.wait()

    def _run(self, work: Callable[[], Value]) -> None:
        try:
            self._value = work()
        except BaseException as ending:
            self._ending = ending
        finally:
            _running.discard(self)
            self._ended.set()


def _cancel_all() -> None:
    handles = list(_running)
    for handle in handles:
        handle.cancel()
    for handle in handles:
        handle._ended.wait()


class StartKeywords(VerbKeywords, total=False):
    kind: str | None
    settings: Mapping[str, Iterable[Any]] | None


@overload
def start(
    workload: Workload | None = None,
    *,
    job: Callable[..., Value],
    **arguments: Unpack[StartKeywords],
) -> Handle[Value]: ...
@overload
def start(
    workload: Workload | None = None, *, job: None = None, **arguments: Unpack[StartKeywords]
) -> Handle[Result | CheckpointResult]: ...
def start(
    workload: Workload | None = None,
    *,
    job: Callable[..., Any] | None = None,
    **arguments: Unpack[StartKeywords],
) -> Handle[Any]:
    """Begin `job(workload, **arguments)`, or `job(**arguments)`, and return at once.

    The job is `raydlio.run`, or `raydlio.checkpoint` for a workload that only checkpoints, unless
    another is given, such as `raydlio.kvcache`. It shows no progress unless `progress` is set.
    """
    only_checkpoints = workload and workload.only_checkpoints
    verb: Callable[..., Any] = job or (raydlio.checkpoint if only_checkpoints else raydlio.run)
    require_function(verb, "start")
    if not isinstance(progress := arguments.get("progress"), Observer):
        progress = Lines() if progress else Observer()
    observer = arguments["progress"] = _Latest(progress)
    cancel = arguments["cancel"] = arguments.get("cancel") or threading.Event()
    given = () if workload is None else (workload,)
    return Handle(lambda: verb(*given, **arguments), observer, cancel)
