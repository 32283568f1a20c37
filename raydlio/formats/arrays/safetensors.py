"""safetensors as training data, such as cached latents. A file is read whole, as by `load_file`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from raydlio.formats.base import Format, Shape, too_few
from raydlio.formats.common.shapes import samples_among
from raydlio.formats.common.writing import gathered
from raydlio.formats.noise import Noise
from raydlio.formats.safetensors_header import Tensor, encode_header, read_header
from raydlio.storage.base import Chunk, Source


class Safetensors(Format):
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
        return encode_header([("x", shape)], name, dtype.itemsize)

    def _count(self, tensors: list[Tensor]) -> int:
        if (expected := self.dataset.num_samples_per_file) == 1:
            return 1 if tensors else 0
        # A tensor without items may claim any number of rows.
        arrays = [(t.shape if all(t.shape) else (0,), t.stop - t.start) for t in tensors]
        return samples_among(expected, arrays)
