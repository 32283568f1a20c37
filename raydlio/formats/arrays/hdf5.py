"""HDF5: the samples lie along the first axis of `records_0`, `records_1`, ..., beside `labels`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py

from raydlio.formats.arrays import hdf5_writing
from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.cache import Cache
from raydlio.formats.common.reading import SourceFile, parsing, peek, read_evenly, skim
from raydlio.formats.common.shapes import mean_shape, samples_among
from raydlio.formats.common.writing import gathered
from raydlio.formats.noise import Noise
from raydlio.storage.base import Chunk, Source
from raydlio.units import MIB

if TYPE_CHECKING:
    from raydlio.config.workload import Workload

_MAGIC = b"\x89HDF\r\n\x1a\n"
_RECORDS = re.compile(r"/records(_\d+)?")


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
        hdf5_writing.dimensions(self.dataset, mean_shape(self.dataset))
        self._layouts: Cache[_Layout] = Cache(16 * MIB)
        self._heads: Cache[memoryview] = Cache(4 * MIB)

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        if self.dataset.compression != "none":
            return hdf5_writing.compressed_file(self.dataset, shape, noise)
        return gathered(hdf5_writing.plain_file(self.dataset, shape, noise))

    def file_bytes(self, shape: Shape) -> int | None:
        if self.dataset.compression != "none":
            return None
        return hdf5_writing.structure(self.dataset, shape)[-1][0]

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
