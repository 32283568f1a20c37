"""Whose hosts they are, and the hosts that a study keeps between its runs. This needs no Ray."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

FAMILY_VARIABLE = "RAYDLIO_DRIVER"
"""Given to the programs that a driver starts. A raydlio among them shares that driver's hosts."""
_TOKEN = secrets.token_hex(6)


def family() -> str:
    """The same for a driver, its threads, and the programs that it starts."""
    return "".join(os.environ.get(FAMILY_VARIABLE, "").split()) or f"{_TOKEN}{os.getpid():x}"


class Kept:
    """One for a study and all that runs within it."""

    def __init__(self) -> None:
        self.node_ids: list[str] = []
        """Each node that a run has had, the earliest first."""
        self.held: set[str] = set()
        """Those of them that are reserved now."""
        self.groups = contextlib.ExitStack()
        self.choices: dict[Hashable, Any] = {}
        """Runs that ask for the same get the same hosts, so that they can be compared."""
        self.refusals: dict[str, str] = {}
        """For a selector, why the cluster gave no more hosts. Nobody waits for that twice."""
        self._lock = threading.Lock()
        self._waiting, self._waiting_since, self._waited_s = 0, 0.0, 0.0

    def release(self) -> None:
        self.held.clear()
        self.groups.close()

    @property
    def waited_s(self) -> float:
        """For hosts, up to this moment."""
        with self._lock:
            return self._waited_s + (time.monotonic() - self._waiting_since) * bool(self._waiting)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._count_waiting(1)
        try:
            yield
        finally:
            self._count_waiting(-1)

    def _count_waiting(self, change: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._waited_s += (now - self._waiting_since) * bool(self._waiting)
            self._waiting, self._waiting_since = self._waiting + change, now


_kept: ContextVar[Kept | None] = ContextVar("kept", default=None)
_is_work: ContextVar[bool] = ContextVar("is_work", default=False)


def kept_hosts() -> Kept | None:
    return _kept.get()


@contextlib.contextmanager
def keeping_hosts() -> Iterator[Kept]:
    """Each host that this thread gets in the block stays reserved until the outermost one ends."""
    if outer := _kept.get():
        yield outer
        return
    token = _kept.set(kept := Kept())
    try:
        yield kept
    finally:
        _kept.reset(token)
        kept.release()


def is_work() -> bool:
    return _is_work.get()


@contextlib.contextmanager
def placing(*, is_work: bool) -> Iterator[None]:
    """Ranks placed in the block do work that loads their hosts, or else a check or a chore."""
    token = _is_work.set(is_work)
    try:
        yield
    finally:
        _is_work.reset(token)
