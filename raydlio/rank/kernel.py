"""What the kernel says of this process and its host."""

from __future__ import annotations

from pathlib import Path

from raydlio.storage.base import Storage


class StorageMeter:
    """How much of what this process reads from now on comes from storage, not from memory."""

    def __init__(self, storage: Storage) -> None:
        self._caching = storage.caching()
        self._before = _fetched_bytes()

    def bytes_from_storage(self, bytes_read: int) -> int | None:
        if self._caching == "memory":
            return 0
        if self._caching == "uncached" or not bytes_read:
            return bytes_read
        now = _fetched_bytes()
        if self._caching == "unknown" or now is None or self._before is None:
            return None
        return now - self._before


def _fetched_bytes() -> int | None:
    try:
        counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    except OSError:  # A kernel built without I/O accounting.
        return None
    return int(counters["read_bytes"])
