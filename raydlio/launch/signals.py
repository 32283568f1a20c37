"""Ctrl-C, SIGTERM and SIGHUP end a job the same way, and leave it time to save its records."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
HURRIED_S = 5.0
"""The stall timeout, at most, of a clean-up that follows one of these signals."""
_GRACE_S = 10.0  # `timeout` and `uv run` deliver one signal twice; people press twice too.


@contextlib.contextmanager
def handlers_restored() -> Iterator[bool]:
    """Yields whether this thread may set handlers at all."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    before = {ending: signal.getsignal(ending) for ending in _ENDINGS}
    try:
        yield True
    finally:
        for ending, handler in before.items():
            if handler is not None:
                signal.signal(ending, handler)


@contextlib.contextmanager
def deferred() -> Iterator[list[float]]:
    """While a result is being saved, signals are only noted: this yields their times. One that
    comes after the grace still interrupts, since the saving itself may hang."""
    times: list[float] = []

    def hold(*_: object) -> None:
        times.append(time.monotonic())
        if times[-1] - times[0] > _GRACE_S:
            raise KeyboardInterrupt

    with _handled_by(hold):
        yield times


def interruptible(endings: Sequence[int] = _ENDINGS) -> contextlib.AbstractContextManager[None]:
    return _handled_by(_raising(lambda number: KeyboardInterrupt()), endings)


@contextlib.contextmanager
def before_exit(save: Callable[[], None]) -> Iterator[None]:
    """Call `save` if a signal ends the process: one that has no handler, or whose handler exits,
    as that of `ray.init` does."""
    fatal = [ending for ending in _ENDINGS if signal.getsignal(ending) == signal.SIG_DFL]
    with _handled_by(_raising(lambda number: SystemExit(128 + number)), fatal):
        try:
            yield
        except SystemExit:
            signal.alarm(0)  # Ray's native handler has set one, to abort in 3 seconds.
            save()
            raise


def _raising(exception: Callable[[int], BaseException]) -> Callable[..., None]:
    quiet_until = 0.0

    def handler(number: int, *_: object) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _GRACE_S
            raise exception(number)

    return handler


@contextlib.contextmanager
def _handled_by(handler: Callable[..., None], endings: Sequence[int] = _ENDINGS) -> Iterator[None]:
    with handlers_restored() as allowed:
        for ending in endings if allowed else ():
            # A run under `nohup` is meant to outlive its terminal.
            if ending != signal.SIGHUP or signal.getsignal(ending) != signal.SIG_IGN:
                signal.signal(ending, handler)
        yield
