"""Kills a process's descendants at any depth, and no other process."""

import contextlib
import ctypes
import os

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become a subreaper, so that orphans stay descendants of this process."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        if psutil.wait_procs(descendants, timeout=5)[1]:
            return  # Stuck in the kernel, as on a dead mount: it dies when its call returns.


def end_session(leader: int) -> None:
    """Kill every process of this session, including its leader.

    The kernel gives that id to no new process while the session has a member.
    """
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader:
                process.kill()
                members.append(process)
    psutil.wait_procs(members, timeout=2)
