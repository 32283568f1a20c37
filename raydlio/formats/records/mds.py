"""The shards of Mosaic's `streaming` library."""

from __future__ import annotations

import json
import re
import struct

from raydlio.formats.base import cut_short, too_few
from raydlio.formats.common.reading import SourceFile
from raydlio.formats.records.offset_table import WORD_BYTES, Layout, OffsetTableFormat, read_table
from raydlio.storage.base import Source

_PACKED_ENDINGS = ("br", "bz2", "gz", "snappy", "zstd")
_PAIR = struct.Struct("<II")


class Mds(OffsetTableFormat):
    extensions = tuple(f"mds.{ending}" for ending in _PACKED_ENDINGS)
    packed_name = re.compile(rf"\.({'|'.join(_PACKED_ENDINGS)})$", re.IGNORECASE)

    def description(self, sample_bytes: int) -> bytes:
        """One column of a fixed size, so that a sample needs no header of its own."""
        method = self.dataset.compression
        config = {
            "column_encodings": [f"ndarray:uint8:{sample_bytes}"],
            "column_names": ["data"],
            "column_sizes": [sample_bytes],
            "compression": None if method == "none" else method,
            "format": "mds",
            "hashes": [],
            "size_limit": None,
            "version": 2,
        }
        return json.dumps(config).encode()

    def layout(self, source: Source, file: SourceFile, total: int) -> Layout:
        offsets = read_table(source, file, found := self.header_count(source, file))
        if found < total:
            raise too_few(source, found, total)
        return Layout(offsets)

    def sample_spans(self, source: Source, index: int, total: int) -> list[tuple[int, int]]:
        """Like the library, it reads just this sample's two offsets, each time."""
        if self.is_packed(source):  # The library would have fetched it whole.
            return [(source.size * index // total, source.size * (index + 1) // total)]
        if (table_bytes := WORD_BYTES * (total + 2)) > source.size:
            raise cut_short(source, source.size, f"has no room for a table of {total:,} samples")
        start, stop = _PAIR.unpack(source.read(WORD_BYTES * (1 + index), _PAIR.size))
        if not table_bytes <= start <= stop <= source.size:
            self.layout(source, SourceFile(source), total)  # It names the cause.
            raise source.damaged("it changed while it was read")
        return [(start, stop)]
