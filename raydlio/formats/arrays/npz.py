"""A ZIP of NumPy arrays: the interleaved samples in `x`, and their labels in `y`.

An uncompressed one is laid out as `np.savez` does it, and written from front to back.
"""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from zlib_ng import zlib_ng

from raydlio.formats.arrays.npy import (
    array_header,
    header_bytes,
    parse_header,
    samples_array,
    samples_in,
)
from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.compression import deflated_zip
from raydlio.formats.common.reading import SourceFile, parsing, peek, skim
from raydlio.formats.noise import CHUNK_BYTES, Noise, gathered
from raydlio.storage.base import Chunk, Source

_MAX_ARRAYS = 64  # Only this many of the largest have their shapes read.

LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR64 = struct.Struct("<4sIQI")
# The last three as they end a file, with only the marks and the directory's length and offset.
_ENDING = struct.Struct("<4s36x2Q20x4s8x2IH")
_IN_ZIP64 = 0xFFFFFFFF
_ZIP64_FROM = 1 << 31  # As in zipfile, for readers that take 32-bit fields as signed.
_VERSION = 45
_STORED_IN_1980 = (0, 0, 0, 0x21)  # Flags, method, time and date.
_CRC_RESIDUE = 0x2144DF1C  # The CRC-32 of any bytes followed by their own CRC-32.


class Npz(Format):
    compressions = ("zip", "gzip")  # Both mean deflate, as in np.savez_compressed.

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        header, data_bytes = samples_array(self.dataset, shape)
        if self.dataset.compression != "none":
            x: Iterator[Chunk] = chain((header,), noise.chunks(data_bytes))
            members = {"x.npy": x, "y.npy": iter((self._labels(),))}
            return gathered(deflated_zip(members, self.dataset.compression_level))
        samples = _noise_member(b"x.npy", header, data_bytes, noise)
        return gathered(stored_zip([samples, plain_member(b"y.npy", self._labels())]))

    def file_bytes(self, shape: Shape) -> int | None:
        if self.dataset.compression != "none":
            return None
        header, data_bytes = samples_array(self.dataset, shape)
        samples = self.dataset.num_samples_per_file
        labels_bytes = len(array_header("<i8", (samples,))) + 8 * samples
        sizes = {b"x.npy": len(header) + data_bytes, b"y.npy": labels_bytes}
        return stored_zip_bytes(sizes)

    def count_samples(self, source: Source) -> int:
        return self._count(source, peek(source))

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        if self.verify:
            head = self._verified(source)
        else:
            head, tail, size = skim(source.skimmed())
            if not (head.startswith(b"PK\3\4") and ends_whole(tail, size)):
                # It may yet be whole, and end in a comment.
                with _archive(source, SourceFile(source, head)):
                    pass
        if total > 1 and (found := self._count(source, head)) < total:
            raise too_few(source, found, total)
        return iter((count,))  # Spares each small file a generator.

    def _labels(self) -> bytes:
        samples = self.dataset.num_samples_per_file
        return array_header("<i8", (samples,)) + bytes(8 * samples)

    def _verified(self, source: Source) -> bytes:
        head = peek(source)
        file = SourceFile(source, head, source.lane.request_bytes)
        with _archive(source, file) as archive:
            for info in archive.infolist():
                with archive.open(info) as member:
                    if info.compress_type == zipfile.ZIP_STORED:
                        _check_stored(file, info)
                    else:
                        while member.read(CHUNK_BYTES):  # zipfile checks the CRC at the end.
                            pass
        return head

    def _count(self, source: Source, head: bytes) -> int:
        if self.dataset.num_samples_per_file == 1:
            return 1
        start = _start_of_x(head)
        length = header_bytes(start)
        expected, found = self.dataset.num_samples_per_file, None
        if length is not None and length <= len(start):
            found = samples_in(self.dataset, parse_header(source, start).shape)
            if found == expected:
                return found
        with _archive(source, SourceFile(source, head)) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            if len(members) == expected and "x.npy" not in archive.namelist():
                return expected  # An array for each sample.
            members.sort(key=lambda info: -info.file_size)
            for info in members[:_MAX_ARRAYS]:
                with archive.open(info) as member:
                    start = member.read(12)
                    start += member.read(max(0, (header_bytes(start) or 0) - 12))
                shape = parse_header(source, start).shape
                if found is None or info.filename == "x.npy":
                    found = samples_in(self.dataset, shape)
                elif shape[:1] == (expected,):
                    found = expected
                if found == expected:
                    return expected
                if info.filename == "indptr.npy" and shape == (expected + 1,):
                    return expected  # The rows of a sparse matrix, as scipy saves one.
        return found or 0


def _start_of_x(head: bytes) -> bytes:
    """The first bytes of `x`, if the file begins with it, which spares reading the directory."""
    name_at = LOCAL.size
    if not head.startswith(b"x.npy", name_at):
        return b""
    _, _, _, method, *_, name_bytes, extra_bytes = LOCAL.unpack_from(head)
    data = head[name_at + name_bytes + extra_bytes :]
    if method == zipfile.ZIP_DEFLATED:
        with contextlib.suppress(zlib.error):
            return zlib.decompressobj(wbits=-15).decompress(data, 512)
    return data


def _check_stored(file: SourceFile, info: zipfile.ZipInfo) -> None:
    """zipfile would copy each byte three times, and use a slower CRC."""
    file.seek(info.header_offset)
    *_, name_bytes, extra_bytes = LOCAL.unpack(file.read(LOCAL.size))
    start, crc = file.tell() + name_bytes + extra_bytes, 0
    for view in file.views(start, start + info.file_size):
        crc = zlib_ng.crc32(view, crc)
    if crc != info.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {info.filename!r}")


@contextlib.contextmanager
def _archive(source: Source, file: SourceFile) -> Iterator[zipfile.ZipFile]:
    with parsing(source, "npz", file):
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            archive = None
        if archive is None or not archive.infolist() or bytes(file.head[:4]) != b"PK\3\4":
            raise file.failure or cut_short(source, source.size, "is not a whole ZIP of arrays")
        with archive:
            yield archive


class Member(NamedTuple):
    name: bytes
    size_bytes: int
    crc: int
    chunks: Iterable[Chunk]


def plain_member(name: bytes, content: bytes) -> Member:
    return Member(name, len(content), zlib_ng.crc32(content), (content,))


def _noise_member(name: bytes, header: bytes, data_bytes: int, noise: Noise) -> Member:
    """A member's CRC precedes its data, so the last four bytes are chosen to give a known one."""
    if data_bytes < 8:
        return plain_member(name, header + noise.take(data_bytes))

    def chunks() -> Iterator[Chunk]:
        crc = zlib_ng.crc32(header)
        yield header
        for chunk in noise.chunks(data_bytes - 4):
            crc = zlib_ng.crc32(chunk, crc)
            yield chunk
        yield crc.to_bytes(4, "little")

    return Member(name, len(header) + data_bytes, _CRC_RESIDUE, chunks())


def stored_zip(members: Sequence[Member]) -> Iterator[Chunk]:
    """No data descriptors: DLIO's O_DIRECT reader walks the local headers."""
    directory = b""
    offset = 0
    for member in members:
        header = _local_header(member)
        yield header
        yield from member.chunks
        directory += _directory_entry(member, offset)
        offset += len(header) + member.size_bytes
    yield directory + _end_records(len(members), len(directory), offset)


def stored_zip_bytes(sizes: dict[bytes, int]) -> int:
    framing = stored_zip([Member(name, size, 0, ()) for name, size in sizes.items()])
    return sum(map(len, framing)) + sum(sizes.values())


def ends_whole(tail: bytes, size_bytes: int) -> bool:
    """Whether the file ends in a comment-free end record that points to its directory."""
    if len(tail) < _ENDING.size:  # No file with an array in it is so short.
        return False
    mark64, length64, offset64, mark, length, offset, comment_bytes = _ENDING.unpack_from(
        tail, -_ENDING.size
    )
    if mark != b"PK\5\6" or comment_bytes:
        return False
    if mark64 == b"PK\6\6":
        return bool(0 < offset64 + length64 == size_bytes - _ENDING.size)
    return bool(0 < offset + length == size_bytes - _END.size)


def _zip64_field(*values: int) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _local_header(member: Member) -> bytes:
    extra = _zip64_field(member.size_bytes, member.size_bytes)
    fields = (member.crc, _IN_ZIP64, _IN_ZIP64, len(member.name), len(extra))
    return LOCAL.pack(b"PK\3\4", _VERSION, *_STORED_IN_1980, *fields) + member.name + extra


def _directory_entry(member: Member, offset: int) -> bytes:
    values = (member.size_bytes, member.size_bytes, offset)
    extra = _zip64_field(*(value for value in values if value >= _ZIP64_FROM))
    size, _, offset = (value if value < _ZIP64_FROM else _IN_ZIP64 for value in values)
    made_on_unix, mode = 0x300 | _VERSION, 0o600 << 16
    fields = (member.crc, size, size, len(member.name), len(extra), 0, 0, 0, mode, offset)
    entry = _CENTRAL.pack(b"PK\1\2", made_on_unix, _VERSION, *_STORED_IN_1980, *fields)
    return entry + member.name + extra


def _end_records(count: int, length: int, offset: int) -> bytes:
    records = b""
    if offset >= _ZIP64_FROM:
        fields = (_VERSION, _VERSION, 0, 0, count, count, length, offset)
        records = _END64.pack(b"PK\6\6", _END64.size - 12, *fields)
        records += _LOCATOR64.pack(b"PK\6\7", 0, offset + length, 1)
    return records + _END.pack(b"PK\5\6", 0, 0, count, count, length, min(offset, _IN_ZIP64), 0)
