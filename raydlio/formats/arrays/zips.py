"""Uncompressed ZIP files as `np.savez` lays them out, written from front to back."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from zlib_ng import zlib_ng

from raydlio.formats.noise import Noise
from raydlio.storage.base import Chunk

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


class Member(NamedTuple):
    name: bytes
    size_bytes: int
    crc: int
    chunks: Iterable[Chunk]


def plain_member(name: bytes, content: bytes) -> Member:
    return Member(name, len(content), zlib_ng.crc32(content), (content,))


def noise_member(name: bytes, header: bytes, data_bytes: int, noise: Noise) -> Member:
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
