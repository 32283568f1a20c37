"""Arrow IPC, as a stream (which `save_to_disk` writes) or as a file. A row is a sample."""

from __future__ import annotations

import math
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.formats.base import Shape, cut_short
from raydlio.formats.common.reading import Cache, SourceFile, parsing
from raydlio.formats.common.streams import Mark, StreamFormat
from raydlio.formats.noise import Noise, Sink
from raydlio.storage.base import ALIGNMENT, Chunk, Source
from raydlio.units import GIB, MIB

if TYPE_CHECKING:
    from raydlio.config.workload import Workload

MAX_METADATA_BYTES = 64 * MIB
_BATCH_ROWS = 1000  # As Hugging Face's datasets writes them.
_BATCH_BYTES = 64 * MIB
_BATCH_OVERHEAD_BYTES = 200  # Python's own, for each batch of a layout.
_LAYOUTS_BYTES = GIB  # A shuffled epoch needs those of all files at once, as the real loader does.
_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff" * 4
_SCHEMA, _RECORD_BATCH = 1, 3


class _Message(NamedTuple):
    kind: int
    rows: int
    body_bytes: int
    buffers: NDArray[np.int64]
    """The offset in the body and the length of each part of each column."""


class _BatchLayout:
    """Where a file's record batches keep their columns."""

    def __init__(self, batches: Iterable[tuple[int, _Message]]) -> None:
        self._first_rows = [0]
        self._buffers: list[NDArray[np.int64]] = []
        for body, message in batches:
            self._first_rows.append(self._first_rows[-1] + message.rows)
            used = message.buffers[message.buffers[:, 1] > 0]
            self._buffers.append(used + np.array((body, 0)))
        self.rows = self._first_rows[-1]
        self.nbytes = sum(buffers.nbytes + _BATCH_OVERHEAD_BYTES for buffers in self._buffers)

    def spans(self, row: int) -> list[tuple[int, int]]:
        """An even share of each buffer. Shares less than a page apart are read as one."""
        batch = bisect_right(self._first_rows, row) - 1
        first, stop = self._first_rows[batch : batch + 2]
        row, rows = row - first, stop - first
        spans: list[tuple[int, int]] = []
        for offset, length in self._buffers[batch].tolist():
            start = offset + length * row // rows
            stop = max(start + 1, offset + length * (row + 1) // rows)
            if spans and 0 <= start - spans[-1][1] < ALIGNMENT:
                start = spans.pop()[0]
            spans.append((start, stop))
        return spans or [(0, 1)]  # Columns of nulls take no bytes.


class Arrow(StreamFormat):
    extensions = ("arrows", "feather", "ipc")
    compressions = ("lz4", "zstd")

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._layouts: Cache[_BatchLayout] = Cache(_LAYOUTS_BYTES)

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        import pyarrow as pa

        samples, method = self.dataset.num_samples_per_file, self.dataset.compression
        row_bytes = math.prod(shape) * self.dataset.item_bytes
        batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
        options = pa.ipc.IpcWriteOptions(compression=None if method == "none" else method)
        sink, schema = Sink(), pa.schema({"data": pa.large_binary()})
        with pa.ipc.new_stream(sink, schema, options=options) as writer:
            for done in range(0, samples, batch_rows):
                rows = min(batch_rows, samples - done)
                offsets = np.arange(rows + 1, dtype=np.int64) * row_bytes
                buffers = [None, pa.py_buffer(offsets), pa.py_buffer(noise.take(rows * row_bytes))]
                column = pa.Array.from_buffers(pa.large_binary(), rows, buffers)
                writer.write_batch(pa.record_batch([column], schema))
                yield from sink.drain()
        yield from sink.drain()

    def walk(self, source: Source, counting: bool) -> Iterator[Mark]:
        found = 0
        for body, message in _batches(source, reads_bodies=not counting):
            yield (found := found + message.rows), body + message.body_bytes
        if self.verify and not counting:
            _decode(source)

    def sample_spans(self, source: Source, index: int, total: int) -> list[tuple[int, int]]:
        """Like `load_from_disk`, it first reads every batch's header."""
        layout = self._layouts.get(source.uri, lambda: _BatchLayout(_batches(source, False)))
        if not layout.rows:
            raise source.damaged("the file holds no samples")
        # The files of a user's dataset differ, and `total` may be their mean.
        return layout.spans(index * layout.rows // total)


def _batches(source: Source, reads_bodies: bool) -> Iterator[tuple[int, _Message]]:
    """Each record batch that has rows, after the offset of its body."""
    file = SourceFile(source)
    is_file = _skip_magic(file)
    first = file.tell()
    while True:
        start = file.tell()
        message = _next_message(source, file)
        if start == first and (not message or message.kind != _SCHEMA):
            raise cut_short(source, source.size, "does not begin with an Arrow schema")
        if not message:
            break
        if (stop := (body := file.tell()) + message.body_bytes) > source.size:
            raise cut_short(source, source.size, "ends inside a record batch")
        if reads_bodies:
            for _ in file.views(body, stop):
                pass
        file.seek(stop)
        if message.rows:
            yield body, message
    if is_file:
        file.seek(-len(_FILE_MAGIC), 2)
        if file.read() != _FILE_MAGIC:
            raise cut_short(source, source.size, "does not end in an Arrow footer")


def _skip_magic(file: SourceFile) -> bool:
    """Go to the first message. Returns whether this is the file format, not the stream."""
    is_file = file.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    file.seek(8 if is_file else 0)
    return is_file


def _next_message(source: Source, file: SourceFile) -> _Message | None:
    """None at the end of the stream, whose marker is optional."""
    start, prefix = file.tell(), file.read(4)
    if not prefix:
        return None
    if prefix == _CONTINUATION:
        prefix = file.read(4)
    if (length := int.from_bytes(prefix, "little")) > MAX_METADATA_BYTES:
        raise source.damaged(
            f"is not Arrow IPC: the header at offset {start:,} claims {length:,} bytes, "
            f"and the limit is {MAX_METADATA_BYTES:,}"
        )
    if len(prefix) < 4 or len(metadata := file.read(length)) < length:
        raise cut_short(source, source.size, "ends inside an Arrow header")
    try:
        return _parse(metadata) if length else None
    except (struct.error, ValueError):
        raise source.damaged(f"has no valid Arrow header at offset {start:,}") from None


def _parse(metadata: bytes) -> _Message:
    """A `Message` flatbuffer. pyarrow gives its fields only together with a copy of the body."""

    def number(code: str, at: int | None) -> int:
        if at is not None and at < 0:
            raise ValueError
        return 0 if at is None else int(struct.unpack_from(f"<{code}", metadata, at)[0])

    def field(table: int, index: int) -> int | None:
        vtable, slot = table - number("i", table), 4 + 2 * index
        offset = number("H", vtable + slot) if slot < number("H", vtable) else 0
        return table + offset if offset else None

    root = number("I", 0)
    kind, header = number("B", field(root, 1)), field(root, 2)
    if header is None or not _SCHEMA <= kind <= _RECORD_BATCH:
        raise ValueError
    rows, body_bytes, buffers = 0, number("q", field(root, 3)), np.empty((0, 2), np.int64)
    if kind == _RECORD_BATCH:
        batch = header + number("I", header)
        rows = number("q", field(batch, 0))
        if (vector := field(batch, 2)) is not None:
            vector += number("I", vector)
            pairs = np.frombuffer(metadata, "<i8", 2 * number("I", vector), vector + 4)
            buffers = pairs.reshape(-1, 2)
    if not (0 <= rows < 1 << 32 and 0 <= buffers.min(initial=0) <= body_bytes):
        raise ValueError
    if (buffers[:, 1] > body_bytes - buffers[:, 0]).any():
        raise ValueError
    return _Message(kind, rows, body_bytes, buffers)


def _decode(source: Source) -> None:
    """Arrow has no checksums, but its library checks that offsets and lengths agree."""
    import pyarrow as pa

    file = SourceFile(source)
    _skip_magic(file)
    with parsing(source, "arrow", file):
        options = pa.ipc.IpcReadOptions(use_threads=False)
        for batch in pa.ipc.open_stream(file, options=options):
            batch.validate(full=True)
