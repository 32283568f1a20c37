"""The process of one rank and its standard streams, as its host's supervisor holds them."""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
import time
import tty
from collections.abc import Iterator, Mapping, Sequence

from raydlio.mpi.host.messages import ProgramCommand
from raydlio.units import KIB, MIB

MAX_LINE_BYTES = MIB
_READ_BYTES = 64 * KIB
_PROMPT_S = 1.0

NOT_EXECUTABLE, NOT_FOUND = 126, 127
_HOST_IS_FULL = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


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


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


class Child:
    def __init__(self, rank: int, terminal: bool, whole_lines: bool) -> None:
        self.rank, self.pid = rank, 0
        self.streams = (OutputStream(terminal, whole_lines), OutputStream(False, whole_lines))

    def start(
        self,
        command: ProgramCommand,
        variables: Mapping[str, str],
        cpus: frozenset[int] | None,
        stdin: InputStream | None,
        inherited_fds: Sequence[int],
    ) -> int:
        """Returns 0, or the status that a shell gives a command which it cannot run."""
        stdout, stderr = (stream.child_fd for stream in self.streams)
        try:
            with _bound_to(cpus):
                # Kept, or subprocess would reap it behind the supervisor's back.
                self._process = subprocess.Popen(
                    command.words,
                    env={**variables, "PWD": command.folder},
                    cwd=command.folder,
                    stdin=stdin.child_fd if stdin else subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=inherited_fds,
                    # Not a session: Linux schedules each session apart, and a waiting rank's
                    # sched_yield would then give no other rank its turn.
                    process_group=0,
                )
        except OSError as error:
            if error.errno in _HOST_IS_FULL:
                raise
            is_missing = isinstance(error, FileNotFoundError)
            cause = "not found" if is_missing else error.strerror
            os.write(stderr, os.fsencode(f"{command.words[0][:1000]}: {cause}\n"))
            return NOT_FOUND if is_missing else NOT_EXECUTABLE
        finally:
            for fd in (stdout, stderr, *([stdin.child_fd] if stdin else ())):
                os.close(fd)
        self.pid = self._process.pid
        return 0

    def signal(self, number: int) -> bool:
        """Signal the rank's process group. Returns whether the group still has a process."""
        try:
            os.killpg(self.pid, number)
        except OSError:
            return False
        return True

    def take_output(self, is_last: bool) -> tuple[int, bytes, bytes]:
        return self.rank, self.streams[0].take(is_last), self.streams[1].take(is_last)


@contextlib.contextmanager
def _bound_to(cpus: frozenset[int] | None) -> Iterator[None]:
    """A child inherits this, so it is bound from its first instruction."""
    before = os.sched_getaffinity(0)
    if cpus:
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        if cpus:
            os.sched_setaffinity(0, before)
