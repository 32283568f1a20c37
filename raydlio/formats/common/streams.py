"""Formats whose loaders read a file from front to back, with no count of its samples."""

from __future__ import annotations

import codecs
import math
import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from raydlio.errors import DatasetError
from raydlio.formats.base import Count, Format, cut_short, too_few
from raydlio.formats.common.compression import decompressed, method_of, sniffed
from raydlio.formats.common.reading import peek, read_span
from raydlio.formats.common.shapes import mean_shape
from raydlio.storage.base import Chunk, Source
from raydlio.units import KIB, MIB

_ESTIMATE_BYTES = 2 * MIB
_ESTIMATE_SAMPLES = 8
_WINDOWS, _WINDOW_BYTES, _LEAST_LINES = 30, 32 * KIB, 30
_HOP_BYTES = 8 * KIB  # Room for a label and the headers around it.
_COMPRESSED_SLICE_BYTES = 16 * KIB
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_GENERATED_NAME = re.compile(r"_\d+_of_\d+\.[^/]+$")

Mark = tuple[int, int]
"""The samples that are complete, and the offset in the file by which they were."""


class StreamFormat(Format):
    """A file's `total` may be an estimate, so its samples are spread evenly over its bytes.

    Every byte is then read once, and every rank gets the samples that it was dealt. Only a file
    that datagen named is held to its count.
    """

    has_lines: ClassVar[bool] = False
    """Whether it is text, whose lines can be counted in any part of a file."""

    @abstractmethod
    def walk(self, source: Source, counting: bool) -> Iterator[Mark]:
        """Read and check the whole file. When `counting`, reads may be left out."""

    def count_samples(self, source: Source) -> int:
        return max((found for found, _ in self.walk(source, counting=True)), default=0)

    def estimate_samples(self, source: Source) -> Count:
        marks, before = [(0, 0)], source.lane.bytes_read
        for found, offset in self.walk(source, counting=True):
            marks.append((found, offset))
            fetched = source.lane.bytes_read - before
            budget = _ESTIMATE_BYTES * (1 if offset < source.size // 2 else 2)
            is_enough = budget <= fetched and found >= _ESTIMATE_SAMPLES
            if is_enough and fetched < source.size and offset < source.size:
                count = _extrapolated(marks, source.size)
                return _checked_by_lines(source, count, marks) if self.has_lines else count
        return Count(marks[-1][0], exact=True)

    def read_found(self, source: Source, share: float) -> Iterator[int]:
        """As `read`, for however many samples this share of the file's bytes begins with."""
        done = 0
        for found, offset in self.walk(source, counting=False):
            if found > done:
                yield found - done
                done = found
            if share < 1 and offset >= share * source.size:
                return

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        is_counted = is_generated(source)
        # For a user's own data, the sample size is only a mean.
        is_sized = not (self.dataset.record_length_bytes_stdev or self.dataset.read_only)
        if is_counted and is_sized and count < total:
            size_bytes = self.file_bytes(mean_shape(self.dataset)) or 0
            if source.size < size_bytes:  # This reader may not get far enough to notice.
                raise cut_short(source, source.size, f"should have {size_bytes:,} bytes")
        if first:
            yield from _read_share(source, first, count, total)
            return
        found = done = 0
        for found, offset in self.walk(source, counting=False):
            now = found if is_counted else total * offset // source.size
            if now >= count and count < total:
                break
            # The last sample waits until the file has passed its checks.
            if found and (now := min(now, count - 1)) > done:
                yield now - done
                done = now
        else:
            if found < (total if is_counted else 1):
                raise too_few(source, found, total)
        yield count - done


def _extrapolated(marks: list[Mark], size_bytes: int) -> Count:
    samples, lengths = np.diff(marks, axis=0).T
    scale = size_bytes / lengths.sum()
    misses = samples - lengths * samples.sum() / lengths.sum()
    error = scale * math.sqrt((misses**2).sum() * (1 - 1 / scale))
    return Count(round(scale * samples.sum()), exact=False, error=float(error))


def _checked_by_lines(source: Source, count: Count, marks: list[Mark]) -> Count:
    """Text is often sorted by length. So an estimate from its start gives way to one from windows
    all over the file, if the two disagree."""
    if method_of(peek(source)):
        return count
    samples, offset = next(mark for mark in marks if mark[0])
    start_lines = sum(bytes(chunk).count(b"\n") for chunk in source.chunks(0, offset))
    step = (source.size - _WINDOW_BYTES) / _WINDOWS
    starts = (int((number + 0.5) * step) for number in range(_WINDOWS))
    lines = np.array([bytes(source.read(at, _WINDOW_BYTES)).count(b"\n") for at in starts])
    if lines.sum() < _LEAST_LINES:
        return count
    scale = samples / start_lines * source.size / (_WINDOWS * _WINDOW_BYTES)
    estimate, error = scale * lines.sum(), scale * math.sqrt((np.diff(lines) ** 2).sum() / 2)
    if abs(estimate - count.samples) <= 3 * math.hypot(error, count.error):
        return count
    return Count(round(estimate), exact=False, error=float(error))


def is_generated(source: Source) -> bool:
    return has_generated_name(source.key)


def has_generated_name(key: str) -> bool:
    """Whether datagen or DLIO named the file."""
    return bool(_GENERATED_NAME.search(key))


class Headers:
    """Reads the headers of a file's records, and skips the data between them where that pays."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._window, self._start = b"", 0

    def take(self, offset: int, length: int) -> bytes:
        """Fewer bytes where the file ends. Offsets must rise."""
        stop, source = self._start + len(self._window), self._source
        if offset + length > stop and offset < source.size:
            is_near = offset - stop < _HOP_BYTES
            ahead = min(2 * len(self._window), source.lane.request_bytes) if is_near else 0
            wanted = min(max(length, ahead, _HOP_BYTES), source.size - offset)
            self._window, self._start = bytes(source.read(offset, wanted)), offset
        return self._window[offset - self._start : offset - self._start + length]


def _read_share(source: Source, first: int, count: int, total: int) -> Iterator[int]:
    """A stream cannot be parsed from its middle, so a rank that begins there only reads."""
    start, stop = (source.size * samples // total for samples in (first, first + count))
    if not source.size:
        raise source.damaged("the file is empty")
    return read_span(
        source,
        start,
        stop,
        lambda at: count if at == stop else count * (at - start) // (stop - start),
    )


class FileContent:
    """A file's bytes, decompressed if need be."""

    def __init__(self, source: Source, chunks: Iterator[Chunk], may_be_packed: bool = True) -> None:
        head, chunks = sniffed(chunks)
        if not head:
            raise source.damaged("the file is empty")
        self._decoded_bytes = 0
        self._method = method_of(head) if may_be_packed else None
        if self._method:
            chunks = decompressed(source, self._counted(chunks), self._method)
        self.chunks = chunks

    def file_offset(self, offset: int) -> int:
        """How much of the file it took to get this far."""
        return self._decoded_bytes if self._method else offset

    def _counted(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            for at in range(0, len(chunk), _COMPRESSED_SLICE_BYTES):
                piece = memoryview(chunk)[at : at + _COMPRESSED_SLICE_BYTES]
                self._decoded_bytes += len(piece)
                yield piece


def utf8_start(source: Source, head: bytes, hint: str) -> int:
    """Where the text begins, after any byte order mark."""
    if head.startswith(_WIDE_MARKS) or b"\0" in head:
        raise DatasetError(f"{source.uri}: is UTF-16, UTF-32 or binary, not UTF-8 text", hint)
    return len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
