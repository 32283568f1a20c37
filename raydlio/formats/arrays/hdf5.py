"""HDF5: the samples lie along the first axis of `records_0`, `records_1`, ..., beside `labels`.

A file is written as a stream: the library makes the structure, and noise fills the room it leaves.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import re
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py
import numpy as np

from raydlio.errors import ConfigError, StorageError
from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.reading import Cache, SourceFile, parsing, peek, read_evenly, skim
from raydlio.formats.common.shapes import mean_shape, samples_among
from raydlio.formats.noise import CHUNK_BYTES, Noise, gathered
from raydlio.storage.base import Chunk, Source
from raydlio.units import MIB

if TYPE_CHECKING:
    from raydlio.config.schema import Dataset
    from raydlio.config.workload import Workload

_MAGIC = b"\x89HDF\r\n\x1a\n"
_RECORDS = re.compile(r"/records(_\d+)?")

# What DLIO's `libver="latest"` means up to HDF5 1.14. Later versions must stay readable by those.
_LIBVER = ("v110", "v110")
_IN_MEMORY_BYTES = 32 * MIB


class _Layout(NamedTuple):
    samples: int
    arrays: tuple[tuple[int, int], ...]
    """Each array's offset and bytes a sample. Empty unless all of them are contiguous."""
    metadata: bytes = b""
    """The start of the file, up to its first data."""

    @property
    def nbytes(self) -> int:
        return len(self.metadata) + 128 * len(self.arrays)


class Hdf5(Format):
    extensions = ("h5", "hdf", "he5")
    compressions = ("gzip", "lzf")

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        _dimensions(self.dataset, mean_shape(self.dataset))
        self._layouts: Cache[_Layout] = Cache(16 * MIB)
        self._heads: Cache[memoryview] = Cache(4 * MIB)

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        if self.dataset.compression != "none":
            return _compressed_file(self.dataset, shape, noise)
        return gathered(_plain_file(self.dataset, shape, noise))

    def file_bytes(self, shape: Shape) -> int | None:
        if self.dataset.compression != "none":
            return None
        return _structure(self.dataset, shape)[-1][0]

    def count_samples(self, source: Source) -> int:
        return self._layout(source, peek(source), source.size).samples

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        small = total * self.dataset.sample_bytes <= source.lane.request_bytes
        whole = total == 1 or (count == total and small)
        if whole:
            head, _, size = skim(source.skimmed())
        elif count < total:  # A loader may come back for each batch, and one look is enough.
            head, size = (
                bytes(self._heads.get(source.uri, lambda: memoryview(peek(source)))),
                source.size,
            )
        else:
            head, size = peek(source), source.size
        layout = self._layout(source, head, size)
        if layout.samples < total:
            raise too_few(source, layout.samples, total)
        if self.verify and not first:
            _verify(source, head)
        if whole or not layout.arrays:
            if not whole and (self.dataset.compression != "none" or self.dataset.hdf5.chunk_dims):
                skim(source.skimmed(len(head)))
            elif not whole:  # The loader comes back for each batch, and each gets its share.
                start, stop = (size * samples // total for samples in (first, first + count))
                skim(source.chunks(max(start, len(head)), stop))
            yield count
            return
        *others, (offset, sample_bytes) = layout.arrays
        for other_offset, other_bytes in others:
            sum(read_evenly(source, other_offset + first * other_bytes, count, other_bytes))
        yield from read_evenly(source, offset + first * sample_bytes, count, sample_bytes)

    def _layout(self, source: Source, head: bytes, size: int) -> _Layout:
        promised = _promised_bytes(head)
        if promised is None:  # A user block may come first. The library finds out.
            if not size:
                raise source.damaged("the file is empty")
            with _opened(source, head):
                pass
        elif size < promised:
            raise cut_short(source, size, f"its superblock promises {promised:,} bytes")
        if (expected := self.dataset.num_samples_per_file) == 1:
            return _Layout(1, ())
        # Files of one size that begin with the same metadata are laid out alike. That spares most
        # files a parse, which is slow, and which h5py allows only one thread at a time.
        if promised is not None:
            layout = self._layouts.get(size, lambda: _parse(source, head, expected))
            if head.startswith(layout.metadata):
                return layout
        return self._layouts.get(source.uri, lambda: _parse(source, head, expected))


def _promised_bytes(head: bytes) -> int | None:
    """The end-of-file address of the superblock that these bytes begin."""
    if len(head) < 128 or not head.startswith(_MAGIC):
        return None
    version = head[8]
    width, addresses_at = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
    return int.from_bytes(head[addresses_at + 2 * width : addresses_at + 3 * width], "little")


@contextlib.contextmanager
def _opened(source: Source, head: bytes) -> Iterator[Any]:
    file = SourceFile(source, head)
    with parsing(source, "hdf5", file), h5py.File(file, "r") as opened:
        yield opened


def _arrays(file: Any) -> list[Any]:
    found: list[Any] = []
    file.visititems(lambda _, item: found.append(item))
    return [item for item in found if isinstance(item, h5py.Dataset) and item.shape]


def _first_offset(array: Any) -> int | None:
    offset: int | None = array.id.get_offset()
    if array.chunks and array.id.get_num_chunks():
        offset = array.id.get_chunk_info(0).byte_offset
    return offset


def _bytes(array: Any) -> int:
    """Asked of HDF5's own type, since NumPy lacks some."""
    return int(array.size * array.id.get_type().get_size())


def _in_heap(array: Any) -> bool:
    """Values of varying length lie in a heap, outside their array."""
    kind = array.id.get_type()
    is_text = kind.get_class() == h5py.h5t.STRING and kind.is_variable_str()
    return bool(is_text or kind.detect_class(h5py.h5t.VLEN))


def _parse(source: Source, head: bytes, expected: int) -> _Layout:
    """Without DLIO's names, a sample is a row of every array that has as many rows."""
    with _opened(source, head) as file:
        arrays = _arrays(file)
        metadata = head[: min(filter(None, map(_first_offset, arrays)), default=None)]
        if records := [array for array in arrays if _RECORDS.fullmatch(array.name)]:
            arrays, samples = records, len(records[0])
        else:
            samples = samples_among(expected, [(array.shape, _bytes(array)) for array in arrays])
        rows = [array for array in arrays if len(array) == samples]
        # Where the rows are only labels, or there is an array for each sample, all is read.
        is_data = len(arrays) != samples or len(rows) == len(arrays)
        is_data = is_data and 2 * sum(map(_bytes, rows)) >= sum(map(_bytes, arrays))
        is_data, arrays = is_data and not any(map(_in_heap, arrays)), rows
        if not (samples and is_data) or any(a.id.get_offset() is None for a in arrays):
            return _Layout(samples, (), metadata)
        spans = sorted((a.id.get_offset(), a.id.get_storage_size() // samples) for a in arrays)
        return _Layout(samples, tuple(spans), metadata)


def _verify(source: Source, head: bytes) -> None:
    """The library checks the metadata that it visits, and the chunks that it decodes."""
    with _opened(source, head) as file:
        for array in _arrays(file):
            if array.size and (array.fletcher32 or array.compression in ("gzip", "lzf")):
                try:
                    array.dtype  # noqa: B018
                except TypeError:  # NumPy lacks the type, so it cannot be decoded.
                    continue
                for where in array.iter_chunks():
                    array[where]


def _record_shape(dataset: Dataset, shape: Shape) -> Shape:
    """The shape of one sample's part in each `records_k`."""
    if not dataset.record_dims:
        return shape
    first, rest = divmod(shape[0], parts := dataset.hdf5.num_dset_per_record)
    if rest:
        raise ConfigError(
            f"the first of dataset.record_dims, {shape[0]:,}, does not divide into {parts} parts",
            "Make it a multiple of dataset.hdf5.num_dset_per_record.",
        )
    return shape[1:] if first == 1 else (first, *shape[1:])


def _dimensions(dataset: Dataset, shape: Shape) -> tuple[Shape, Shape, Shape | None]:
    """The shape, the largest shape and the chunk shape of each `records_k`."""
    options = dataset.hdf5
    full = (dataset.num_samples_per_file, *_record_shape(dataset, shape))
    largest = (full[0], *options.max_shape) if options.max_shape else full
    for key, given, wanted in (
        ("max_shape", options.max_shape, full[1:]),
        ("chunk_dims", options.chunk_dims, full),
    ):
        if given and len(given) != len(wanted):
            raise ConfigError(
                f"dataset.hdf5.{key} has {len(given)} dimensions, and the data {len(wanted)}",
                f"Give one number for each of {list(wanted)}.",
            )
    if any(limit < size for limit, size in zip(largest, full, strict=True)):
        raise ConfigError(
            f"dataset.hdf5.max_shape is smaller than a sample's shape, {list(full[1:])}",
            "Raise it, or leave it out.",
        )
    if options.chunk_dims:  # Where sizes vary, a file may be smaller than one chunk.
        return full, largest, tuple(map(min, options.chunk_dims, largest))
    if options.max_shape or dataset.compression != "none":
        return full, largest, h5py.filters.guess_chunk(full, largest, dataset.item_bytes)
    return full, largest, None


def _plain_file(dataset: Dataset, shape: Shape, noise: Noise) -> Iterator[Chunk]:
    at = 0
    for offset, content in _structure(dataset, shape):
        yield from noise.chunks(offset - at)
        yield content
        at = offset + len(content)


@functools.lru_cache(maxsize=4)
def _structure(dataset: Dataset, shape: Shape) -> list[tuple[int, bytes]]:
    """All that is not sample data, by offset. The last piece is empty and marks the file's end."""
    full, largest, chunk = _dimensions(dataset, shape)
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    options.set_obj_track_times(False)
    if chunk:
        options.set_chunk(chunk)
    element = h5py.h5t.py_create(np.dtype(dataset.record_element_type), logical=True)
    sparse = _SparseFile()
    with h5py.File(sparse, "w", libver=_LIBVER) as file:
        for name in _record_names(dataset):
            space = h5py.h5s.create_simple(full, largest)
            h5py.h5d.create(file.id, name.encode(), element, space, dcpl=options).close()
        _complete(file, full[0])
    return sparse.pieces()


def _compressed_file(dataset: Dataset, shape: Shape, noise: Noise) -> Iterator[Chunk]:
    """The header depends on the compressed sizes, so a large file is built in a temporary one."""
    full, largest, chunk = _dimensions(dataset, shape)
    dtype = np.dtype(dataset.record_element_type)
    level = dataset.compression_level if dataset.compression == "gzip" else None
    options = {"compression": dataset.compression, "compression_opts": level, "chunks": chunk}
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
        try:
            with h5py.File(spool, "w", libver=_LIBVER) as file:
                for name in _record_names(dataset):
                    records = file.create_dataset(name, full, dtype, maxshape=largest, **options)
                    for where in records.iter_chunks():
                        sides = [side.stop - side.start for side in where]
                        data = noise.take(math.prod(sides) * dtype.itemsize)
                        records[where] = np.frombuffer(data, dtype).reshape(sides)
                _complete(file, full[0])
        except (OSError, RuntimeError) as error:
            raise StorageError(
                f"cannot build a compressed hdf5 file in {tempfile.gettempdir()}: {error}",
                "Free some space there, or pass -x TMPDIR=<a larger folder>.",
            ) from None
        spool.seek(0)
        yield from iter(lambda: spool.read(CHUNK_BYTES), b"")


def _complete(file: Any, samples: int) -> None:
    file["labels"] = np.zeros(samples, np.int64)
    file["records"] = file["records_0"]  # A second name, which is the one that DLIO 2.0.0 reads.


def _record_names(dataset: Dataset) -> list[str]:
    return [f"records_{k}" for k in range(dataset.hdf5.num_dset_per_record)]


class _SparseFile(io.RawIOBase):
    """Keeps only what is written."""

    def __init__(self) -> None:
        self._writes: list[tuple[int, bytes]] = []
        self._at = self._size = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def truncate(self, size: int | None = None) -> int:
        self._size = self._at if size is None else size
        return self._size

    def write(self, data: Any) -> int:
        self._writes.append((self._at, data := bytes(data)))
        self._size = max(self._size, self.seek(len(data), io.SEEK_CUR))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        into[:] = self._content(self._at, self._at + len(into))
        self._at += len(into)
        return len(into)

    def pieces(self) -> list[tuple[int, bytes]]:
        spans = [[0, 0]]
        for start, stop in sorted((at, at + len(data)) for at, data in self._writes):
            if start <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], stop)
            else:
                spans.append([start, stop])
        return [*((span[0], self._content(*span)) for span in spans), (self._size, b"")]

    def _content(self, start: int, stop: int) -> bytes:
        content = bytearray(stop - start)
        for at, data in self._writes:
            low, high = max(at, start), min(at + len(data), stop)
            if low < high:
                content[low - start : high - start] = data[low - at : high - at]
        return bytes(content)
