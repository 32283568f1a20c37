"""Which bytes each rank of a replica reads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from raydlio.config.models.description import Weight
from raydlio.formats.arrays.safetensors import LENGTH_BYTES
from raydlio.kinds.model_load.files import ModelFile
from raydlio.kinds.model_load.strategies import Strategy
from raydlio.rank.bulk_reading import ByteRange
from raydlio.storage.base import ALIGNMENT, Span
from raydlio.units import KIB

_REPLICATED_BYTES = 64 * KIB  # Norms and biases, of which every rank holds a copy.


def header_ranges(files: Sequence[ModelFile]) -> tuple[list[ByteRange], list[ByteRange]]:
    """What every rank must read to find its tensors: each header's length, and each header."""
    return (
        [ByteRange(file.key, 0, LENGTH_BYTES) for file in files],
        [ByteRange(file.key, LENGTH_BYTES, file.header_bytes) for file in files],
    )


def ranges_of(
    files: Sequence[ModelFile], strategy: Strategy, place: int, ranks: int, request_bytes: int
) -> list[ByteRange]:
    """The tensors' bytes that the rank at this place among a replica's ranks streams.

    Neighbours are joined only if they fit in one request, so that no request ends inside a small
    tensor or goes on from a large one into the next.
    """
    ranges: list[ByteRange] = []

    def add(key: str, start: int, stop: int) -> None:
        last = ranges[-1] if ranges else None
        if last and (last.key, last.stop) == (key, start) and stop - last.start <= request_bytes:
            start = ranges.pop().start
        if start < stop:
            ranges.append(ByteRange(key, start, stop))

    total, before = sum(file.size_bytes - file.header_bytes for file in files), 0
    for number, file in enumerate(files):
        for tensor in file.tensors:
            size, rows = tensor.stop - tensor.start, tensor.shape[0] if tensor.shape else 1
            middle, before = before + size // 2, before + size
            if strategy == "spans" and middle * ranks // max(1, total) != place:
                continue
            if strategy == "slices" and size > _REPLICATED_BYTES and rows:
                low, high = (rows * each // ranks * size // rows for each in (place, place + 1))
                add(file.key, tensor.start + low, tensor.start + high)
            elif strategy != "files" or number % ranks == place:
                add(file.key, tensor.start, tensor.stop)
    return ranges


def requests_of(whole: ByteRange, request_bytes: int) -> Iterator[tuple[int, int]]:
    for start in range(whole.start, whole.stop, request_bytes):
        yield start, min(start + request_bytes, whole.stop)


def mapped_spans(file: ModelFile, place: int, ranks: int, piece_bytes: int) -> Iterator[Span]:
    """What this rank copies out of a mapped file, in pieces. Engines go by the tensors' names.

    Its part of a matrix that is divided by columns is a short run in every row.
    """
    for tensor in sorted(file.tensors):
        if not (size := tensor.stop - tensor.start) or not all(tensor.shape):
            continue
        split = Weight(tensor.name, tensor.shape).split if ranks > 1 else None
        row_bytes, low, high = size, 0, size
        if split is not None:
            row_bytes, length = size // math.prod(tensor.shape[:split]), tensor.shape[split]
            low, high = (length * at // ranks * row_bytes // length for at in (place, place + 1))
        if (width := high - low) == 0:
            continue
        if row_bytes == size or width > piece_bytes:
            for row in range(tensor.start, tensor.stop, row_bytes):
                yield from requests_of(ByteRange(file.key, row + low, row + high), piece_bytes)
            continue
        reach = row_bytes * max(1, piece_bytes // max(width, min(row_bytes, ALIGNMENT)))
        for row in range(tensor.start, tensor.stop, reach):
            yield row + low, min(row + reach, tensor.stop) - row_bytes + high, width, row_bytes
