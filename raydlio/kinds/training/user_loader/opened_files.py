"""Which files in some folders this host has opened, by inotify. It asks nothing of the storage."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Collection

_IN_OPEN, _IN_OVERFLOW, _IN_FOLDER = 0x20, 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")
_READ_EVERY_S = 0.05  # The kernel keeps 16,384 events.
_MOST_EVENT_BYTES = 32 * 2**20
_MOST_FILES = 1_000_000
MOST_FOLDERS = 32_768
"""All of a user's programs share a limit of watches."""

_libc = ctypes.CDLL(None)


class OpenedFiles:
    def __init__(self, root: str, folders: Collection[str]) -> None:
        """`folders` are relative to `root`."""
        self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._events, self._keys = bytearray(), set[str]()
        self._folders: dict[int, str] = {}
        for folder in folders:
            path = os.fsencode(os.path.join(root, folder))
            if (watch := _libc.inotify_add_watch(self._fd, path, _IN_OPEN)) < 0:
                self.close()
                return
            self._folders[watch] = folder
        threading.Thread(target=self._follow, name="opened files", daemon=True).start()

    def keys(self) -> set[str] | None:
        """All so far, since a loader may keep a file open. None if any may have been missed."""
        with self._lock:
            self._collect()
            events, self._events, at = bytes(self._events), bytearray(), 0
            while at < len(events):
                watch, mask, _, length = _EVENT.unpack_from(events, at)
                at += _EVENT.size + length
                if mask & _IN_OVERFLOW or len(self._keys) > _MOST_FILES:
                    self.close()
                elif mask & _IN_OPEN and not mask & _IN_FOLDER:
                    name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
                    self._keys.add(os.path.join(self._folders[watch], name))
            return None if self._closed.is_set() else set(self._keys)

    def close(self) -> None:
        with self._lock:
            if self._fd >= 0:
                os.close(self._fd)
            self._fd, self._events, self._keys = -1, bytearray(), set()
            self._closed.set()

    def _follow(self) -> None:
        while not self._closed.wait(_READ_EVERY_S):
            self._collect()

    def _collect(self) -> None:
        """It runs beside the timed loop, and so leaves the events unparsed."""
        with self._lock, contextlib.suppress(BlockingIOError):
            while not self._closed.is_set():
                self._events += os.read(self._fd, 2**16)
                if len(self._events) > _MOST_EVENT_BYTES:
                    self.close()
