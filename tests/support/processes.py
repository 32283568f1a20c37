"""What a storage server needs to know of processes: whose a request is, and who runs first."""

import contextlib
import os
from pathlib import Path

import psutil

_HIGHEST = -20


def raise_priority():
    """Of this thread and all that it starts, where that is allowed.

    Linux may share the CPUs among sessions first, so the process gets a session of its own.
    """
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _HIGHEST)
        os.setsid()
        Path("/proc/self/autogroup").write_text(str(_HIGHEST))


def descends_from(pid, ancestor):
    """`pid` may be a thread's id."""
    with contextlib.suppress(OSError):
        while ancestor and pid > 1:
            if pid == ancestor:
                return True
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return False


def holds_connection(ancestor, from_port, to_port):
    """Whether that process or a descendant has this TCP connection on loopback."""
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    ends = f"{from_port:04X}", f"{to_port:04X}"
    sockets = {f"socket:[{row[9]}]" for row in rows if (row[1][-4:], row[2][-4:]) == ends}
    root = psutil.Process(ancestor)
    return any(sockets & _open_files(each.pid) for each in (root, *root.children(recursive=True)))


def _open_files(pid):
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return found
