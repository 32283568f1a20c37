"""safetensors files: the header's length in 8 bytes, JSON that places each tensor, and the data."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from raydlio.errors import DatasetError
from raydlio.formats.base import Format, Shape, too_few
from raydlio.formats.common.shapes import samples_among
from raydlio.formats.noise import Noise, gathered
from raydlio.storage.base import Chunk, Source

MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
MAX_HEADER_VALUES = 5_000_000  # About 500,000 tensors. Parsed, each takes up to 100 bytes.
_MAX_DIMENSIONS = 64  # As in NumPy.
_MOST_ITEMS_PER_BYTE = 2  # Of F4, the narrowest type.
LENGTH_BYTES = 8
_HINT = "Download or copy the file again."


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    """From the start of the file, like `stop`."""
    stop: int


def read_header(source: Source, start: bytes = b"") -> list[Tensor]:
    """The tensors in the order of their bytes. Refuses a file that they do not fill exactly.

    `start` is what has been read of the file already.
    """

    def damaged(problem: str) -> DatasetError:
        return DatasetError(f"{source.uri}: {problem}", _HINT)

    size = source.size
    if size < LENGTH_BYTES:
        raise damaged(f"has only {size} bytes, too few for a safetensors file")
    if len(start) < LENGTH_BYTES:
        start = bytes(source.read(0, LENGTH_BYTES))
    head = start[:LENGTH_BYTES]
    if head == b"version ":
        raise DatasetError(
            f"{source.uri} is a Git LFS pointer, not the file", "Run `git lfs pull`."
        )
    length = int.from_bytes(head, "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if (base := LENGTH_BYTES + length) > size:
        raise damaged(f"is cut short inside its header: it has {size:,} of {base:,} bytes")
    text = start[LENGTH_BYTES:base] + b"".join(map(bytes, source.chunks(len(start), base)))
    if length > MAX_HEADER_VALUES and (values := sum(map(text.count, b",[{"))) > MAX_HEADER_VALUES:
        raise damaged(f"its header has {values:,} values, and the limit is {MAX_HEADER_VALUES:,}")
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        tensors = sorted((_tensor(k, v, base) for k, v in entries.items()), key=lambda t: t[3:])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged("its header is not that of a safetensors file") from None
    end = base
    for tensor in tensors:
        if tensor.start != end or tensor.stop < end:
            raise damaged(f"its header puts the tensor {tensor.name[:80]!r} in the wrong place")
        if math.prod(tensor.shape) > _MOST_ITEMS_PER_BYTE * (tensor.stop - tensor.start):
            raise damaged(
                f"its header gives too few bytes for the shape of the tensor {tensor.name[:80]!r}"
            )
        end = tensor.stop
    if end != size:
        raise damaged(
            f"is {'cut short' if size < end else 'too long'}: it has {size:,} of {end:,} bytes"
        )
    return tensors


def _tensor(name: str, entry: dict[str, list[int]], base: int) -> Tensor:
    start, stop = entry["data_offsets"]
    if not isinstance(shape := entry["shape"], list) or len(shape) > _MAX_DIMENSIONS:
        raise ValueError
    if not all(type(number) is int and 0 <= number < 2**64 for number in (start, stop, *shape)):
        raise ValueError
    return Tensor(name, str(entry["dtype"]), tuple(shape), base + start, base + stop)


class Entry(NamedTuple):
    """A tensor that has no place in a file yet."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int


def encode_header(tensors: Iterable[Entry]) -> tuple[bytes, int]:
    """The start of a file of these tensors, and how many bytes of data must follow it."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, dtype, shape, size_bytes in tensors:
        start, end = end, end + size_bytes
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # So that the data is aligned.
    return len(text).to_bytes(LENGTH_BYTES, "little") + text, end


class Safetensors(Format):
    """As training data, such as cached latents. A file is read whole, as by `load_file`."""

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        header, data_bytes = self._header(shape)
        return gathered(chain((header,), noise.chunks(data_bytes)))

    def file_bytes(self, shape: Shape) -> int:
        header, data_bytes = self._header(shape)
        return len(header) + data_bytes

    def count_samples(self, source: Source) -> int:
        return self._count(read_header(source))

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        chunks = source.chunks()
        head = next(chunks, b"")
        header_bytes = 8 + int.from_bytes(head[:8], "little")
        tensors = read_header(source, bytes(head[:header_bytes]))
        if (found := self._count(tensors)) < total:
            raise too_few(source, found, total)
        for _ in chunks:
            pass
        yield count

    def _header(self, shape: Shape) -> tuple[bytes, int]:
        dtype = np.dtype(self.dataset.record_element_type)
        name = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        shape = (self.dataset.num_samples_per_file, *shape)
        return encode_header([Entry("x", name, shape, math.prod(shape) * dtype.itemsize)])

    def _count(self, tensors: list[Tensor]) -> int:
        if (expected := self.dataset.num_samples_per_file) == 1:
            return 1 if tensors else 0
        # A tensor without items may claim any number of rows.
        arrays = [(t.shape if all(t.shape) else (0,), t.stop - t.start) for t in tensors]
        return samples_among(expected, arrays)
