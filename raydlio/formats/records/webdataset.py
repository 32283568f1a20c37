"""WebDataset: a tar file. Neighbours that share a name, up to its first dot, are a sample."""

from __future__ import annotations

import math
import re
import tarfile
from collections.abc import Iterator

from raydlio.formats.base import Shape
from raydlio.formats.common.compression import compressed, method_of
from raydlio.formats.common.reading import peek
from raydlio.formats.common.streams import FileContent, Headers, Mark, StreamFormat
from raydlio.formats.noise import Noise, gathered
from raydlio.storage.base import ALIGNMENT, Chunk, Source
from raydlio.units import KIB, MIB

MAX_EXTENDED_HEADER_BYTES = MIB
_BLOCK = tarfile.BLOCKSIZE
_END = bytes(_BLOCK)
_LABEL_BYTES = 3
_SMALL_REQUEST_BYTES = 32 * KIB
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|size)=([^\n]*)")
_METADATA = re.compile(rb"__[^/]*__($|/)")


class WebDataset(StreamFormat):
    extensions = ("tar", "tar.gz", "tgz", "tar.bz2", "tar.xz", "tar.zst")
    compressions = ("gzip",)

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        members = gathered(self._members(shape, noise))
        return compressed(members, self.dataset.compression, self.dataset.compression_level)

    def file_bytes(self, shape: Shape) -> int | None:
        if self.dataset.compression != "none":
            return None
        data_bytes = _padded(math.prod(shape) * self.dataset.item_bytes)
        return self.dataset.num_samples_per_file * (data_bytes + 3 * _BLOCK) + 2 * _BLOCK

    def walk(self, source: Source, counting: bool) -> Iterator[Mark]:
        tar = _Tar(source, only_headers=counting and not method_of(peek(source)))
        content, found, last_key = tar.content, 0, None
        for name, start in tar.files():
            folder, _, base = name.rpartition(b"/")
            stem, dot, _ = base.partition(b".")
            if stem and dot and (folder, stem) != last_key and not _METADATA.match(name):
                if found:  # Only the next name shows that a sample is complete.
                    yield found, content.file_offset(start) if content else start
                found, last_key = found + 1, (folder, stem)
        for _ in content.chunks if content else ():  # A compressed file's checksum comes last.
            pass
        yield found, source.size

    def _members(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        data_bytes = math.prod(shape) * self.dataset.item_bytes
        for index in range(self.dataset.num_samples_per_file):
            key = f"{noise.seed[-1]:08d}_{index:08d}"
            yield _header(f"{key}.bin", data_bytes)
            yield from noise.chunks(data_bytes)
            yield bytes(-data_bytes % _BLOCK) + _header(f"{key}.cls", _LABEL_BYTES)
            yield (b"%03d" % (index % 1000)).ljust(_BLOCK, b"\0")
        yield 2 * _END


def _padded(size_bytes: int, unit_bytes: int = _BLOCK) -> int:
    return size_bytes + -size_bytes % unit_bytes


def _header(name: str, size_bytes: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size_bytes
    return member.tobuf(tarfile.GNU_FORMAT)


class _Tar:
    """Walks the headers. `tarfile` would copy all the data between them, 10 KiB at a time."""

    def __init__(self, source: Source, only_headers: bool) -> None:
        self._source, self._headers = source, Headers(source)
        self._rest, self._at, self._needed_to = memoryview(b""), 0, 0
        is_small = _SMALL_REQUEST_BYTES == source.lane.request_bytes < source.size
        chunks = self._as_tarfile_reads() if is_small else source.chunks()
        self.content = None if only_headers and source.size else FileContent(source, chunks)

    def files(self) -> Iterator[tuple[bytes, int]]:
        """Each regular file's name and the offset of its headers, once its data has been read."""
        extended: dict[bytes, bytes] = {}
        start = 0
        while (header := self._take(_BLOCK)) != _END:
            kind, size = header[156:157], self._checked_size(header)
            if kind in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME):
                extended |= self._extended(kind, size)
                continue
            if extended.get(b"size", b"").isdigit():
                size = int(extended[b"size"][:20])
            if kind not in b"123456":  # Links, devices and folders have no data.
                self._take(_padded(size), keep=False)
            if kind in tarfile.REGULAR_TYPES:
                yield extended.get(b"path") or _name(header), start
            extended, start = {}, self._at
        self._take(_BLOCK, keep=False)

    def _as_tarfile_reads(self) -> Iterator[Chunk]:
        """The kernel sizes its read-ahead by the first requests, and renews it when one gets far
        enough. So the first are as small as tarfile's, and none goes further than tarfile would."""
        source, start = self._source, 0
        while start < source.size:
            stop = start + ALIGNMENT
            if start >= _SMALL_REQUEST_BYTES:
                # tarfile takes one block, and then whole records, from a buffered file.
                taken_to = _BLOCK + _padded(self._needed_to - _BLOCK, tarfile.RECORDSIZE)
                stop = min(max(stop, _padded(taken_to, ALIGNMENT)), start + _SMALL_REQUEST_BYTES)
            yield source.read(start, min(stop, source.size) - start)
            start = stop

    def _checked_size(self, header: bytes) -> int:
        try:
            size = header[124:136]
            if _octal(header[148:156]) == sum(header) - sum(header[148:156]) + 8 * ord(" "):
                return int.from_bytes(size[1:]) if size[0] == 0x80 else _octal(size)
        except ValueError:
            pass
        raise self._source.damaged(f"has no valid tar header at offset {self._at - _BLOCK:,}")

    def _extended(self, kind: bytes, size: int) -> dict[bytes, bytes]:
        if size > MAX_EXTENDED_HEADER_BYTES:
            raise self._source.damaged(
                f"a tar header claims {size:,} bytes, "
                f"and the limit is {MAX_EXTENDED_HEADER_BYTES:,}"
            )
        text = self._take(_padded(size))[:size]
        if kind == tarfile.GNUTYPE_LONGNAME:
            return {b"path": text.rstrip(b"\0")}
        return dict(_PAX_FIELD.findall(text))

    def _take(self, length: int, keep: bool = True) -> bytes:
        kept, self._needed_to = b"", self._at + length
        if not self.content:
            if self._needed_to > self._source.size:
                raise self._ends_early(self._source.size)
            start, self._at = self._at, self._needed_to
            return self._headers.take(start, length) if keep else b""
        while length:
            if not self._rest:
                self._rest = memoryview(next(self.content.chunks, b""))
                if not self._rest:
                    raise self._ends_early(self._at)
            piece, self._rest = self._rest[:length], self._rest[length:]
            self._at += len(piece)
            length -= len(piece)
            if keep:
                kept += piece
        return kept

    def _ends_early(self, size_bytes: int) -> Exception:
        return self._source.damaged(f"the tar ends early, after {size_bytes:,} bytes")


def _octal(field: bytes) -> int:
    return abs(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _name(header: bytes) -> bytes:
    name, folder = (field.partition(b"\0")[0] for field in (header[:100], header[345:500]))
    return folder + b"/" + name if folder and header[257:263] == b"ustar\0" else name
