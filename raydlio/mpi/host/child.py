"""The process of one rank."""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from raydlio.mpi.host.messages import ProgramCommand
from raydlio.mpi.host.streams import InputStream, OutputStream

NOT_EXECUTABLE, NOT_FOUND = 126, 127
_HOST_IS_FULL = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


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
