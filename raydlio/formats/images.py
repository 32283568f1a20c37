"""JPEG and PNG. Either format reads both kinds, since real datasets misname some files."""

from __future__ import annotations

import math
import struct
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from zlib_ng import zlib_ng

from raydlio.errors import ConfigError
from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.compression import sniffed
from raydlio.formats.common.reading import ChunkStream, skim
from raydlio.formats.common.shapes import mean_shape
from raydlio.formats.noise import CHUNK_BYTES, Noise, gathered
from raydlio.storage.base import Chunk, Source

if TYPE_CHECKING:
    from raydlio.config.workload import Workload

JPEG_START = b"\xff\xd8\xff"
JPEG_END = b"\xff\xd9"
PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class Images(Format):
    one_sample = True
    channel_counts: ClassVar[tuple[int, ...]]
    max_side: ClassVar[int]

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        dataset = self.dataset
        if dataset.num_samples_per_file != 1:
            raise ConfigError(
                f"a {dataset.format} file holds one image, not {dataset.num_samples_per_file:,}",
                "Set dataset.num_samples_per_file to 1.",
            )
        self.geometry(mean := mean_shape(dataset))
        self._headerless_bytes = 1 if dataset.record_length_bytes_stdev else math.prod(mean)

    def geometry(self, shape: Shape) -> tuple[int, int, int]:
        """Rows, columns and channels."""
        rows, columns, channels = (*shape, 1, 1)[:3]
        if len(shape) > 3 or channels not in self.channel_counts:
            raise ConfigError(
                f"a {self.dataset.format} image cannot have the shape {list(shape)}",
                "Set dataset.record_dims to [rows, columns] or [rows, columns, 3].",
            )
        if max(rows, columns) > self.max_side:
            raise ConfigError(
                f"a {self.dataset.format} image of {rows:,} by {columns:,} is too large",
                f"Keep each side within {self.max_side:,}, or use a format such as npz.",
            )
        return rows, columns, channels

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        return gathered(self._parts(shape, noise))

    @abstractmethod
    def _parts(self, shape: Shape, noise: Noise) -> Iterator[Chunk]: ...

    def count_samples(self, source: Source) -> int:
        return 1

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        start, chunks = sniffed(source.chunks()) if self.verify else (b"", source.skimmed())
        if start.startswith(PNG_START):
            _walk_png(source, chunks)
        else:
            self._check(source, *skim(chunks))
        if total > 1:
            raise too_few(source, 1, total)
        yield count

    def _check(self, source: Source, head: bytes, tail: bytes, size: int) -> None:
        # Bytes may follow an image's end. Such a file is read again to find the end.
        if head.startswith(JPEG_START):
            # A thumbnail in the header ends like an image, and a file may be cut just there.
            if tail.endswith(JPEG_END) and not _header_reaches(head, size):
                return
            if _walk_jpeg(source):
                return
        elif head.startswith(PNG_START):
            if PNG_END not in tail:
                _walk_png(source, source.chunks())
            return
        elif JPEG_START.startswith(head) or PNG_START.startswith(head):
            raise cut_short(source, size, "ends inside its signature")
        if size < self._headerless_bytes:
            problem = f"is neither an image nor {self._headerless_bytes:,} bytes of raw pixels"
            raise cut_short(source, size, problem)


def _header_reaches(head: bytes, size: int) -> bool:
    """Whether one of a JPEG's leading application segments runs to the end of the file."""
    at = 2
    while at + 4 <= len(head) and 0xE0 <= head[at + 1] <= 0xEF:
        at += 2 + (head[at + 2] << 8 | head[at + 3])
    return at >= size


def _walk_jpeg(source: Source) -> bool:
    """Raises if the image has no end. False for raw pixels that begin like a JPEG by chance."""
    file = ChunkStream(source.chunks())
    file.read(2)
    while len(segment := file.read(4)) == 4:
        length = int.from_bytes(segment[2:], "big")
        if segment[0] != 0xFF or segment[1] < 0xC0 or length < 2:
            return False
        file.read(length - 2)
        if segment[1] == 0xDA:  # The scan follows, and cannot hold the end marker by chance.
            last = b""
            while block := file.read(CHUNK_BYTES):
                if JPEG_END in last + block:
                    return True
                last = block[-1:]
    raise cut_short(source, source.size, "the JPEG image has no end marker")


def _walk_png(source: Source, chunks: Iterable[Chunk]) -> None:
    """Raises unless the PNG's chunks lead to its end, with the right checksums."""
    file = ChunkStream(chunks)
    file.read(len(PNG_START))
    while len(header := file.read(8)) == 8:
        left, crc = int.from_bytes(header[:4], "big"), zlib_ng.crc32(header[4:])
        while block := file.read(min(left, CHUNK_BYTES)):
            left -= len(block)
            crc = zlib_ng.crc32(block, crc)
        if len(stored := file.read(4)) < 4:
            break
        if int.from_bytes(stored, "big") != crc:
            raise source.damaged("a chunk of the PNG image has a wrong checksum")
        if header[4:] == b"IEND":
            return
    raise cut_short(source, source.size, "the PNG image has no end marker")


def _segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


_HIGHEST = np.full(CHUNK_BYTES, 253, np.uint8)  # Twice as fast in np.minimum as a scalar.
_CODES = bytes(127 if bits == 7 else 0 for bits in range(1, 17)) + b"\1" * 127
_TABLES = (
    b"\xff\xd8"
    + _segment(0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0")
    + _segment(0xDB, b"\0\1" + b"\x28" * 63)  # A small first step: brightness walks at random.
    + _segment(0xC4, b"\x00" + _CODES + b"\x10" + _CODES)
)


class Jpeg(Images):
    """Baseline images of one byte a pixel, written without an encoder.

    The Huffman tables give the same meaning, "a one-bit value follows", to all 127 seven-bit codes
    that JPEG allows. Every byte below 254 is then one whole coefficient, and noise is a valid scan.
    """

    extensions = ("jpg",)
    channel_counts = (1, 3)
    max_side = 65_500  # The limit of libjpeg.

    def file_bytes(self, shape: Shape) -> int:
        header, scan_bytes = self._layout(shape)
        return len(header) + scan_bytes + len(JPEG_END)

    def _parts(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        header, scan_bytes = self._layout(shape)
        yield header
        for chunk in noise.chunks(scan_bytes):
            scan = np.frombuffer(chunk, np.uint8)
            np.minimum(scan, _HIGHEST[: len(scan)], out=scan)
            yield chunk
        yield JPEG_END

    def _layout(self, shape: Shape) -> tuple[bytes, int]:
        rows, columns, channels = self.geometry(shape)
        frame = struct.pack(">BHHB", 8, rows, columns, channels)
        frame += b"".join(bytes((channel + 1, 0x11, 0)) for channel in range(channels))
        scan = bytes((channels,)) + b"".join(bytes((channel + 1, 0)) for channel in range(channels))
        blocks = -(-rows // 8) * -(-columns // 8) * channels
        return _TABLES + _segment(0xC0, frame) + _segment(0xDA, scan + b"\0\x3f\0"), 64 * blocks


_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_BLOCK_BYTES = 0xFFFF  # The most that a stored block holds.
_BLOCK_HEADER = struct.Struct("<?HH")
_ZLIB_HEADER = b"\x78\x01"
_CHUNK_FRAMING_BYTES = 12


class Png(Images):
    """8-bit images. Noise does not shrink, so it goes in deflate's stored blocks."""

    channel_counts = tuple(_COLOUR_TYPES)
    max_side = (1 << 31) - 1

    def file_bytes(self, shape: Shape) -> int:
        header, _, raw_bytes = self._layout(shape)
        framing = -(-raw_bytes // _BLOCK_BYTES) * (_CHUNK_FRAMING_BYTES + _BLOCK_HEADER.size)
        return len(header) + len(_ZLIB_HEADER) + framing + raw_bytes + 4 + len(PNG_END)

    def _parts(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        header, row_bytes, raw_bytes = self._layout(shape)
        yield header
        adler = 1
        for at in range(0, raw_bytes, _BLOCK_BYTES):
            block = noise.take(size := min(_BLOCK_BYTES, raw_bytes - at))
            np.frombuffer(block, np.uint8)[-at % row_bytes :: row_bytes] = 0  # Each row's filter.
            adler = zlib_ng.adler32(block, adler)
            last = at + size == raw_bytes
            before = (b"" if at else _ZLIB_HEADER) + _BLOCK_HEADER.pack(last, size, size ^ 0xFFFF)
            yield from _chunk(b"IDAT", before, block, adler.to_bytes(4, "big") if last else b"")
        yield PNG_END

    def _layout(self, shape: Shape) -> tuple[bytes, int, int]:
        """The header, and the size of a row and of all rows, with their filter bytes."""
        rows, columns, channels = self.geometry(shape)
        fields = struct.pack(">II5B", columns, rows, 8, _COLOUR_TYPES[channels], 0, 0, 0)
        row_bytes = 1 + columns * channels
        return PNG_START + b"".join(_chunk(b"IHDR", fields)), row_bytes, rows * row_bytes


def _chunk(kind: bytes, *parts: Chunk) -> Iterator[Chunk]:
    yield sum(map(len, parts)).to_bytes(4, "big") + kind
    crc = zlib_ng.crc32(kind)
    for part in parts:
        crc = zlib_ng.crc32(part, crc)
        yield part
    yield crc.to_bytes(4, "big")
