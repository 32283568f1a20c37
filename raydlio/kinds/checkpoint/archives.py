"""The requests with which PyTorch writes and reads one `torch.save` archive in a file of DCP's.

The figures are traced from torch 2.13. An archive is a zip file, with the tensor between a few
small records and the zip's directory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raydlio.kinds.checkpoint.layout import Integers
from raydlio.units import KIB

INDEX_NAME = ".metadata"
UNFINISHED = ".tmp"
"""Ends an index's name until it is whole."""
INDEX_REQUEST_BYTES = 64 * KIB  # A frame of a pickle.
SETTING_BYTES = 1261
"""The archive of a plain number."""

_HEAD_BYTES, _TAIL_BYTES, _ALIGNMENT = 704, 873, 64
OVERHEAD_BYTES = _HEAD_BYTES + _TAIL_BYTES
_SEARCH_BYTES = 4 * KIB
# How far before the end each read of the directory and of the last records starts, and its length.
_TAIL_READS = ((22, 22), (42, 20), (98, 56), (561, 463), (727, 86), (857, 66))
_SECOND_RECORD_AT = 236


class Request(NamedTuple):
    offset: int
    length: int
    is_repeat: bool = False
    """Whether other requests fetch all that it has of its archive."""


def archive_bytes(data_bytes: Integers) -> Integers:
    """The padding after the tensor takes up what it has beyond a multiple of 64 bytes."""
    return data_bytes // _ALIGNMENT * _ALIGNMENT + OVERHEAD_BYTES


def write_sizes(lengths: Iterable[int], buffer_bytes: int) -> Iterator[int]:
    """Of the writes of these archives. Python's file buffers small ones, and DCP flushes each."""
    for length in lengths:
        if length <= max(buffer_bytes, OVERHEAD_BYTES):
            yield length
        else:
            yield from (_HEAD_BYTES, length - OVERHEAD_BYTES, _TAIL_BYTES)


def read_requests(
    archives: Iterable[tuple[int, int]], size_bytes: int, buffer_bytes: int
) -> Iterator[Request]:
    """The reads of these archives, each an offset and a length, through a Python file's buffer."""
    held = range(0)
    for offset, length in archives:
        for start, stop, is_repeat in _asked(offset, offset + length, buffer_bytes):
            if start == stop and not held.start <= start <= held.stop:  # A seek alone.
                held = range(0)
            if start in held:
                start = min(stop, held.stop)
            if stop - start > buffer_bytes:
                held = range(0)
                yield Request(start, stop - start, is_repeat)
            elif start < stop:
                held = range(start, min(size_bytes, start + buffer_bytes))
                yield Request(start, len(held), is_repeat)
            if stop == held.stop:  # A buffer that was read to its end is not used again.
                held = range(0)


def _asked(start: int, stop: int, buffer_bytes: int) -> Iterator[tuple[int, int, bool]]:
    """What `torch.load` asks for: the magic number, the size, the directory, and the tensor."""
    if stop - start < OVERHEAD_BYTES:
        yield start, stop, False
        return
    yield start, start + 4, stop - start > buffer_bytes
    yield stop, stop, False
    yield start, start + 4, False
    yield max(start, stop - _SEARCH_BYTES), stop, False
    yield from ((stop - back, stop - back + length, True) for back, length in _TAIL_READS)
    yield start + _SECOND_RECORD_AT, start + _HEAD_BYTES, True
    yield start, start + _HEAD_BYTES, False
    yield start + _HEAD_BYTES, stop - _TAIL_BYTES, False
