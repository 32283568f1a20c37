"""Each request to an object store: a deadline, counted retries, and an error that says why."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from raydlio.errors import NotFoundError, StorageError
from raydlio.storage.base import WriteRaceError
from raydlio.storage.deadline import call_by
from raydlio.storage.objects.endpoints import proxy_for
from raydlio.storage.objects.errors import LATE, MISSING, RACE, UNREACHABLE, Cause, detail, diagnose
from raydlio.units import counted, format_seconds

T = TypeVar("T")

MAX_ATTEMPTS = 10
_ATTEMPTS_IF_NEVER_REACHED = 3  # A mistyped endpoint should not take the whole deadline.
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0
_jitter = random.Random()  # Its own, so that seeding the shared one does not align the ranks.


class RequestError(StorageError):
    cause: Cause


class OverloadError(RequestError):
    """A server that had been answering kept failing one request until its retries ran out."""


def require_within_range(uri: str, asked_bytes: int, got_bytes: int) -> None:
    if got_bytes > asked_bytes:
        raise StorageError(
            f"cannot read {uri}: asked for {asked_bytes:,} bytes and got {got_bytes:,}",
            "The server, or a proxy in front of it, ignores the Range header.",
        )


class Requests:
    def __init__(self, endpoint: str, deadline_s: float, on_retry: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self.deadline_s = deadline_s
        self._on_retry = on_retry
        self._lock = threading.Lock()
        self.reached = False

    def send(
        self,
        action: str,
        uri: str,
        function: Callable[..., T],
        *arguments: Any,
        attempts: int = MAX_ATTEMPTS,
        deadlines: int = 1,
    ) -> T:
        """Call `function(*arguments)` with retries. A long call may get several `deadlines`."""
        began, tries = time.monotonic(), None  # Nearly every request needs no `Attempts`.
        give_up = stop_retrying = began + self.deadline_s * deadlines
        late: Callable[[], StorageError] = partial(self._unanswered, action, uri, began)
        while True:
            try:
                result = call_by(give_up, late, function, arguments)
            except TimeoutError:
                break
            except (RuntimeError, ValueError, OSError) as error:
                tries = tries or self._first_attempt(action, uri, began, attempts)
                tries.failed(error)
            else:
                self.reached = True
                return result
            # The extra deadlines are for a slow call. One that keeps failing gets only one.
            stop_retrying = min(stop_retrying, time.monotonic() + self.deadline_s)
            time.sleep(tries.pause_s(stop_retrying))
            self.count_retry()
            tries.count += 1
            late = tries.failure  # The earlier attempt's failure says more.
        raise late()

    def _first_attempt(self, action: str, uri: str, began: float, most: int) -> Attempts:
        tries = Attempts(self, action, uri, most)
        tries.began, tries.count = began, 1
        return tries

    def _unanswered(self, action: str, uri: str, began: float) -> StorageError:
        return self._first_attempt(action, uri, began, 1).failure()

    def count_retry(self) -> None:
        with self._lock:
            self._on_retry()

    def prepare(self, action: str, uri: str, function: Callable[[], None]) -> None:
        """As `send`, for a call that does not show whether the store answers."""
        reached = self.reached
        self.send(action, uri, function)
        self.reached = reached

    def failure(self, action: str, uri: str, cause: Cause, details: str) -> StorageError:
        if cause is MISSING:
            return NotFoundError(f"{uri}: {cause.summary}", cause.hint)
        if cause is RACE:
            return WriteRaceError(f"cannot {action} {uri}: {cause.summary}", cause.hint)
        where = self._route() if uri.startswith("s3://") else ""
        kind = OverloadError if cause.transient and self.reached else RequestError
        failure = kind(f"cannot {action} {uri}{where}: {cause.summary} ({details})", cause.hint)
        failure.cause = cause
        return failure

    def _route(self) -> str:
        where = f" at {self._endpoint}" if self._endpoint else ""
        proxy = proxy_for(self._endpoint)
        return f"{where} through the proxy {proxy}" if proxy else where


class Attempts:
    """Those of one request: what went wrong last, and whether to try again."""

    __slots__ = ("_action", "_cause", "_most", "_requests", "_uri", "_words", "began", "count")

    def __init__(self, requests: Requests, action: str, uri: str, most: int = MAX_ATTEMPTS) -> None:
        self._requests, self._action, self._uri, self._most = requests, action, uri, most
        self._cause, self._words = LATE, "the answer was not complete by the deadline"
        self.began, self.count = time.monotonic(), 0

    def failed(self, error: Exception) -> None:
        self._cause, self._words = diagnose(str(error), self._uri), detail(str(error), self._uri)
        if self._cause is UNREACHABLE and not self._requests.reached:
            self._most = min(self._most, _ATTEMPTS_IF_NEVER_REACHED)

    def pause_s(self, give_up: float) -> float:
        """The wait before the next attempt. Raises the failure if there is to be none."""
        pause_s = min(_FIRST_PAUSE_S * 2.0 ** (self.count - 1), _LONGEST_PAUSE_S)
        pause_s *= _jitter.uniform(0.5, 1)
        is_late = time.monotonic() + pause_s >= give_up
        if not self._cause.transient or self.count >= self._most or is_late:
            raise self.failure()
        return pause_s

    def failure(self) -> StorageError:
        spent = format_seconds(time.monotonic() - self.began)
        details = f"{counted(self.count, 'attempt')} in {spent}; {self._words}"
        return self._requests.failure(self._action, self._uri, self._cause, details)
