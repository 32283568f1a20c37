"""A rank's standard streams, as its host's supervisor holds them."""

from __future__ import annotations

import contextlib
import os
import time
import tty

from raydlio.units import KIB, MIB

MAX_LINE_BYTES = MIB
_READ_BYTES = 64 * KIB
_PROMPT_S = 1.0


class OutputStream:
    """With `terminal`, the rank writes to a pseudo-terminal, as under Open MPI. Its C library then
    flushes each line, so that nothing is lost in a buffer when the job hangs or is ended."""

    def __init__(self, terminal: bool, whole_lines: bool) -> None:
        self.fd, self.child_fd = (terminal and _open_terminal()) or os.pipe()
        os.set_blocking(self.fd, False)
        self.is_open = True
        self._whole_lines = whole_lines
        self._held = bytearray()
        self._read_at = 0.0

    def read(self) -> int:
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # A closed pseudo-terminal gives EIO, not an end of file.
            data = b""
        self._held += data
        self._read_at, self.is_open = time.monotonic(), bool(data)
        return len(data)

    def add(self, lines: bytes) -> None:
        self._held += lines.removesuffix(b"\n") + b"\n"

    def take(self, is_last: bool) -> bytes:
        size = self._held.rfind(b"\n") + 1
        is_prompt = not self._whole_lines and time.monotonic() - self._read_at > _PROMPT_S
        if is_last or is_prompt or not self.is_open or len(self._held) - size > MAX_LINE_BYTES:
            size = len(self._held)
        lines = bytes(self._held[:size])
        del self._held[:size]
        return lines


class InputStream:
    def __init__(self) -> None:
        self.child_fd, self.fd = os.pipe()
        os.set_blocking(self.fd, False)
        self.held = bytearray()
        self.is_open = True
        self._is_complete = False

    @property
    def wants_more(self) -> bool:
        return self.is_open and not self._is_complete and len(self.held) < MIB

    def add(self, data: bytes) -> None:
        """Empty data marks the end of the stream."""
        self.held += data
        self._is_complete |= not data

    def write(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del self.held[: os.write(self.fd, self.held)]
        except BrokenPipeError:
            self.held.clear()
            self._is_complete = True
        if self._is_complete and not self.held:
            os.close(self.fd)
            self.is_open = False


def _open_terminal() -> tuple[int, int] | None:
    try:
        ours, theirs = os.openpty()
    except OSError:  # A container may have none, and a host has only so many.
        return None
    tty.setraw(theirs)  # Or each newline would gain a carriage return.
    return ours, theirs
