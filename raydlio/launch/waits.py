"""Saying what a job is waiting for, long before the wait's deadline ends the job."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from raydlio.metrics.progress import Observer, wait_line

NOTICE_S = 6.0
"""A wait is named once it is this long. With the heartbeats' delay, that is within 10 s."""
_REPEAT_S = 10.0
_POLL_S = 0.5


class WaitLines:
    """Passes on what waits: at once, and then at intervals for as long as anything does."""

    def __init__(self) -> None:
        self._said_at = -math.inf

    def tell(self, observer: Observer, text: str) -> None:
        """`text` is empty while nothing waits."""
        if not text:
            self._said_at = -math.inf
        elif (now := time.monotonic()) - self._said_at >= _REPEAT_S:
            self._said_at = now
            observer.note(wait_line(text))


@contextlib.contextmanager
def telling(observer: Observer, describe: Callable[[], str]) -> Iterator[None]:
    """During the block, a thread asks `describe` what waits, since the block itself may hang."""
    over, lines = threading.Event(), WaitLines()

    def watch() -> None:
        while not over.wait(_POLL_S):
            lines.tell(observer, describe())

    threading.Thread(target=watch, name="raydlio waits", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def waiting_for(observer: Observer, what: str) -> contextlib.AbstractContextManager[None]:
    """For a block that is one wait. `what` completes "the driver has waited 6 s for"."""
    began = time.monotonic()
    return telling(observer, lambda: driver_wait(began, what))


def driver_wait(since: float, what: str) -> str:
    """Empty while the wait is short."""
    waited_s = time.monotonic() - since
    return f"the driver has waited {waited_s:.0f} s for {what}" if waited_s > NOTICE_S else ""
