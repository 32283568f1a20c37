"""Each request to an object store: a deadline, counted retries, and an error that says why."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from raydlio.errors import NotFoundError, StorageError
from raydlio.storage.base import WriteRaceError
from raydlio.storage.deadline import call_within, this_thread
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


class Requests:
    def __init__(self, endpoint: str, deadline_s: float, on_retry: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self._deadline_s = deadline_s
        self._on_retry = on_retry
        self._lock = threading.Lock()
        self._reached = False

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
        began = time.monotonic()
        wait_s = self._deadline_s * deadlines
        give_up = stop_retrying = began + wait_s
        attempt, cause, words = 0, LATE, "the answer was not complete by the deadline"
        thread = this_thread()

        def failure() -> StorageError:
            effort = f"{counted(attempt, 'attempt')} in {format_seconds(time.monotonic() - began)}"
            return self._failure(action, uri, cause, f"{effort}; {words}")

        while True:
            attempt += 1
            try:
                if thread:
                    result = thread.call(give_up, failure, function, arguments)
                else:
                    result = call_within(wait_s, function, *arguments)
            except TimeoutError:
                break  # An earlier attempt's failure, if there is one, says more.
            except (RuntimeError, ValueError, OSError) as error:
                cause, words = diagnose(str(error), uri), detail(str(error), uri)
            else:
                self._reached = True
                return result
            if cause is UNREACHABLE and not self._reached:
                attempts = min(attempts, _ATTEMPTS_IF_NEVER_REACHED)
            pause_s = min(_FIRST_PAUSE_S * 2 ** (attempt - 1), _LONGEST_PAUSE_S)
            pause_s *= _jitter.uniform(0.5, 1)
            now = time.monotonic()
            wait_s = give_up - now - pause_s
            # The extra deadlines are for a slow call. One that keeps failing gets only one.
            stop_retrying = min(stop_retrying, now + self._deadline_s)
            late = now + pause_s >= stop_retrying
            if not cause.transient or attempt >= attempts or late:
                break
            time.sleep(pause_s)
            with self._lock:
                self._on_retry()
        raise failure()

    def prepare(self, action: str, uri: str, function: Callable[[], None]) -> None:
        """As `send`, for a call that does not show whether the store answers."""
        reached = self._reached
        self.send(action, uri, function)
        self._reached = reached

    def _failure(self, action: str, uri: str, cause: Cause, details: str) -> StorageError:
        if cause is MISSING:
            return NotFoundError(f"{uri}: {cause.summary}", cause.hint)
        if cause is RACE:
            return WriteRaceError(f"cannot {action} {uri}: {cause.summary}", cause.hint)
        where = self._route() if uri.startswith("s3://") else ""
        kind = OverloadError if cause.transient and self._reached else RequestError
        failure = kind(f"cannot {action} {uri}{where}: {cause.summary} ({details})", cause.hint)
        failure.cause = cause
        return failure

    def _route(self) -> str:
        where = f" at {self._endpoint}" if self._endpoint else ""
        proxy = proxy_for(self._endpoint)
        return f"{where} through the proxy {proxy}" if proxy else where
