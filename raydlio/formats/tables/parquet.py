"""Parquet: a row is a sample. Row groups are located by the footer and read as raw bytes.

Generated files have random columns. pyarrow encodes those that are compressed or not all numbers.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raydlio.config.schema import ParquetColumn
from raydlio.errors import DatasetError
from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.reading import Cache, SourceFile, parsing, read_span
from raydlio.formats.noise import Noise, Sink, gathered
from raydlio.formats.tables.parquet_numbers import numbers_file
from raydlio.formats.tables.parquet_pages import BATCH_VALUES, Column
from raydlio.storage.base import Chunk, Source
from raydlio.units import GIB, KIB, MIB

if TYPE_CHECKING:
    from raydlio.config.schema import Dataset
    from raydlio.config.workload import Workload

_MAGIC = b"PAR1"
_FOOTER_GUESS_BYTES = 16 * KIB
_METADATA_GAP_BYTES = 4 * KIB  # Some writers put metadata between row groups.
_COALESCED_GROUPS = 8  # DLIO's default.
# pyarrow's scanner, which Hugging Face's datasets uses.
_SCANNER_FOOTER_BYTES = 64 * KIB
_SCANNER_GAP_BYTES = 8 * KIB
_SCANNER_RANGE_BYTES = 32 * MIB

Groups = NDArray[np.int64]
"""Four rows, with a column for each row group: its first row and the row after its last, and
the offsets at which its chosen columns start and stop."""

_NUMBERS = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_NUMBERS |= {"float16", "float32", "float64"}
_LARGEST_ROW_BYTES = GIB  # Of one column. A page holds whole rows, and under 2 GiB.


class Parquet(Format):
    extensions = ("pq", "parq")
    compressions = ("gzip", "snappy", "lz4", "zstd")

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        options, layout = workload.storage.storage_options, self.dataset.parquet
        self._chosen = options.columns
        self._coalesced = options.coalesce_rgs or _COALESCED_GROUPS
        group_rows = min(layout.row_group_size, layout.generation_batch_size or 1 << 62)
        self.samples_per_task = group_rows * self._coalesced
        self._scans = workload.reader.data_loader == "huggingface"
        self._footers: Cache[Groups] = Cache()

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        return parquet_file(self.dataset, shape, noise)

    def encodings(self, shape: Shape, noise: Noise) -> Iterator[Iterator[Chunk]]:
        yield self.encode(shape, noise)
        yield encoded_by_pyarrow(self.dataset, shape, Noise(*noise.seed))  # As 0.1 wrote all.

    def count_samples(self, source: Source) -> int:
        return int(self._groups(source)[1].max(initial=0))

    def block_starts(self, source: Source, fresh: bool) -> Sequence[int]:
        if fresh:
            self._footers.discard(source.uri)
        return array("q", self._groups(source)[0].tobytes())

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        if self._scans:  # It keeps no footer.
            self._footers.discard(source.uri)
        groups = self._groups(source)
        if (rows := int(groups[1].max(initial=0))) < total:
            raise too_few(source, rows, total)
        low = int(groups[1].searchsorted(first, "right"))
        high = int(groups[0].searchsorted(first + count))
        wanted = _clipped(groups[:, low:high], first, first + count)
        if self.verify:
            self._decode(source, range(low, high))
            yield count
            return
        # Reading across unchosen columns to save a request would change what the storage serves.
        gaps = wanted[2, 1:] - wanted[3, :-1]
        if self._scans:
            apart = _scanner_breaks(wanted, (gaps < 0) | (gaps > _SCANNER_GAP_BYTES))
        else:
            apart = (gaps < 0) | (gaps > (0 if self._chosen else _METADATA_GAP_BYTES))
            apart[self._coalesced - 1 :: self._coalesced] = True
        for begin, end in pairwise((0, *(np.flatnonzero(apart) + 1), high - low)):
            yield from _read_run(source, wanted[:, begin:end])

    def _groups(self, source: Source) -> Groups:
        return self._footers.get(source.uri, lambda: self._locate(source))

    def _locate(self, source: Source) -> Groups:
        with parsing(source, "parquet"):
            footer = _footer(source, _SCANNER_FOOTER_BYTES if self._scans else _FOOTER_GUESS_BYTES)
            metadata = pq.read_metadata(pa.BufferReader(footer))
            leaves = self._leaves(source, metadata)
            groups: list[tuple[int, int, int, int]] = []
            row = 0
            for index in range(metadata.num_row_groups):
                group = metadata.row_group(index)
                spans = [_span(group.column(leaf)) for leaf in (leaves[0], leaves[-1])]
                start, stop = min(spans)[0], max(spans)[1]
                if not group.num_rows:
                    start = stop = groups[-1][3] if groups else len(_MAGIC)
                if not 0 < start <= stop <= source.size - len(footer) or group.num_rows < 0:
                    raise cut_short(source, source.size, f"row group {index} lies outside the data")
                groups.append((row, row := row + group.num_rows, start, stop))
        return np.array(groups, np.int64).reshape(-1, 4).T.copy()

    def _leaves(self, source: Source, metadata: Any) -> list[int]:
        """The positions of the chosen columns' chunks. A nested column can have several."""
        if not self._chosen:
            return list(range(metadata.num_columns))
        fields = list(metadata.schema.to_arrow_schema())
        owners = [at for at, field in enumerate(fields) for _ in range(_leaf_count(field.type))]
        known: dict[int | str, int] = {field.name: at for at, field in enumerate(fields)}
        known |= {at: at for at in range(len(fields))}
        for column in self._chosen:
            if column not in known:
                names = ", ".join(field.name for field in fields[:20])
                raise DatasetError(
                    f"{source.uri}: has no column {column!r}",
                    f"Its {len(fields)} columns begin with {names}. Choose among them, by name or "
                    "by position from 0, with storage.storage_options.columns.",
                )
        chosen = {known[column] for column in self._chosen}
        return [leaf for leaf, owner in enumerate(owners) if owner in chosen]

    def _decode(self, source: Source, groups: range) -> None:
        """pyarrow checks a page's checksum only as it decodes the page."""
        file = SourceFile(source)
        with parsing(source, "parquet", file):
            reader = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            leaves = self._leaves(source, reader.metadata)
            names = [reader.schema.column(leaf).path for leaf in leaves] if self._chosen else None
            for group in groups:
                reader.read_row_group(group, names, use_threads=False)


def _scanner_breaks(groups: Groups, apart: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Also split between two row groups where a joint read would pass the scanner's limit."""
    start = groups[2, 0]
    for before, (next_start, next_stop) in enumerate(groups[2:, 1:].T.tolist()):
        if apart[before] or next_stop - start > _SCANNER_RANGE_BYTES:
            apart[before], start = True, next_start
    return apart


def _footer(source: Source, guess_bytes: int) -> bytes:
    size = source.size
    guess = min(size, guess_bytes)
    tail = bytes(source.read(size - guess, guess)) if size else b""
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or length + len(_MAGIC) > size:
        raise cut_short(source, size, "does not end in a parquet footer")
    if length > guess:
        tail = bytes(source.read(size - length, length - guess)) + tail
    return tail[-length:]


def _span(chunk: Any) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(at).type) for at in range(kind.num_fields)) or 1


def _clipped(groups: Groups, first: int, stop: int) -> Groups:
    """Readers that share a row group each take their rows' share of its bytes, so none twice."""
    clipped = groups.copy()
    for side, edge, row in ((0, 0, first), (1, -1, stop)):
        first_row, stop_row, start_at, stop_at = groups[:, edge].tolist()
        share = (stop_at - start_at) * (row - first_row) // (stop_row - first_row)
        clipped[side, edge], clipped[side + 2, edge] = row, start_at + share
    return clipped


def _read_run(source: Source, groups: Groups) -> Iterator[int]:
    rows = [0, *(groups[1] - groups[0, 0]).tolist()]
    start, stops = int(groups[2, 0]), groups[3]
    return read_span(
        source, start, int(stops[-1]), lambda at: rows[stops.searchsorted(at, "right")]
    )


def parquet_file(dataset: Dataset, shape: Shape, noise: Noise) -> Iterator[Chunk]:
    columns = _number_columns(dataset, shape)
    if not columns or dataset.compression != "none":
        return encoded_by_pyarrow(dataset, shape, noise)
    group_rows = dataset.parquet.row_group_size
    groups = [rows for batch in _batches(dataset) for rows in _parts(batch, group_rows)]
    schema = pa.schema((column.name, _arrow_type(column)) for column in columns)
    return gathered(numbers_file(columns, groups, schema, noise))


def encoded_by_pyarrow(dataset: Dataset, shape: Shape, noise: Noise) -> Iterator[Chunk]:
    options = dataset.parquet

    def table(rows: int) -> Any:
        if not options.columns:
            return pa.table({"data": _lists("uint8", math.prod(shape), rows, noise)})
        arrays = [_column(column, rows, noise) for column in options.columns]
        return pa.table(arrays, [column.name for column in options.columns])

    has_levels = dataset.compression in ("gzip", "zstd")
    sink, schema = Sink(), table(0).schema
    with pq.ParquetWriter(
        sink,
        schema,
        compression=dataset.compression,
        compression_level=max(1, dataset.compression_level) if has_levels else None,
        write_page_checksum=True,
        # On lists of random numbers, pyarrow's defaults for these two cost most of the time.
        write_statistics=[field.name for field in schema if not pa.types.is_nested(field.type)],
        write_batch_size=BATCH_VALUES,
    ) as writer:
        for rows in _batches(dataset):
            writer.write_table(table(rows), options.row_group_size)
            yield from gathered(sink.drain())
    yield from gathered(sink.drain())


def _batches(dataset: Dataset) -> list[int]:
    options = dataset.parquet
    batch_rows = options.generation_batch_size or options.row_group_size
    return _parts(dataset.num_samples_per_file, batch_rows)


def _parts(rows: int, most: int) -> list[int]:
    return [min(most, rows - done) for done in range(0, rows, most)]


def _number_columns(dataset: Dataset, shape: Shape) -> tuple[Column, ...]:
    """All the columns, or none if one of them needs pyarrow."""
    given = dataset.parquet.columns
    if any(column.dtype in ("string", "binary", "bool") for column in given):
        return ()
    columns = tuple(map(_as_numbers, given)) or (Column("data", "uint8", math.prod(shape)),)
    fit = all(column.row_values * column.stored_bytes <= _LARGEST_ROW_BYTES for column in columns)
    return columns if fit and all(shape) else ()


def _as_numbers(column: ParquetColumn) -> Column:
    if column.dtype not in _NUMBERS:
        return Column(column.name, "float32", column.size)
    return Column(column.name, column.dtype, column.size if column.size > 1 else 0)


def _arrow_type(column: Column) -> Any:
    kind = pa.from_numpy_dtype(np.dtype(column.dtype))
    return pa.list_(kind, column.list_size) if column.list_size else kind


def _column(column: ParquetColumn, rows: int, noise: Noise) -> Any:
    if column.dtype == "string":
        import pyarrow.compute as pc

        digits = _numbers("uint64", rows, noise).cast(pa.string())
        return pc.binary_join_element_wise("s", digits, "_")
    if column.dtype == "binary":
        content = [None, pa.py_buffer(noise.take(rows * column.size))]
        return pa.Array.from_buffers(pa.binary(column.size), rows, content).cast(pa.binary())
    if column.dtype == "bool":
        return pa.Array.from_buffers(pa.bool_(), rows, [None, pa.py_buffer(noise.take(rows))])
    _, dtype, list_size = _as_numbers(column)
    return _lists(dtype, list_size, rows, noise) if list_size else _numbers(dtype, rows, noise)


def _lists(dtype: str, size: int, rows: int, noise: Noise) -> Any:
    return pa.FixedSizeListArray.from_arrays(_numbers(dtype, rows * size, noise), size)


def _numbers(dtype: str, count: int, noise: Noise) -> Any:
    content = pa.py_buffer(noise.take(count * np.dtype(dtype).itemsize))
    return pa.Array.from_buffers(pa.from_numpy_dtype(np.dtype(dtype)), count, [None, content])
