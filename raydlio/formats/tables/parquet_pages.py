"""The pages of a column of random numbers, with the encodings and sizes that pyarrow gives them.

Encoded, random numbers are random bytes. So a page is a fixed head and then noise, and no value
has to be hashed, counted or packed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.formats.noise import varint
from raydlio.formats.tables import parquet_thrift as thrift
from raydlio.formats.tables.parquet_thrift import Blank, Value, binary, boolean, i32, i64, struct
from raydlio.units import MIB

CRC_BYTES = 5
PLAIN, RLE, RLE_DICTIONARY = 0, 3, 8
DATA_PAGE, DICTIONARY_PAGE = 0, 2
# pyarrow's limits. It looks at the dictionary's size after each batch of values.
_PAGE_BYTES = _DICTIONARY_BYTES = MIB
_PAGE_ROWS = 20_000
BATCH_VALUES = 1 << 16

Bytes = NDArray[np.uint8]


class Column(NamedTuple):
    name: str
    dtype: str
    list_size: int
    """0 for one bare value in each row."""

    @property
    def row_values(self) -> int:
        return self.list_size or 1

    @property
    def stored_bytes(self) -> int:
        """Of a value. Parquet has no integers of under 32 bits."""
        kind = np.dtype(self.dtype)
        return kind.itemsize if kind.kind == "f" else max(4, kind.itemsize)


class Page(NamedTuple):
    kind: int
    encoding: int
    head: bytes
    """The header, and then what precedes the values."""
    crc_at: int
    header_bytes: int
    size_bytes: int
    make_valid: Callable[[Bytes], object] | None
    """Changes the noise after the head in place, where not all bytes would do."""


def pages(column: Column, rows: int) -> list[Page]:
    """Rows go into a dictionary until that is full, and the others are stored plainly."""
    coded_rows = _dictionary_rows(column, rows)
    entries = _distinct(column, coded_rows * column.row_values)
    is_narrow = np.dtype(column.dtype).itemsize < column.stored_bytes
    dictionary = _page(
        DICTIONARY_PAGE,
        PLAIN,
        {7: struct({1: i32(entries), 2: i32(PLAIN)})},
        b"",
        entries * column.stored_bytes,
        partial(_spread, np.dtype(column.dtype), np.arange(entries)) if is_narrow else None,
    )
    width = max(1, (entries - 1).bit_length())
    coded = _cut(coded_rows, width * column.row_values, partial(_index_page, column, entries))
    row_bits = 8 * column.stored_bytes * column.row_values
    return [dictionary, *coded, *_cut(rows - coded_rows, row_bits, partial(_plain_page, column))]


def statistics(column: Column) -> Value:
    """The type's own limits, which bound any values, and are marked as not exact."""
    kind = np.dtype(column.dtype)
    limits = (np.inf, -np.inf) if kind.kind == "f" else (np.iinfo(kind).max, np.iinfo(kind).min)
    stored = f"<{kind.kind}{column.stored_bytes}"
    high, low = (binary(np.array(limit, stored).tobytes()) for limit in limits)
    for_old_readers = {} if kind.kind == "u" else {1: high, 2: low}
    inexact = {7: boolean(False), 8: boolean(False)}
    return struct(for_old_readers | {3: i64(0), 5: high, 6: low} | inexact)


def _distinct(column: Column, values: int) -> int:
    """How many of so many random values are expected to differ."""
    possible = 256.0 ** np.dtype(column.dtype).itemsize
    return round(-possible * math.expm1(values * math.log1p(-1 / possible)))


def _dictionary_rows(column: Column, rows: int) -> int:
    if np.dtype(column.dtype).itemsize <= 2:  # All possible values fit.
        return rows
    coded_rows = 0
    while _distinct(column, coded_rows * column.row_values) * column.stored_bytes < (
        _DICTIONARY_BYTES
    ):
        coded_rows += min(_PAGE_ROWS, -(-BATCH_VALUES // column.row_values))
    return min(rows, coded_rows)


def _cut(rows: int, row_bits: int, page: Callable[[int], Page]) -> list[Page]:
    page_rows = min(_PAGE_ROWS, -(-8 * _PAGE_BYTES // row_bits))
    whole, rest = divmod(rows, page_rows)
    return ([page(page_rows)] * whole if whole else []) + ([page(rest)] if rest else [])


def _plain_page(column: Column, rows: int) -> Page:
    size_bytes = rows * column.row_values * column.stored_bytes
    return _data_page(column, rows, PLAIN, b"", size_bytes, None)


def _index_page(column: Column, entries: int, rows: int) -> Page:
    """Random positions in the dictionary, as one bit-packed run."""
    width, eights = max(1, (entries - 1).bit_length()), -(-rows * column.row_values // 8)
    run = bytes([width]) + varint(eights << 1 | 1)
    within = None if entries == 1 << width else partial(_keep, _without_top_bits(width, eights))
    return _data_page(column, rows, RLE_DICTIONARY, run, eights * width, within)


def _data_page(
    column: Column,
    rows: int,
    encoding: int,
    run: bytes,
    noise_bytes: int,
    make_valid: Callable[[Bytes], object] | None,
) -> Page:
    values = rows * column.row_values
    header = {1: i32(values), 2: i32(encoding), 3: i32(RLE), 4: i32(RLE)}
    if column.list_size:
        levels = [_row_starts(rows, column.list_size), _repeated(3, values)]  # None is null.
    else:
        levels = [_repeated(1, values)]
        header[5] = statistics(column)
    start = b"".join(len(each).to_bytes(4, "little") + each for each in levels) + run
    return _page(DATA_PAGE, encoding, {5: struct(header)}, start, noise_bytes, make_valid)


def _page(
    kind: int,
    encoding: int,
    fields: dict[int, Value],
    start: bytes,
    noise_bytes: int,
    make_valid: Callable[[Bytes], object] | None,
) -> Page:
    size = i32(len(start) + noise_bytes)
    common = {1: i32(kind), 2: size, 3: size, 4: i32(Blank(CRC_BYTES))}
    header, (crc_at,), _ = thrift.stencil(struct(common | fields))
    head = header + start
    return Page(kind, encoding, head, crc_at, len(header), len(head) + noise_bytes, make_valid)


def _repeated(level: int, times: int) -> bytes:
    return varint(times << 1) + bytes([level])


def _row_starts(rows: int, list_size: int) -> bytes:
    """Repetition levels: 0 for a row's first value, and 1 for the others."""
    if list_size == 1:
        return _repeated(0, rows)
    if list_size >= 16:
        return (_repeated(0, 1) + _repeated(1, list_size - 1)) * rows
    bits = np.packbits(np.tile(np.arange(list_size) > 0, rows), bitorder="little")
    return varint(len(bits) << 1 | 1) + bits.tobytes()


@lru_cache(maxsize=64)
def _without_top_bits(width: int, eights: int) -> Bytes:
    """A mask that puts packed positions within the dictionary, whose size needs the top bit."""
    eight = np.packbits(np.tile(np.arange(width) < width - 1, 8), bitorder="little")
    return np.tile(eight, eights)


def _keep(mask: Bytes, noise: Bytes) -> None:
    noise &= mask


def _spread(dtype: np.dtype[np.integer], places: NDArray[np.integer], noise: Bytes) -> None:
    """Narrow integers that all differ, each widened to 32 bits."""
    entries = noise.view("<i4")
    entries[:] = (places * (int(entries[0]) | 1) + int(entries[-1])).astype(dtype)
