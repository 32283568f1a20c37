"""Names a process so that another on the same machine can tell whether it still runs."""

from __future__ import annotations

import os
import zlib
from pathlib import Path


def this_process() -> str:
    return f"{_machine()} {os.getpid()} {_status(os.getpid())[1]}"


def is_running(process: str) -> bool | None:
    """None if that cannot be told from here."""
    machine, _, rest = process.partition(" ")
    pid, _, started = rest.partition(" ")
    if machine != _machine() or not pid.isdecimal():
        return None
    try:
        os.kill(int(pid), 0)
        state, its_start = _status(int(pid))
    except ProcessLookupError:
        return False
    except OSError:  # It is another user's, and may be hidden.
        return None
    return state != "Z" and its_start == started  # A later process may have got the number.


def _status(pid: int) -> tuple[str, str]:
    """The process's state, and its start in ticks since boot, which clock changes do not move."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]


def _machine() -> str:
    """An id of this boot and PID namespace, within which process ids can be compared."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{zlib.crc32((boot + os.readlink('/proc/self/ns/pid')).encode()):08x}"
