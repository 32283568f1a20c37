"""Uncompressed Parquet files of random numbers, written page by page without an encoder."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from raydlio.formats.noise import CHUNK_BYTES, Noise, varint
from raydlio.formats.tables import parquet_thrift as thrift
from raydlio.formats.tables.parquet_pages import (
    CRC_BYTES,
    PLAIN,
    RLE,
    RLE_DICTIONARY,
    Column,
    Page,
    pages,
    statistics,
)
from raydlio.formats.tables.parquet_thrift import Blank, Value, binary, i32, i64, list_of, struct
from raydlio.storage.base import Chunk

_MAGIC = b"PAR1"
_OPTIONAL, _REPEATED = 1, 2
_TYPES = {"float16": 7, "float32": 4, "float64": 5, "int64": 2, "uint64": 2}  # The rest are 1.
_CONVERTED = {"uint8": 11, "uint16": 12, "uint32": 13, "uint64": 14, "int8": 15, "int16": 16}
_CONVERTED_LIST = 3


def numbers_file(
    columns: tuple[Column, ...], group_rows: Sequence[int], schema: Any, noise: Noise
) -> Iterator[Chunk]:
    """`schema` is the columns' in Arrow, which alone can say that a list has a fixed size."""
    groups = [_row_group(columns, rows) for rows in group_rows]
    yield _MAGIC
    for group in groups:
        for block in group.blocks:
            yield block.filled(noise)
    footer_bytes = 0
    for part in _footer(columns, groups, schema):
        footer_bytes += len(part)
        yield part
    yield footer_bytes.to_bytes(4, "little") + _MAGIC


class _Block:
    """Adjacent pages that are made in one buffer."""

    def __init__(self, held: Sequence[Page]) -> None:
        *starts, self._size_bytes = accumulate((page.size_bytes for page in held), initial=0)
        self._pages = list(zip(starts, held, strict=True))
        crcs_at = [start + page.crc_at for start, page in self._pages]
        self._crcs_at = np.add.outer(crcs_at, np.arange(CRC_BYTES))

    def filled(self, noise: Noise) -> memoryview:
        view = noise.take(self._size_bytes)
        content, crcs = np.frombuffer(view, np.uint8), []
        for start, page in self._pages:
            values_at, stop = start + len(page.head), start + page.size_bytes
            view[start:values_at] = page.head
            if page.make_valid:
                page.make_valid(content[values_at:stop])
            crcs.append(zlib_ng.crc32(view[start + page.header_bytes : stop]))
        content[self._crcs_at] = thrift.integers(np.array(crcs, "u4").view("i4"), CRC_BYTES)
        return view


class _RowGroup:
    """What all row groups of these columns and rows have in common."""

    def __init__(self, columns: Sequence[Column], rows: int) -> None:
        self.rows = rows
        kinds = {column._replace(name="") for column in columns}
        known = {kind: pages(kind, rows) for kind in kinds}
        self._chunks = [(column, known[column._replace(name="")]) for column in columns]
        self.blocks: list[_Block] = []
        held: list[Page] = []
        self.size_bytes = held_from = 0
        for page in (page for _, chunk in self._chunks for page in chunk):
            if self.size_bytes - held_from >= CHUNK_BYTES:
                self.blocks.append(_Block(held))
                held, held_from = [], self.size_bytes
            held.append(page)
            self.size_bytes += page.size_bytes
        self.blocks.append(_Block(held))
        self._stencils: dict[int, tuple[Any, Any, Any]] = {}

    def metadata(self, start: int) -> memoryview:
        """The footer's entry for such a row group at this offset."""
        width = len(varint(2 * (start + self.size_bytes)))
        if width not in self._stencils:
            content, blanks_at, offsets = thrift.stencil(self._described(width))
            places = np.add.outer(blanks_at, np.arange(width))
            self._stencils[width] = np.frombuffer(content, np.uint8), places, np.array(offsets)
        blank, places, within = self._stencils[width]
        entry = blank.copy()
        entry[places] = thrift.integers(within + start, width)
        return memoryview(entry)

    def _described(self, offset_bytes: int) -> Value:
        chunks, at = [], 0
        for column, chunk in self._chunks:
            dictionary, data = (Blank(offset_bytes, at + skip) for skip in (0, chunk[0].size_bytes))
            chunks.append(_column_chunk(column, chunk, self.rows, dictionary, data))
            at += sum(page.size_bytes for page in chunk)
        size, start = i64(self.size_bytes), i64(Blank(offset_bytes))
        return struct({1: list_of(*chunks), 2: size, 3: i64(self.rows), 5: start, 6: size})


_row_group = lru_cache(maxsize=8)(_RowGroup)


def _column_chunk(
    column: Column, chunk: Sequence[Page], rows: int, dictionary_at: Blank, data_at: Blank
) -> Value:
    values, size = rows * column.row_values, i64(sum(page.size_bytes for page in chunk))
    path = (column.name, "list", "element") if column.list_size else (column.name,)
    counts = Counter((page.kind, page.encoding) for page in chunk).items()
    repetitions = [rows, values - rows] if column.list_size else []
    definitions = [0, 0, 0, values] if column.list_size else [0, values]
    histograms = {2: repetitions, 3: definitions}
    metadata = {
        1: i32(_TYPES.get(column.dtype, 1)),
        2: list_of(*map(i32, (PLAIN, RLE, RLE_DICTIONARY))),
        3: list_of(*map(binary, path)),
        4: i32(0),  # Not compressed.
        5: i64(values),
        6: size,
        7: size,
        9: i64(data_at),
        11: i64(dictionary_at),
        **({} if column.list_size else {12: statistics(column)}),
        13: list_of(*(struct({1: i32(k), 2: i32(e), 3: i32(n)}) for (k, e), n in counts)),
        16: struct({at: list_of(*map(i64, each)) for at, each in histograms.items() if each}),
    }
    return struct({2: i64(0), 3: struct(metadata)})


def _footer(columns: Sequence[Column], groups: Sequence[_RowGroup], schema: Any) -> Iterator[Chunk]:
    root = struct({4: binary("schema"), 5: i32(len(columns))})
    in_arrow = base64.b64encode(schema.serialize())
    listed = list_of(length=len(groups))
    fields = {
        1: i32(2),
        2: list_of(root, *(element for column in columns for element in _elements(column))),
        3: i64(sum(group.rows for group in groups)),
        4: listed._replace(parts=[*listed.parts, Blank(0)]),
        5: list_of(struct({1: binary("ARROW:schema"), 2: binary(in_arrow)})),
        6: binary("raydlio version 1 (build numbers)"),  # In the form that parquet-java parses.
        7: list_of(*[struct({1: struct({})})] * len(columns)),  # Each is ordered as its type is.
    }
    content, (groups_at,), _ = thrift.stencil(struct(fields))
    yield content[:groups_at]
    start = len(_MAGIC)
    for group in groups:
        yield group.metadata(start)
        start += group.size_bytes
    yield content[groups_at:]


def _elements(column: Column) -> Iterator[Value]:
    """A column's part of the schema. A list has two groups around its values."""
    if column.list_size:
        as_list = {6: i32(_CONVERTED_LIST), 10: struct({3: struct({})})}
        yield struct({3: i32(_OPTIONAL), 4: binary(column.name), 5: i32(1)} | as_list)
        yield struct({3: i32(_REPEATED), 4: binary("list"), 5: i32(1)})
    name, kind = "element" if column.list_size else column.name, np.dtype(column.dtype)
    fields = {1: i32(_TYPES.get(column.dtype, 1)), 3: i32(_OPTIONAL), 4: binary(name)}
    if column.dtype == "float16":
        fields |= {2: i32(kind.itemsize), 10: struct({15: struct({})})}
    elif column.dtype in _CONVERTED:
        integer = struct({1: thrift.byte(8 * kind.itemsize), 2: thrift.boolean(kind.kind == "i")})
        fields |= {6: i32(_CONVERTED[column.dtype]), 10: struct({10: integer})}
    yield struct(dict(sorted(fields.items())))
