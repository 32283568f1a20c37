"""Passes all that a job's driver says to its outbox and its log. Ray keeps both, so secrets are
masked, and the true text goes beside them under the job's seal."""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

from raydlio.config.environment import Environment, is_storage_variable
from raydlio.launch.jobs.outbox import OUTPUTS, SEALED_SUFFIX, Outbox
from raydlio.metrics.progress import Observer, Progress
from raydlio.output import progress

if TYPE_CHECKING:
    from raydlio.launch.jobs.sealing import Seal


class JobRelay(Observer):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox, self._log = outbox, sys.stderr
        self._lines = progress.Lines(self._log)
        self._secrets = Environment()
        self._seal: Seal | None = None

    def take_over(self, variables: Mapping[str, str], seal: Seal | None) -> None:
        """`variables` are those that came with the order."""
        own = {name: value for name, value in os.environ.items() if is_storage_variable(name)}
        self._secrets, self._seal = Environment({**own, **variables}), seal
        progress.divert(self)
        sys.stdout, sys.stderr = self._stream("stdout"), self._stream("stderr")

    def redact(self, text: str) -> str:
        return self._secrets.redact(text)

    def progress(self, progress: Progress) -> None:
        self._outbox.progress(progress)
        self._lines.progress(progress)

    def note(self, text: str) -> None:
        self._lines.note(self._tell("note", text))

    def log(self, text: str) -> None:
        with contextlib.suppress(OSError):
            # Ray cannot serve a log that is not UTF-8.
            self._log.write(self.redact(text).encode(errors="replace").decode())
            self._log.flush()

    def mask_saved_output(self) -> None:
        """That of a program's ranks, in the folder that the user asked for."""
        for path in list(self._outbox.folder.glob(f"{OUTPUTS}/**/rank.*/std*")):
            content = path.read_bytes()
            if (masked := os.fsencode(self.redact(os.fsdecode(content)))) != content:
                path.write_bytes(masked)
                if self._seal:
                    path.with_suffix(SEALED_SUFFIX).write_bytes(self._seal.close(content))

    def _tell(self, name: str, text: str) -> str:
        event = {name: (masked := self.redact(text))}
        if self._seal and masked != text:
            event["sealed"] = self._seal.close(json.dumps({name: text}).encode()).hex()
        self._outbox.tell(**event)
        return masked

    def _stream(self, name: str) -> TextIO:
        def take(text: str) -> None:
            # Ray's threads print the whole cluster's warnings, which are no output of the command.
            is_rays = threading.current_thread().name.startswith("ray_")
            self.log(text if is_rays else self._tell(name, text))

        raw = _Stream(take, self._log.fileno())
        return io.TextIOWrapper(
            io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True
        )


class _Stream(io.RawIOBase):
    def __init__(self, take: Callable[[str], None], descriptor: int) -> None:
        self._take, self._descriptor = take, descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        self._take(bytes(data).decode(errors="surrogateescape"))
        return len(data)
