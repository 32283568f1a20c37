"""One NumPy array a file, with the samples interleaved along its last axis."""

from __future__ import annotations

import functools
import io
import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.reading import parsing, peek, skim
from raydlio.formats.common.shapes import mean_shape
from raydlio.formats.noise import Noise, gathered
from raydlio.storage.base import Chunk, Source

if TYPE_CHECKING:
    from raydlio.config.schema import Dataset

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 20
_PLAIN_HEADER = re.compile(
    rb"\{'descr': '([^']+)', 'fortran_order': \w+, 'shape': \(([\d, ]*)\), \}\s*"
)


class Array(NamedTuple):
    shape: Shape
    file_bytes: int


class Npy(Format):
    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        header, data_bytes = samples_array(self.dataset, shape)
        return gathered(chain((header,), noise.chunks(data_bytes)))

    def file_bytes(self, shape: Shape) -> int:
        header, data_bytes = samples_array(self.dataset, shape)
        return len(header) + data_bytes

    def count_samples(self, source: Source) -> int:
        return samples_in(self.dataset, _checked(source, peek(source), source.size).shape)

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        head, _, size = skim(source.skimmed())
        found = samples_in(self.dataset, _checked(source, head, size).shape)
        if found < total:
            raise too_few(source, found, total)
        yield count


def _checked(source: Source, head: bytes, size: int) -> Array:
    length = header_bytes(head)
    if length is None or length > size:
        raise cut_short(source, size, "has no whole npy header")
    array = parse_header(source, head if length <= len(head) else bytes(source.read(0, length)))
    if size < array.file_bytes:
        raise cut_short(source, size, f"its header promises {array.file_bytes:,} bytes")
    return array


def samples_array(dataset: Dataset, shape: Shape) -> tuple[bytes, int]:
    """The header of a generated file's array, and the size of its data."""
    shape = (*shape, dataset.num_samples_per_file)
    return array_header(dataset.record_element_type, shape), math.prod(shape) * dataset.item_bytes


@functools.lru_cache(maxsize=16)
def array_header(dtype: str, shape: Shape) -> bytes:
    file = io.BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def header_bytes(head: bytes) -> int | None:
    """The length of the header that these bytes begin, if they begin one."""
    if len(head) < 12 or not head.startswith(_MAGIC):
        return None
    text_at = _text_at(head)
    length = text_at + int.from_bytes(head[8:text_at], "little")
    return length if length <= _MAX_HEADER_BYTES else None


def parse_header(source: Source, head: bytes) -> Array:
    try:
        return _parse(head[: header_bytes(head) or 0])
    except Exception:
        with parsing(source, "npy"):  # Entered only now: it costs more than a cached parse.
            raise


def _text_at(head: bytes) -> int:
    return 10 if head[6] == 1 else 12


@functools.lru_cache(maxsize=16)
def _parse(header: bytes) -> Array:
    if not header:
        raise ValueError("it has no npy header")
    if plain := _PLAIN_HEADER.fullmatch(header, _text_at(header)):
        dtype = np.dtype(plain[1].decode())
        shape = tuple(map(int, plain[2].replace(b",", b" ").split()))
    else:  # A structured type or another writer's spacing. NumPy's parser takes literals only.
        npy = np.lib.format
        parser = npy.read_array_header_1_0 if header[6] == 1 else npy.read_array_header_2_0
        shape, _, dtype = parser(io.BytesIO(header[8:]), _MAX_HEADER_BYTES)
    if dtype.hasobject:  # A pickle of unknown length follows. It is never loaded.
        return Array(shape, len(header) + 1)
    return Array(shape, len(header) + math.prod(shape) * dtype.itemsize)


def samples_in(dataset: Dataset, shape: Shape) -> int:
    """DLIO puts the sample axis last, and nearly everyone else puts it first."""
    expected = dataset.num_samples_per_file
    if expected == 1 or not shape:
        return 1
    if shape[:-1] == mean_shape(dataset):
        return shape[-1]
    if expected in shape:
        return expected
    like_dlio = len(shape) == 3 and (shape[0] == shape[1] or dataset.record_length_bytes_stdev)
    return shape[-1] if like_dlio else shape[0]
