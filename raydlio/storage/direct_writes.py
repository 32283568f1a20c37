"""Writing a file with O_DIRECT, from chunks of any size and address."""

from __future__ import annotations

import fcntl
import mmap
import os
from collections.abc import Iterable, Iterator, Sized

import numpy as np

from raydlio.storage.base import ALIGNMENT, Chunk, byte_view
from raydlio.units import MIB

_BUFFER_BYTES = 8 * MIB


def aligned(fd: int, chunks: Iterable[Chunk]) -> Iterator[memoryview]:
    """The same bytes in whole, aligned blocks. Write each piece before asking for the next.

    O_DIRECT cannot write the file's last part of a block, so `fd` loses the flag for that.
    """
    buffer, held = memoryview(mmap.mmap(-1, _BUFFER_BYTES)), 0
    is_one = isinstance(chunks, Sized) and len(chunks) == 1  # There is nothing to join it with.
    for view in map(byte_view, chunks):
        if not held and (is_one or len(view) >= _BUFFER_BYTES) and not address_of(view) % ALIGNMENT:
            whole = len(view) - len(view) % ALIGNMENT
            yield view[:whole]
            view = view[whole:]
        while view:
            taken = min(len(view), _BUFFER_BYTES - held)
            # numpy copies without the GIL, so that several files are written at once.
            np.frombuffer(buffer, np.uint8, taken, held)[:] = np.frombuffer(view, np.uint8, taken)
            view, held = view[taken:], (held + taken) % _BUFFER_BYTES
            if not held:
                yield buffer
    whole = held - held % ALIGNMENT
    yield buffer[:whole]
    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT)
    yield buffer[whole:held]


def address_of(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)
