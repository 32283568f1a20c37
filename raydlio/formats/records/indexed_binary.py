"""Samples back to back, with their offsets and sizes in two files beside the data."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raydlio.errors import NotFoundError
from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.reading import Cache, read_span
from raydlio.formats.noise import Noise
from raydlio.storage.base import Chunk, Source

if TYPE_CHECKING:
    from raydlio.config.workload import Workload

_OFFSETS, _SIZES = ".off.idx", ".sz.idx"


class IndexedBinary(Format):
    """Also serves mmap_indexed_binary: a page fault would hold the GIL, and could not be timed."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._indexes: Cache[NDArray[np.int64]] = Cache()

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        return noise.chunks(self.file_bytes(shape))

    def file_bytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.dataset.item_bytes * self.dataset.num_samples_per_file

    def sidecars(self, key: str, shape: Shape) -> dict[str, bytes]:
        samples = self.dataset.num_samples_per_file
        sizes = np.full(samples, self.file_bytes(shape) // samples, np.uint64)
        return {key + _OFFSETS: (sizes.cumsum() - sizes).tobytes(), key + _SIZES: sizes.tobytes()}

    def count_samples(self, source: Source) -> int:
        return len(self._index(source))

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        index = self._index(source)
        if len(index) < total:
            raise too_few(source, len(index), total)
        spans = index[first : first + count]
        if self.workload.reader.sample_shuffle != "off" and count > 1:
            spans = self._shuffler(source.key, first).permutation(spans)
        starts, stops = spans.T
        gaps = np.flatnonzero(starts[1:] != stops[:-1]) + 1
        for begin, end in pairwise(np.concatenate(([0], gaps, [count]))):
            yield from _read_run(source, int(starts[begin]), stops[begin:end])

    def _shuffler(self, key: str, first: int) -> np.random.Generator:
        if self.workload.reader.sample_shuffle == "random":
            return np.random.default_rng()
        name = zlib.crc32(key.encode(errors="surrogateescape"))
        return np.random.default_rng((self.workload.train.seed, name, first))

    def _index(self, source: Source) -> NDArray[np.int64]:
        return self._indexes.get(source.uri, lambda: _load_index(source))


def _read_run(source: Source, start: int, stops: NDArray[np.int64]) -> Iterator[int]:
    return read_span(source, start, int(stops[-1]), lambda at: int(stops.searchsorted(at, "right")))


def _load_index(source: Source) -> NDArray[np.int64]:
    """Where each sample starts and stops."""
    offsets, sizes = (_load_numbers(source, suffix) for suffix in (_OFFSETS, _SIZES))
    if len(offsets) != len(sizes):
        raise source.damaged(f"its indexes hold {len(offsets):,} offsets but {len(sizes):,} sizes")
    stops = offsets + sizes
    if stops.min() < 0 or stops.max() > source.size:
        raise cut_short(source, source.size, f"its index promises {stops.max():,} bytes")
    return np.asfortranarray(np.stack((offsets, stops), axis=1))


def _load_numbers(source: Source, suffix: str) -> NDArray[np.int64]:
    try:
        content = source.storage.read_bytes(source.key + suffix)
    except NotFoundError:
        raise source.damaged(f"its index (the same name plus {suffix}) is missing") from None
    if content and not len(content) % 8 and (numbers := np.frombuffer(content, "i8")).min() >= 0:
        return numbers
    raise source.damaged(f"its index (the same name plus {suffix}) is damaged")
