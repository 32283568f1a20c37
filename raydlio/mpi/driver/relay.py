"""Passing the ranks' output on to the driver's own, and the driver's input to one rank."""

from __future__ import annotations

import io
import os
import select
import stat
import sys
import time
from pathlib import Path
from typing import IO, Any

from raydlio.config.origin import output_path
from raydlio.errors import RunError, UsageError
from raydlio.metrics.progress import Observer
from raydlio.mpi.driver.request import Streams
from raydlio.output.text import printable, write_bytes
from raydlio.units import MIB


class NotesOnly(Observer):
    """Progress would mix with the command's own standard error."""

    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)


class Relay:
    def __init__(self, streams: Streams, ranks: int) -> None:
        self._streams = streams
        self._targets = {
            "stdout": streams.stdout or sys.stdout,
            "stderr": streams.stderr or sys.stderr,
        }
        self._folders: list[Path] = []
        if streams.folder is not None:
            digits = len(str(ranks))  # The layout is Open MPI 4's.
            root = Path(output_path(streams.folder), "1").absolute()
            self._folders = [root / f"rank.{rank:0{digits}}" for rank in range(ranks)]
        try:
            for folder in self._folders:
                folder.mkdir(parents=True, exist_ok=True)
                for name in self._targets:
                    (folder / name).write_bytes(b"")
        except OSError as error:
            message = f"cannot write the ranks' output to {error.filename}: {error.strerror}"
            raise UsageError(message, "Give --output-filename a folder.") from None

    def write(self, rank: int, stdout: bytes, stderr: bytes) -> None:
        for name, lines in (("stdout", stdout), ("stderr", stderr)):
            if not lines:
                continue
            if self._streams.tag:
                tag = self._streams.tag.format(rank=rank, stream=name, time=time.ctime()).encode()
                lines = tag + lines.removesuffix(b"\n").replace(b"\n", b"\n" + tag) + b"\n"
            target = "stdout" if self._streams.merge_stderr else name
            if self._folders:
                _append(self._folders[rank] / target, lines)
            if not self._streams.only_to_folder:
                write_bytes(self._targets[target], lines)


class InputFeed:
    def __init__(self, source: IO[Any] | bytes) -> None:
        self._source = io.BytesIO(source) if isinstance(source, bytes) else source
        try:
            fd = self._source.fileno()
            self._fd = None if stat.S_ISREG(os.fstat(fd).st_mode) else fd
        except (OSError, ValueError):
            self._fd = None

    def take(self) -> bytes | None:
        """Read without blocking. Returns None if nothing has come yet, and b"" at the end."""
        try:
            if self._fd is None:
                data = self._source.read(MIB)
                return data.encode() if isinstance(data, str) else data
            return self._take_from(self._fd)
        except (OSError, ValueError):  # As when nohup has left it open for writing only.
            return b""

    @staticmethod
    def _take_from(fd: int) -> bytes | None:
        data = b""
        # Reading its terminal would stop a job in the background.
        while len(data) < MIB and select.select([fd], [], [], 0)[0] and not _is_in_background(fd):
            if not (part := os.read(fd, MIB)):
                return data
            data += part
            if os.isatty(fd):  # A terminal reports the end of input only once.
                break
        return data or None


def _is_in_background(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) != os.getpgrp()
    except OSError:
        return False


def _append(path: Path, data: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}", "Check the disk.") from None
