"""Linux AIO: one thread keeps many reads and writes of a file in flight.

io_uring costs no less CPU for a request, and containers commonly block it.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
from collections.abc import Iterator, Sequence

from raydlio.storage.direct_writes import address_of

_GENERIC = (0, 1, 2, 4)
# The numbers of io_setup, io_destroy, io_submit and io_getevents, on little-endian machines.
_CALLS = {
    "x86_64": (206, 207, 209, 208),
    "ppc64le": (227, 228, 230, 229),
    "aarch64": _GENERIC,
    "riscv64": _GENERIC,
}
# A `struct iocb` and a `struct io_event`, in words of 64 bits.
_REQUEST_WORDS, _EVENT_WORDS = 8, 4
_DATA, _COMMAND, _BUFFER, _LENGTH, _OFFSET = 0, 2, 3, 4, 5
_RESULT = 2

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long


class KernelQueue:
    """Each buffer is a slot, for one request at a time. A call raises `OSError`.

    Only with O_DIRECT, and not on every filesystem, does `submit` return before the requests end.
    """

    def __init__(self, fd: int, buffers: Sequence[memoryview]) -> None:
        if not (calls := _CALLS.get(platform.machine())):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        setup, self._destroy, self._submit, self._get_events = map(ctypes.c_long, calls)
        slots, self._buffers, self._command = len(buffers), buffers, fd << 32
        self._counts = [ctypes.c_long(count) for count in range(slots + 1)]
        self._context = ctypes.c_ulong()
        _checked(_syscall(setup, self._counts[slots], ctypes.byref(self._context)))
        self._requests, self._events = _words(slots * _REQUEST_WORDS), _words(slots * _EVENT_WORDS)
        self._batch, self._prepared = _words(slots), 0
        self._requests_at, self._batch_at = address_of(self._requests), address_of(self._batch)
        self._events_at = ctypes.c_void_p(address_of(self._events))
        for slot, buffer in enumerate(buffers):
            for word, value in (
                (_DATA, slot),
                (_BUFFER, address_of(buffer)),
                (_LENGTH, len(buffer)),
            ):
                self._requests[slot * _REQUEST_WORDS + word] = value

    def prepare(self, slot: int, offset: int, writes: bool) -> int:
        """The request starts with the next `submit`. Returns how many wait for that."""
        at, requests = slot * _REQUEST_WORDS, self._requests
        requests[at + _COMMAND] = self._command | writes
        requests[at + _OFFSET] = offset
        self._batch[self._prepared] = self._requests_at + 8 * at
        self._prepared += 1
        return self._prepared

    def submit(self) -> None:
        """One call for all that are prepared: it costs the kernel far less than one for each."""
        taken, prepared, self._prepared = 0, self._prepared, 0
        while taken < prepared:
            rest = ctypes.c_void_p(self._batch_at + 8 * taken)
            count = self._counts[prepared - taken]
            taken += _checked(_syscall(self._submit, self._context, count, rest))

    def wait(self) -> Iterator[tuple[int, int]]:
        """The slots whose requests have ended, each with its bytes, or its errno below zero."""
        least, most = self._counts[1], self._counts[-1]
        ended = _checked(
            _syscall(self._get_events, self._context, least, most, self._events_at, None)
        )
        words = self._events[: ended * _EVENT_WORDS].tolist()
        return zip(words[_DATA::_EVENT_WORDS], words[_RESULT::_EVENT_WORDS], strict=True)

    def close(self) -> None:
        """Waits for the requests that are still in flight."""
        _syscall(self._destroy, self._context)


def _checked(result: int) -> int:
    """A call that a signal interrupted has done nothing."""
    if result < 0 and (number := ctypes.get_errno()) != errno.EINTR:
        raise OSError(number, os.strerror(number))
    return max(0, result)


def _words(count: int) -> memoryview:
    return memoryview(bytearray(8 * count)).cast("q")
