"""Comma-separated values, with a sample in each row. Generated files have no header."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydlio.formats.base import Count, Shape, too_few
from raydlio.formats.common.compression import compressed, sniffed
from raydlio.formats.common.shapes import mean_shape
from raydlio.formats.common.streams import FileContent, Mark, StreamFormat, is_generated, utf8_start
from raydlio.formats.noise import CHUNK_BYTES, Noise
from raydlio.formats.tables.csv_rows import COMMA, LF, Rows
from raydlio.storage.base import Chunk, Source

_VALUES_PER_CHUNK = 1 << 17


class Csv(StreamFormat):
    extensions = (
        "tsv",
        *(f"{a}.{b}" for a in ("csv", "tsv") for b in ("gz", "bz2", "xz", "zip", "zst")),
    )
    compressions = ("gzip", "bz2", "xz", "zip")
    has_lines = True

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        text = self._text(math.prod(shape), noise)
        return compressed(text, self.dataset.compression, self.dataset.compression_level)

    def count_samples(self, source: Source) -> int:
        return 1 if self.dataset.has_one_sample_a_file else super().count_samples(source)

    def estimate_samples(self, source: Source) -> Count:
        if self.dataset.has_one_sample_a_file or is_generated(source):
            return Count(self.count_samples(source), exact=True)
        return super().estimate_samples(source)

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        if not (self.dataset.has_one_sample_a_file or is_generated(source)):
            yield from super().read(source, first, count, total)
        elif (rows := super().count_samples(source)) < total:
            raise too_few(source, rows, total)
        else:
            yield count

    def walk(self, source: Source, counting: bool) -> Iterator[Mark]:
        content = FileContent(source, source.chunks())
        head, chunks = sniffed(content.chunks)
        rows = Rows(
            may_have_header=not (self.dataset.has_one_sample_a_file or is_generated(source))
        )
        offset = skip_bytes = utf8_start(source, head, "Save the file as UTF-8.")
        for chunk in chunks:
            for at in range(skip_bytes, len(chunk), CHUNK_BYTES):
                rows.scan(text := memoryview(chunk)[at : at + CHUNK_BYTES])
                yield rows.count, content.file_offset(offset := offset + len(text))
            skip_bytes = max(0, skip_bytes - len(chunk))
        if rows.is_quoted:
            raise source.damaged(f"a quote in row {rows.ended + 1:,} is never closed")
        if rows.open_bytes:
            # People's files may lack the last line end, but generated ones never do.
            looks_generated = not self.dataset.read_only and (
                self.dataset.record_length_bytes_stdev
                or rows.first_commas + 1 == math.prod(mean_shape(self.dataset))
            )
            if looks_generated or not rows.ended or rows.open_commas < rows.first_commas:
                cause = "" if rows.ended else ": it has no LF or CRLF"
                raise source.damaged(f"ends inside line {rows.ended + 1:,}{cause}")
            yield rows.count + 1, source.size

    def _text(self, row_values: int, noise: Noise) -> Iterator[Chunk]:
        dtype = np.dtype(self.dataset.record_element_type)
        values = row_values * self.dataset.num_samples_per_file
        for done in range(0, values, _VALUES_PER_CHUNK):
            cells = _cells(dtype, min(_VALUES_PER_CHUNK, values - done), noise)
            grid = cells.view(np.uint8).reshape(len(cells), -1)
            grid[(row_values - 1 - done) % row_values :: row_values, -1] = LF
            yield cells.tobytes().translate(None, b"\0")


def _cells(dtype: np.dtype[Any], count: int, noise: Noise) -> NDArray[Any]:
    """Random values as text of one width, each padded with NULs and ended by a comma."""
    if dtype.kind == "f":
        return _as_cells((np.frombuffer(noise.take(8 * count), np.uint64) / 2**64).astype(dtype))
    bits = noise.take(count * dtype.itemsize)
    if dtype.itemsize > 2:
        return _as_cells(np.frombuffer(bits, dtype))
    return _all_cells(dtype).take(np.frombuffer(bits, f"u{dtype.itemsize}"))


@functools.cache
def _all_cells(dtype: np.dtype[Any]) -> NDArray[Any]:
    bits = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return _as_cells(bits & 1 if dtype.kind == "b" else bits.view(dtype))


def _as_cells(values: NDArray[Any]) -> NDArray[Any]:
    text = values.astype("S")
    width = int(np.strings.str_len(text).max()) + 1
    cells = text.astype(f"S{width}")
    cells.view(np.uint8)[width - 1 :: width] = COMMA
    return cells
