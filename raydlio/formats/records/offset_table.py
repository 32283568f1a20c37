"""Shards that begin with a count of their samples and a table of where those lie.

Mosaic's and LitData's do. Both numbers are 32 bits wide, and the last offset ends the last sample.
"""

from __future__ import annotations

import io
import math
import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.errors import ConfigError, DatasetError
from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.compression import (
    MAGIC_BYTES,
    compressed,
    decompressed,
    method_of,
    sniffed,
)
from raydlio.formats.common.reading import HEAD_BYTES, SourceFile, skim
from raydlio.formats.common.streams import is_generated
from raydlio.formats.noise import Noise, gathered
from raydlio.storage.base import Chunk, Source
from raydlio.units import GIB, format_bytes

WORD_BYTES = 4
_LARGEST_BYTES = 4 * GIB - 1

Offsets = NDArray[np.int64]


class Layout(NamedTuple):
    bounds: Offsets
    """Where each sample starts, and where the last one stops."""
    ending: bytes = b""
    """What the last sample's bytes must end in."""


class OffsetTableFormat(Format):
    compressions = ("zstd",)

    packed_name: ClassVar[re.Pattern[str]]
    """Matches the end of the name of a shard that its library compressed as a whole."""

    @abstractmethod
    def description(self, sample_bytes: int) -> bytes:
        """What a generated shard has between its table and its samples."""

    @abstractmethod
    def layout(self, source: Source, file: SourceFile, total: int) -> Layout:
        """Read and check the header of a shard that should hold `total` samples."""

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        samples, sample_bytes = self.dataset.num_samples_per_file, self._sample_bytes(shape)
        if (size_bytes := self._plain_bytes(shape)) > _LARGEST_BYTES:
            raise ConfigError(
                f"a file of the {self.dataset.format} format holds under 4 GiB, and these would "
                f"have {format_bytes(size_bytes)}",
                "Lower dataset.num_samples_per_file, and raise dataset.num_files_train.",
            )
        offsets = size_bytes - sample_bytes * np.arange(samples, -1, -1)
        table = np.concatenate(([samples], offsets)).astype("<u4").tobytes()
        header: list[Chunk] = [table, self.description(sample_bytes)]
        chunks = chain(header, noise.chunks(samples * sample_bytes))
        return compressed(
            gathered(chunks), self.dataset.compression, self.dataset.compression_level
        )

    def file_bytes(self, shape: Shape) -> int | None:
        return self._plain_bytes(shape) if self.dataset.compression == "none" else None

    def count_samples(self, source: Source) -> int:
        if not self.is_packed(source):
            return self.header_count(source, SourceFile(source))
        if _is_unmarked(source):
            raise DatasetError(
                f"{source.uri}: its samples cannot be counted without the dataset's index.json",
                "Name the folder that holds the shards and their index.json.",
            )
        return _count_in(sniffed(_unpacked(source))[0])

    def header_count(self, source: Source, file: SourceFile) -> int:
        """The count at the file's position. It leaves the file at the table."""
        found = _count_in(file.read(WORD_BYTES))
        if file.tell() + WORD_BYTES * (found + 1) > source.size:
            raise cut_short(source, source.size, f"has no room for a table of {found:,} samples")
        return found

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        if self.is_packed(source):
            yield from self._read_packed(source, first, count, total)
            return
        request_bytes = source.lane.request_bytes
        ahead_bytes = request_bytes if count == total else min(request_bytes, HEAD_BYTES)
        file = SourceFile(source, ahead_bytes=ahead_bytes)
        bounds, ending = self.layout(source, file, total)
        bounds = bounds[first : first + count + 1]
        at, done = int(bounds[0]) if first else file.tell(), 0
        for view in file.views(at, int(bounds[-1])):
            at += len(view)
            if (now := int(bounds[1:-1].searchsorted(at, "right"))) > done:
                yield now - done
                done = now
        if ending and first + count == total:
            file.seek(-len(ending), io.SEEK_END)
            if file.read() != ending:
                raise cut_short(source, source.size, "does not end in its footer")
        yield count - done

    def is_packed(self, source: Source) -> bool:
        """Content cannot tell: Brotli and Snappy have no mark, and gzip's is a possible count."""
        if is_generated(source) and self.dataset.compression != "none":
            return True
        return bool(self.packed_name.search(source.key))

    def _read_packed(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        """Loaders fetch such a shard whole. Ranks that share one each read their share of it."""
        if not source.size:
            raise source.damaged("the file is empty")
        start, stop = (source.size * samples // total for samples in (first, first + count))
        if is_generated(source):
            if (found := _count_in(skim(_unpacked(source))[0])) < total:
                raise too_few(source, found, total)
        elif first or _is_unmarked(source):
            skim(source.chunks(start, stop))
        elif self.verify:
            skim(_unpacked(source))
        else:
            _method(source, skim(source.chunks(0, min(max(stop, MAGIC_BYTES), source.size)))[0])
        yield count

    def _sample_bytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.dataset.item_bytes

    def _plain_bytes(self, shape: Shape) -> int:
        samples, sample_bytes = self.dataset.num_samples_per_file, self._sample_bytes(shape)
        header_bytes = WORD_BYTES * (samples + 2) + len(self.description(sample_bytes))
        return header_bytes + samples * sample_bytes


def read_table(source: Source, file: SourceFile, samples: int) -> Offsets:
    """The table at the file's position, once it is known to fit the file."""
    offsets = np.frombuffer(file.read(WORD_BYTES * (samples + 1)), "<u4").astype(np.int64)
    if offsets[0] < file.tell() or (offsets[1:] < offsets[:-1]).any():
        raise source.damaged("its table of offsets is out of order")
    if offsets[-1] > source.size:
        raise cut_short(source, source.size, f"its table promises {offsets[-1]:,} bytes")
    return offsets


def _count_in(head: bytes) -> int:
    return int.from_bytes(head[:WORD_BYTES], "little")


def _is_unmarked(source: Source) -> bool:
    """Whether it has a method that content does not show, and that raydlio cannot decode."""
    return source.key.lower().endswith((".br", ".snappy"))


def _method(source: Source, head: bytes) -> str:
    if method := method_of(head):
        return method
    raise cut_short(source, source.size, "does not begin as a compressed shard does")


def _unpacked(source: Source) -> Iterator[Chunk]:
    head, chunks = sniffed(source.chunks())
    return decompressed(source, chunks, _method(source, head))
