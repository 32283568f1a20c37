"""A deadline for a native call, which nothing can interrupt.

Either a helper thread makes the call and the caller stops waiting for it, or the caller makes it
and a watcher reports the caller as stuck. The second saves two thread switches for each call.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_WATCH_EVERY_S = 0.25

_idle: list[_Helper] = []
_expendable: dict[int, Expendable] = {}
_watcher_started = threading.Lock()


class _Helper:
    """A thread that makes one call at a time. It is a daemon, so a stuck one never delays exit."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        self.outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        threading.Thread(target=self._serve, name="object-request", daemon=True).start()

    def _serve(self) -> None:
        while call := self.calls.get():
            try:
                self.outcomes.put((call[0](*call[1]), None))
            except BaseException as error:
                self.outcomes.put((None, error))
            del call  # It may hold a large buffer.


def call_within(wait_s: float, function: Callable[..., T], *arguments: Any) -> T:
    """Raises `TimeoutError` after `wait_s`, and leaves the call to end by itself."""
    try:
        helper = _idle.pop()
    except IndexError:
        helper = _Helper()
    helper.calls.put((function, arguments))
    try:
        result, error = helper.outcomes.get(timeout=max(wait_s, 0))
    except BaseException as interruption:
        helper.calls.put(None)
        if isinstance(interruption, Empty):
            raise TimeoutError from None
        raise
    _idle.append(helper)
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def exit_past_stuck_calls(status: int) -> NoReturn:
    """End a process that may have left a thread in a call. Nothing is flushed.

    Python kills a thread that returns to it while it shuts down, and killing one inside s3dlio
    aborts the process.
    """
    os._exit(status)


class Expendable:
    """A thread that can be abandoned in a stuck call: `on_late` tells whoever waits for it."""

    def __init__(self, on_late: Callable[[BaseException], None]) -> None:
        self._on_late = on_late
        self.call: tuple[float, Callable[[], BaseException]] | None = None
        """When to give up on the call under way, and what makes the error."""

    def check(self) -> None:
        now, call = time.monotonic(), self.call
        if call and call[0] <= now:
            self.call = None
            self._on_late(call[1]())


@contextlib.contextmanager
def expendable(on_late: Callable[[BaseException], None]) -> Iterator[None]:
    """Let this thread make its own calls. `on_late` is called from another thread."""
    _expendable[threading.get_ident()] = Expendable(on_late)
    try:
        yield
    finally:
        del _expendable[threading.get_ident()]


def call_by(
    give_up: float,
    late: Callable[[], BaseException],
    function: Callable[..., T],
    arguments: tuple[Any, ...],
) -> T:
    """At the monotonic time `give_up`, an expendable thread's `on_late` gets `late()`. Any other
    thread gets `TimeoutError`."""
    if not (thread := _expendable.get(threading.get_ident())):
        return call_within(give_up - time.monotonic(), function, *arguments)
    if not _watcher_started.locked() and _watcher_started.acquire(blocking=False):
        threading.Thread(target=_watch, name="deadlines", daemon=True).start()
    thread.call = give_up, late
    try:
        return function(*arguments)
    finally:
        thread.call = None


def _watch() -> None:
    while True:
        time.sleep(_WATCH_EVERY_S)
        for thread in _expendable.copy().values():
            thread.check()
