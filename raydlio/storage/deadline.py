"""A deadline for a native call, which nothing can interrupt: the caller stops waiting for it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_idle: list[_Helper] = []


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
