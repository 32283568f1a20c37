"""A process that holds part of a cluster for as long as its standard input is open."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import IO

from raydlio.rank.descendants import end_session

_LOG_TAIL_BYTES = 4000
_STOPPED_S = 10.0


class Supervisor:
    def __init__(self, module: str, environ: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, so that Ctrl-C reaches the driver first and records are saved.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environ,
            start_new_session=True,
            bufsize=0,
        )
        assert self.process.stdin and self.process.stdout
        self._orders, self._answers = self.process.stdin, self.process.stdout
        self._fault = ""
        self._stopped_at: float | None = None
        self._lock = threading.Lock()

    def send(self, line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # Its log will say why.
            self._orders.write(line)

    def receive(self, timeout_s: float) -> bytes | None:
        """Its next line: empty if it has ended, and None if it is silent for this long."""
        poller = select.poll()  # `select` itself fails in a process with over 1,024 open files.
        poller.register(self._answers, select.POLLIN)
        return self._answers.readline() if poller.poll(timeout_s * 1000) else None

    def last_words(self) -> str:
        return log_tail(self._log).strip()

    def detach(self) -> None:
        """For one that has been told to outlive this process."""
        for stream in (self._orders, self._answers, self._log):
            stream.close()
        threading.Thread(target=self.process.wait, daemon=True).start()  # Or it ends as a zombie.

    def fault(self) -> str:
        """Once it has answered: what it says has died, or that it is itself gone or stopped."""
        with self._lock:
            self._fault = self._fault or self._new_fault()
            return self._fault

    def stop(self, timeout_s: float) -> None:
        """Also ends what a supervisor that was killed, or does not obey, leaves behind."""
        if self._log.closed:
            return
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=timeout_s)
        if self.process.returncode != 0:
            end_session(self.process.pid)
        self._log.close()

    def _new_fault(self) -> str:
        where = socket.gethostname()
        if line := self.receive(0):
            return f"{json.loads(line).get('error', 'Ray has ended')} on {where}"
        name = f"raydlio's supervisor of Ray (process {self.process.pid} on {where})"
        if (status := self.process.poll()) is not None:
            return f"{name} {'was killed' if status < 0 else 'has ended'}"
        if not _is_stopped(self.process.pid):
            self._stopped_at = None
            return ""
        self._stopped_at = self._stopped_at or time.monotonic()
        return f"{name} is stopped" if time.monotonic() - self._stopped_at > _STOPPED_S else ""


def _is_stopped(child: int) -> bool:
    """Asked before each call to Ray, and far cheaper than reading /proc."""
    with contextlib.suppress(ChildProcessError):
        return bool(os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


def log_tail(log: IO[bytes]) -> str:
    """Without a seek, since the writer shares the file's position."""
    size_bytes = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), _LOG_TAIL_BYTES, max(0, size_bytes - _LOG_TAIL_BYTES))
    return tail.decode(errors="replace")
