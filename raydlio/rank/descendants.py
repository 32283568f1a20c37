"""Ending all that a process started, however deep, and no other process."""

import contextlib
import ctypes

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """A descendant whose parent ends then stays a descendant of this process."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        if psutil.wait_procs(descendants, timeout=5)[1]:
            return  # Stuck in the kernel, as on a dead mount: it dies when its call returns.
