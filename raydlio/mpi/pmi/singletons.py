"""Catching a rank that initialises MPI as a world of one, in place of joining the job.

Such a rank runs to its end and exits with 0, so its figures look finished. Two signs give it away.
Open MPI writes a file in MPI_Init if it is rank 0, and each rank is given its own name for that.
And a process that has loaded an MPI library, but lacks the variables that lead to a server for
that library, cannot join.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

from raydlio.mpi.host.messages import Fault, HostJob
from raydlio.mpi.pmi.library import OPEN_MPI, mapped_library

# A whole small MPI program takes some tens of milliseconds, so poll quickly at first.
_QUICK_S, _SLOW_S, _QUICK_FOR_S = 0.005, 0.25, 2.0
_ALONE = "as a world of one, without joining the job"
_WRAPPER_HINT = (
    "A wrapper such as `env -i`, sudo or a container must pass on the variables PMI_*, PMIX_* "
    "and OMPI_*, and the open file PMI_FD."
)


class SingletonWatch:
    def __init__(self, job: HostJob, folder: str) -> None:
        self._job, self._folder = job, folder
        self._not_joined: deque[tuple[int, int]] = deque()
        self._joined: set[int] = set()
        self._began = time.monotonic()
        self.due_at = float("inf")

    def variables(self, rank: int) -> Mapping[str, str]:
        return {
            "OMPI_MCA_mpi_show_mca_params": "api",
            "OMPI_MCA_mpi_show_mca_params_file": self._marker(rank),
        }

    def started(self, rank: int, pid: int) -> None:
        self._not_joined.append((rank, pid))
        self._began = self.due_at = time.monotonic()

    def joined(self, rank: int) -> None:
        self._joined.add(rank)

    def poll(self) -> Fault | None:
        """Check one rank at a time. All have the same wrapper, so any of them shows a fault."""
        now, self.due_at = time.monotonic(), float("inf")
        while self._not_joined:
            rank, pid = self._not_joined.popleft()
            if rank not in self._joined and os.path.exists(f"/proc/{pid}"):
                self._not_joined.append((rank, pid))
                self.due_at = now + (_QUICK_S if now - self._began < _QUICK_FOR_S else _SLOW_S)
                return self.check_marker(rank) or self._lacks_server(rank, pid)
        return None

    def check_marker(self, rank: int) -> Fault | None:
        if (rank or rank not in self._joined) and os.path.exists(self._marker(rank)):
            return Fault(rank, 1, f"initialised Open MPI {_ALONE}", self._open_mpi_hint())
        return None

    def _lacks_server(self, rank: int, root: int) -> Fault | None:
        for pid in _process_tree(root):
            environ = b"\0" + _read(f"/proc/{pid}/environ")
            has_pmi, has_pmix = b"\0PMI_FD=" in environ, b"\0PMIX_NAMESPACE=" in environ
            is_overwritten = b"\0\0" in environ  # As by setproctitle.
            if is_overwritten or (has_pmi and has_pmix):
                continue
            library = mapped_library(os.fsdecode(_read(f"/proc/{pid}/maps")))
            if not library or (has_pmix if library.needs_pmix else has_pmi):
                continue
            if environ != b"\0" + _read(f"/proc/{pid}/environ") or not _read(f"/proc/{pid}/maps"):
                continue  # It was starting another program, or ending.
            is_offered = self._job.libpmix if library.needs_pmix else self._job.pmi
            hint = _WRAPPER_HINT if is_offered else self._protocol_hint(library.needs_pmix)
            return Fault(rank, 1, f"loaded {library.path}, and would run {_ALONE}", hint)
        return None

    def _open_mpi_hint(self) -> str:
        if not self._job.libpmix:
            return self._protocol_hint(needs_pmix=True)
        return (
            f"It did not use the PMIx server of {self._job.libpmix}. Name the program's own "
            f"{OPEN_MPI} with --prefix, and leave its `ess` and `pmix` parameters unset."
        )

    @staticmethod
    def _protocol_hint(needs_pmix: bool) -> str:
        if needs_pmix:
            return "That library needs PMIx. Use --mpi pmix, with --prefix if libpmix is not found."
        return "That library needs PMI-1. Use --mpi pmi."

    def _marker(self, rank: int) -> str:
        return f"{self._folder}/initialised-{rank}"


def _process_tree(pid: int) -> Iterator[int]:
    """psutil would read the whole process table for this, 200 times a second."""
    yield pid
    for child in _read(f"/proc/{pid}/task/{pid}/children").split():
        yield from _process_tree(int(child))


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""
