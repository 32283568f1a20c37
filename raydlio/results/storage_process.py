"""Storage that the driver reaches through a child process, with a deadline on each call.

A call on a dead mount cannot be interrupted, and would keep the driver from exiting. And s3dlio
has one client a process, set up once from the environment: the driver may be a user's script that
has its own, and the run's credentials may be in a .env file that the driver never applies.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from raydlio.config.environment import Environment
from raydlio.errors import RaydlioError, StorageError
from raydlio.metrics.progress import wait_line
from raydlio.storage.base import Storage, StorageOptions
from raydlio.storage.deadline import exit_past_stuck_calls
from raydlio.storage.registry import open_storage

Value = TypeVar("Value")

_REQUEST_DEADLINE_S = 12.0  # Of one request to an object store, retries included.
_DEFAULT_TIMEOUT_S = 600.0
_NOTICE_S = 8.0
_log = logging.getLogger("raydlio")  # Unless a script says otherwise, that is standard error.
_storages: dict[str, Storage] = {}


class StorageProcess:
    """Starts at the first call, and stays until closed, so that later calls are quick."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self._child: subprocess.Popen[bytes] | None = None

    def call(
        self,
        root: str,
        method: str,
        *arguments: Any,
        timeout_s: float = _DEFAULT_TIMEOUT_S,
        **keywords: Any,
    ) -> Any:
        """A method of the `Storage` at `root`."""
        return self.run(root, timeout_s, _call, self.environment, root, method, arguments, keywords)

    def run(
        self, root: str, timeout_s: float, function: Callable[..., Value], *arguments: Any
    ) -> Value:
        """Any function that the child can import. `root` is what it works on."""
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert child.stdin and child.stdout
        try:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            poller = select.poll()
            poller.register(child.stdout, select.POLLIN)
            began = time.monotonic()
            while not poller.poll(
                1000 * max(0, min(_NOTICE_S, began + timeout_s - time.monotonic()))
            ):
                waited_s = time.monotonic() - began
                problem = f"{root} has not answered for {min(waited_s, timeout_s):.0f} s"
                if waited_s >= timeout_s - 0.01:
                    hint = "Check the mount or the server from this machine, or use another folder."
                    raise StorageError(problem, hint)
                _log.warning(wait_line(problem))
            answer: Value | Exception = pickle.load(child.stdout)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError | EOFError):
                hint = "Check the store from this machine, or use a local folder."
                raise StorageError(f"{root}: the process that reaches it failed", hint) from None
            raise
        redact = self.environment.redact
        if isinstance(answer, RaydlioError):
            raise type(answer)(redact(answer.message), redact(answer.hint))
        if isinstance(answer, Exception):
            raise StorageError(redact(f"{root}: {answer}"))
        return answer

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            # One that is stuck in the kernel ends when its call returns.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                child.communicate(timeout=1)

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _call(
    environment: Environment, root: str, method: str, arguments: Any, keywords: dict[str, Any]
) -> Any:
    answer = getattr(_opened(environment, root), method)(*arguments, **keywords)
    return list(answer) if method == "list" else answer


def _opened(environment: Environment, root: str) -> Storage:
    if root not in _storages:
        environment.apply()
        options = StorageOptions(deadline_s=_REQUEST_DEADLINE_S)
        _storages[root] = open_storage(root, options)
    return _storages[root]


def _serve() -> None:
    # `ray job stop` signals the driver's children too, just when the result is to be written.
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):  # The driver is gone.
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = function(*arguments)
            except RaydlioError as error:
                kind = type(error) if type(error).__module__ == "raydlio.errors" else StorageError
                answer = kind(error.message, error.hint)
            except Exception as error:
                answer = Exception(repr(error))
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
    exit_past_stuck_calls(0)
