"""Opens a file only if that takes no I/O, as `RWF_NOWAIT` does for a read."""

from __future__ import annotations

import ctypes
import os
import sys
import weakref

from raydlio.storage.mounts import filesystem_of

# Once the kernel has a file's name cached, these open and close it from memory. NFS and FUSE ask
# their server each time.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs"}
_OPENAT2 = 437  # The same number on every architecture.
_RESOLVE_NO_XDEV, _RESOLVE_CACHED = 0x01, 0x20  # The second needs Linux 5.12.
_How = ctypes.c_uint64 * 3
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # A pipe, or another's lease, would block.
_HOW = _How(_FLAGS, 0, _RESOLVE_NO_XDEV | _RESOLVE_CACHED)
_HOW_POINTER, _HOW_BYTES = ctypes.byref(_HOW), ctypes.sizeof(_HOW)
_ENCODING = sys.getfilesystemencoding()

_syscall = ctypes.CDLL(None).syscall


class CachedOpens:
    """For the files below one folder, and on its mount: a link may lead to any filesystem."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._fd)

    @classmethod
    def below(cls, folder: str) -> CachedOpens | None:
        """None unless both the filesystem and the kernel can tell."""
        try:
            if filesystem_of(folder) not in _LOCAL:
                return None
            opens = cls(folder)
        except OSError:
            return None
        if (fd := _syscall(_OPENAT2, opens._fd, b".", _HOW_POINTER, _HOW_BYTES)) < 0:
            return None
        os.close(fd)
        return opens

    def open(self, key: str) -> tuple[int, int] | None:
        """A descriptor and the file's size. None if it takes a plain `open`, as any error does."""
        name = key.encode(_ENCODING, "surrogateescape")
        if (fd := _syscall(_OPENAT2, self._fd, name, _HOW_POINTER, _HOW_BYTES)) < 0:
            return None
        try:
            return fd, os.lseek(fd, 0, os.SEEK_END)
        except OSError:
            os.close(fd)
            return None
