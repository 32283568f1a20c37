"""A file with no name that lives in memory."""

from __future__ import annotations

import ctypes
import os

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(label: str) -> int:
    """A descriptor. Pythons built for an old libc, such as conda's, have no `os.memfd_create`."""
    fd: int = _libc.memfd_create(label.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd
