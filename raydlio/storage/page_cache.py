"""A file's pages in the kernel's cache: counting them, writing them back and dropping them."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import queue
import threading
from pathlib import Path

from raydlio.errors import StorageError
from raydlio.units import MIB

_CACHESTAT = 451  # The same number on every architecture, since Linux 6.5.
_BACKGROUND_FROM_BYTES = MIB  # A smaller file's pages are freed sooner than a thread wakes.
_MAX_WAITING_FILES = 64
_DROP_CACHES = Path("/proc/sys/vm/drop_caches")
_WINDOW_BYTES = 8 * MIB
_WINDOWS_IN_FLIGHT = 8
_START, _START_AND_WAIT = 2, 7  # The flags of sync_file_range(2).
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP)

_libc = ctypes.CDLL(None)
_sync_file_range = ctypes.CDLL(None, use_errno=True).sync_file_range
_sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
_Range, _Counts = ctypes.c_uint64 * 2, ctypes.c_uint64 * 5


def cached_share(fd: int, size_bytes: int) -> float | None:
    """None on an older kernel, and on a newer one for a file that this user may not write."""
    counts = _Counts()
    if not size_bytes or _libc.syscall(_CACHESTAT, fd, _Range(0, size_bytes), counts, 0):
        return None
    return min(1.0, int(counts[0]) / -(-size_bytes // mmap.PAGESIZE))


def drop(fd: int) -> None:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def drop_all() -> None:
    """This host's clean pages, and its cached names and inodes, of every filesystem."""
    try:
        _DROP_CACHES.write_text("3")
    except OSError as error:
        raise StorageError(
            f"cannot write {_DROP_CACHES}: {error.strerror}",
            "reader.drop_caches needs ranks that run as root, outside an unprivileged container.",
        ) from None


class WriteBehind:
    """Sends a large file to its device while it is still being written.

    Left alone, the kernel lets gigabytes of dirty pages pile up while the device idles, and a
    final fsync then waits for all of them, with no sign of progress.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._started_bytes = 0

    def written(self, size_bytes: int) -> None:
        while size_bytes - self._started_bytes >= _WINDOW_BYTES:
            _sync(self._fd, self._started_bytes, _WINDOW_BYTES, _START)
            if (old := self._started_bytes - _WINDOWS_IN_FLIGHT * _WINDOW_BYTES) >= 0:
                _sync(self._fd, old, _WINDOW_BYTES, _START_AND_WAIT)
                os.posix_fadvise(self._fd, old, _WINDOW_BYTES, os.POSIX_FADV_DONTNEED)
            self._started_bytes += _WINDOW_BYTES


def _sync(fd: int, offset: int, length: int, flags: int) -> None:
    failed = _sync_file_range(fd, offset, length, flags)
    # A write error is reported only once, so it must not be dropped here.
    if failed and (number := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(number, os.strerror(number))


class Dropper:
    """Drops the pages of files that have been read or written.

    In a real job the kernel frees them in the background, so a thread does that here for large
    files. Pages that stay are no error: the file's next reader drops them first.
    """

    def __init__(self) -> None:
        self._files: queue.Queue[tuple[int, bool]] = queue.Queue(_MAX_WAITING_FILES)
        self._start = threading.Lock()
        self._write_errno = 0

    def drop(
        self, fd: int, size_bytes: int, written: bool = False, small_too: bool = False
    ) -> None:
        """The caller may close `fd` at once. Pages that were `written` are first written back."""
        try:
            if small_too or size_bytes >= _BACKGROUND_FROM_BYTES:
                if self._start.acquire(blocking=False):
                    threading.Thread(target=self._work, name="page dropper", daemon=True).start()
                if size_bytes < _BACKGROUND_FROM_BYTES:  # Or they would be written one at a time.
                    _sync(fd, 0, 0, _START)
                self._files.put((os.dup(fd), written))
            elif not written:  # Waiting for each small file's write-back would slow datagen.
                drop(fd)
        except OSError:
            pass

    def wait(self) -> None:
        """Raises a failure to write back, which the kernel reports only once."""
        self._files.join()
        if number := self._write_errno:
            self._write_errno = 0
            raise OSError(number, os.strerror(number))

    def _work(self) -> None:
        while True:
            fd, written = self._files.get()
            with contextlib.suppress(OSError):
                try:
                    if written:
                        self._write_back(fd)
                    drop(fd)
                finally:
                    os.close(fd)
            self._files.task_done()

    def _write_back(self, fd: int) -> None:
        try:
            _sync(fd, 0, 0, _START_AND_WAIT)  # A length of 0 is the whole file.
        except OSError as error:
            self._write_errno = error.errno or errno.EIO


DROPPER = Dropper()
