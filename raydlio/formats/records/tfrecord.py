"""TensorFlow's record files. Each record is a `tf.train.Example` with `image` and `size`.

Its frame is a length and its checksum, the payload, and the payload's checksum.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from google_crc32c import extend
from numpy.typing import NDArray

from raydlio.errors import NotFoundError
from raydlio.formats.base import Count, Shape, cut_short, too_few
from raydlio.formats.common.compression import compressed, decompressed, method_of, sniffed
from raydlio.formats.common.reading import Cache
from raydlio.formats.common.streams import FileContent, Headers, Mark, StreamFormat, is_generated
from raydlio.formats.noise import CHUNK_BYTES, Noise, varint
from raydlio.storage.base import Chunk, Lane, Source
from raydlio.units import MIB

if TYPE_CHECKING:
    from raydlio.config.workload import Workload

MAX_INDEX_BYTES = 32 * MIB  # About two million records.

Offsets = range | NDArray[np.int64]
"""Where each record begins, and then where the file ends."""

HEADER_BYTES = 12
FRAMING_BYTES = 16
_WORTH_AN_ARRAY = 8  # With fewer frames in a chunk, a loop is faster than NumPy.


class TfRecord(StreamFormat):
    extensions = ("tfrecords", "tfrec", "tfrecord.gz", "tfrecords.gz")
    compressions = ("gzip",)

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._uneven: Cache[NDArray[np.int64]] = Cache()

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        records = self._records(shape, noise)
        return compressed(records, self.dataset.compression, self.dataset.compression_level)

    def file_bytes(self, shape: Shape) -> int | None:
        if self.dataset.compression != "none":
            return None
        return self._frame_bytes(shape) * self.dataset.num_samples_per_file

    def sidecars(self, key: str, shape: Shape) -> dict[str, bytes]:
        size = self.file_bytes(shape)
        if size is None:  # A compressed file has no offsets.
            return {}
        frame = self._frame_bytes(shape)
        lines = (b"%d %d\n" % (offset, frame) for offset in range(0, size, frame))
        return {_index_key(key): b"".join(lines)}

    def check_sidecars(self, source: Source, samples: int) -> None:
        key = _index_key(source.key)
        size = source.storage.size(key)
        if size is not None and size <= MAX_INDEX_BYTES and not _is_gzip(_first_header(source)):
            offsets = _indexed_offsets(source, key)
            if offsets is None or len(offsets) <= samples:
                raise source.damaged(f"{source.storage.uri(key)} does not describe it")

    def count_samples(self, source: Source) -> int:
        header = _first_header(source)
        if _is_gzip(header):
            return sum(self._walk_whole(source))
        return len(self._offsets(source, header)) - 1

    def estimate_samples(self, source: Source) -> Count:
        if is_generated(source):
            return Count(self.count_samples(source), exact=True)
        return super().estimate_samples(source)

    def walk(self, source: Source, counting: bool) -> Iterator[Mark]:
        if counting and not _is_gzip(_first_header(source)):
            yield from enumerate(_frame_ends(source), 1)
            return
        header, chunks = sniffed(source.chunks())
        content = FileContent(source, chunks, may_be_packed=bool(header) and _is_gzip(header))
        found = offset = 0

        def slices() -> Iterator[Chunk]:
            nonlocal offset
            for chunk in content.chunks:
                for at in range(0, len(chunk), CHUNK_BYTES):
                    offset += len(piece := memoryview(chunk)[at : at + CHUNK_BYTES])
                    yield piece

        for more in walk(source, slices(), 0, self.verify):
            if more:
                yield (found := found + more), content.file_offset(offset)

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        read = self._read_counted if is_generated(source) else super().read
        return read(source, first, count, total)

    def _read_counted(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        if count == total or _is_gzip(header := _first_header(source)):
            ended, before, needed = self._walk_whole(source), first, total
        else:
            offsets = self._offsets(source, header, first, first + count)
            if len(offsets) <= total:
                raise too_few(source, len(offsets) - 1, total)
            start, stop = int(offsets[first]), int(offsets[first + count])
            ended = walk(source, source.chunks(start, stop), start, self.verify)
            before, needed = 0, count
        found = done = 0
        for more in ended:
            found += more
            # The last sample waits until the file has passed its checks.
            if done < found - before < count:
                yield found - before - done
                done = found - before
        if found < needed:
            raise too_few(source, found, needed)
        yield count - done

    def _walk_whole(self, source: Source) -> Iterator[int]:
        header, chunks = sniffed(source.chunks())
        if not header:
            raise cut_short(source, 0, "")
        if _is_gzip(header):
            chunks = decompressed(source, chunks, "gzip")
        return walk(source, chunks, 0, self.verify)

    def _offsets(self, source: Source, header: bytes, *wanted: int) -> Offsets:
        """By arithmetic, if the first header recurs at the wanted records and at some others."""
        frame = frame_bytes(header)
        if frame is None:
            raise _bad_header(source, 0)
        records, rest = divmod(source.size, frame)
        probes = sorted(i for i in {*(wanted or (1, records // 2)), records - 1} if 0 < i < records)
        if not rest and all(source.read(i * frame, HEADER_BYTES) == header for i in probes):
            return range(0, source.size + 1, frame)
        return self._uneven.get((source.uri, source.size), lambda: _uneven_offsets(source, frame))

    def _frame_bytes(self, shape: Shape) -> int:
        data_bytes = math.prod(shape) * self.dataset.item_bytes
        return sum(map(len, _example(data_bytes))) + data_bytes + FRAMING_BYTES

    def _records(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        data_bytes = math.prod(shape) * self.dataset.item_bytes
        records = _small_records if data_bytes < CHUNK_BYTES else _large_records
        return records(self.dataset.num_samples_per_file, data_bytes, noise)


def _small_records(count: int, data_bytes: int, noise: Noise) -> Iterator[Chunk]:
    """Stamps the framing onto a block of noise, so that the data is never copied."""
    before, after = _example(data_bytes)
    payload_bytes = len(before) + data_bytes + len(after)
    frame = payload_bytes + FRAMING_BYTES
    before = frame_header(payload_bytes) + before
    per_block = max(1, CHUNK_BYTES // frame)
    for done in range(0, count, per_block):
        block = noise.take(min(per_block, count - done) * frame)
        rows = np.frombuffer(block, np.uint8).reshape(-1, frame)
        rows[:, : len(before)] = np.frombuffer(before, np.uint8)
        rows[:, -4 - len(after) : -4] = np.frombuffer(after, np.uint8)
        starts = range(HEADER_BYTES, len(block), frame)
        crcs = [masked(extend(0, block[at : at + payload_bytes])) for at in starts]
        rows[:, -4:] = np.array(crcs, "<u4").view(np.uint8).reshape(-1, 4)
        yield block


def _large_records(count: int, data_bytes: int, noise: Noise) -> Iterator[Chunk]:
    before, after = _example(data_bytes)
    header = frame_header(len(before) + data_bytes + len(after))
    for _ in range(count):
        crc = extend(0, before)
        yield header + before
        for chunk in noise.chunks(data_bytes):
            crc = extend(crc, chunk)
            yield chunk
        yield after + masked(extend(crc, after)).to_bytes(4, "little")


def _example(data_bytes: int) -> tuple[bytes, bytes]:
    """The protobuf bytes of an Example before and after its image."""

    def field(number: int, start: bytes, more_bytes: int = 0) -> bytes:
        return bytes([number << 3 | 2]) + varint(len(start) + more_bytes) + start

    bytes_list = field(1, field(1, b"", data_bytes), data_bytes)
    image = field(1, field(1, b"image") + field(2, bytes_list, data_bytes), data_bytes)
    size = field(1, field(1, b"size") + field(2, field(3, field(1, varint(data_bytes)))))
    return field(1, image, data_bytes + len(size)), size


def _first_header(source: Source) -> bytes:
    if source.size < HEADER_BYTES:
        raise cut_short(source, source.size, "is shorter than a record")
    return bytes(source.read(0, HEADER_BYTES))


def _is_gzip(header: bytes) -> bool:
    # A record's length can begin with gzip's magic number.
    return header[0] == 0x1F and method_of(header) == "gzip" and not frame_bytes(header)


def _index_key(key: str) -> str:
    """Flat, also where the data has subfolders."""
    parts = key.split("/")
    return "/".join(("index", *parts[:-1][:1], f"{parts[-1]}.idx"))


def _indexed_offsets(source: Source, key: str) -> NDArray[np.int64] | None:
    """None if the index is missing, too large, unreadable or stale."""
    with contextlib.suppress(NotFoundError, ValueError, OverflowError):
        with source.storage.open(key, Lane(MIB)) as file:
            if file.size > MAX_INDEX_BYTES:
                return None
            text = b"".join(map(bytes, file.chunks()))
        words = (int(word[0]) for word in re.finditer(rb"\S+", text))
        index = np.fromiter(words, np.int64).reshape(-1, 2)
        offsets = np.append(index[:, 0], source.size)
        tiles = np.array_equal(np.diff(offsets), index[:, 1]) and (index[:, 1] > 0).all()
        if tiles and not offsets[0] and offsets.max() == source.size:  # Or they wrapped around.
            return offsets
    return None


def _uneven_offsets(source: Source, first_frame: int) -> NDArray[np.int64]:
    for key in (_index_key(source.key), f"{source.key}.idx"):
        offsets = _indexed_offsets(source, key)
        if offsets is not None and offsets[1] == first_frame:
            return offsets
    return np.fromiter(chain((0,), _frame_ends(source)), np.int64)


def _frame_ends(source: Source) -> Iterator[int]:
    headers, at = Headers(source), 0
    while at < source.size:
        header = headers.take(at, HEADER_BYTES)
        frame = frame_bytes(header)
        if frame is None and len(header) == HEADER_BYTES:
            raise _bad_header(source, at)
        if frame is None or at + frame > source.size:
            raise cut_short(source, source.size, "ends inside a record")
        yield (at := at + frame)


def masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame_header(payload_bytes: int) -> bytes:
    length = payload_bytes.to_bytes(8, "little")
    return length + masked(extend(0, length)).to_bytes(4, "little")


def frame_bytes(header: bytes) -> int | None:
    """The size of the frame that this header begins, or None if it is no header."""
    length = int.from_bytes(header[:8], "little")
    return length + FRAMING_BYTES if header == frame_header(length) else None


def _bad_header(source: Source, offset: int) -> Exception:
    return source.damaged(f"has no valid TFRecord header at offset {offset:,}")


def walk(source: Source, chunks: Iterable[Chunk], at: int, verify: bool) -> Iterator[int]:
    """Follow the frames from offset `at`, and yield how many end in each chunk.

    Raises unless the chunks end where a frame does.
    """
    header = partial = stored = b""
    size = left = crc = 0  # `left` is what remains of the frame whose header has been read.
    for chunk in chunks:
        if left > len(chunk) and not verify:  # The middle of a large frame.
            left -= len(chunk)
            at += len(chunk)
            yield 0
            continue
        view = memoryview(chunk)
        position, end, ended = 0, len(view), 0
        if 0 < left <= end < _WORTH_AN_ARRAY * size and not verify:
            # The usual chunk: the end of a frame, and a few more with the same header.
            position, left, ended = left, 0, 1
            while view[position : position + HEADER_BYTES] == header:
                position += size
                if position > end:
                    left = position - end
                    break
                ended += 1
        while position < end:
            if not left:
                if size and not (verify or partial) and end - position >= _WORTH_AN_ARRAY * size:
                    run = _equal_frames(view, position, header, size)
                    ended += run
                    position += run * size
                piece = view[position : position + HEADER_BYTES - len(partial)]
                partial += piece
                position += len(piece)
                if len(partial) < HEADER_BYTES:
                    break
                if partial != header:
                    header, size = partial, frame_bytes(partial) or 0
                    if not size:
                        raise _bad_header(source, at + position - HEADER_BYTES)
                partial, left = b"", size - HEADER_BYTES
            step = min(left, end - position)
            if verify:
                payload_end = position + max(0, min(step, left - 4))
                crc = extend(crc, view[position:payload_end])
                stored += view[payload_end : position + step]
            position += step
            left -= step
            if not left:
                if verify and masked(crc) != int.from_bytes(stored, "little"):
                    start = at + position - size
                    raise source.damaged(f"the record at offset {start:,} has a wrong checksum")
                crc, stored = 0, b""
                ended += 1
        at += end
        yield ended
    if left or partial:
        raise source.damaged(f"ends inside a record, at offset {at:,}")


def _equal_frames(view: memoryview, position: int, header: bytes, size: int) -> int:
    """How many whole frames in a row, from here, have this header."""
    count = (len(view) - position) // size
    differs = np.ndarray(count, "S12", view, position, (size,)) != header
    return int(differs.argmax()) if differs.any() else count
