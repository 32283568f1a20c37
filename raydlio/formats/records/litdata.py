"""The chunks of Lightning's `litdata`. They end in `.bin`, so only their index tells of them."""

from __future__ import annotations

import re
import struct

import numpy as np

from raydlio.formats.base import cut_short, too_few
from raydlio.formats.common.reading import SourceFile
from raydlio.formats.common.streams import is_generated
from raydlio.formats.records.offset_table import WORD_BYTES, Layout, OffsetTableFormat, read_table
from raydlio.storage.base import Source

_FRAMED_MAGIC, _ARROW_MAGIC = b"LDFZ01\0\0", b"LDARW01\0"
_FRAMED_COUNT_AT = 12
_FRAMING = struct.Struct("<II")  # The samples in a frame, and the frames.
_FRAME = struct.Struct("<8xQI4x")  # Its offset and its length.


class LitData(OffsetTableFormat):
    """Three kinds of chunk give their samples no offsets in the file, and these are spread evenly
    over the bytes: rows in an Arrow file after an empty table, runs of samples in zstd frames, and
    tokens, which the loader cuts into blocks of its own.
    """

    packed_name = re.compile(r"\.zstd(:\d+)?\.bin$")

    def description(self, sample_bytes: int) -> bytes:
        return b""

    def header_count(self, source: Source, file: SourceFile) -> int:
        file.seek(_FRAMED_COUNT_AT if _is_framed(file) else 0)
        return super().header_count(source, file)

    def layout(self, source: Source, file: SourceFile, total: int) -> Layout:
        found, ending = self.header_count(source, file), b""
        if file.tell() > WORD_BYTES:
            _check_frames(source, file, found)
        else:
            offsets = read_table(source, file, found)
            if found < (total if is_generated(source) else 1):
                raise too_few(source, found, total)
            if offsets[-1] < source.size:
                ending = _ARROW_MAGIC
            elif found == total:
                return Layout(offsets)
        start = file.tell()
        return Layout(start + (source.size - start) * np.arange(total + 1) // total, ending)


def _is_framed(file: SourceFile) -> bool:
    return file.read(len(_FRAMED_MAGIC)) == _FRAMED_MAGIC


def _check_frames(source: Source, file: SourceFile, samples: int) -> None:
    _, frames = _FRAMING.unpack(file.read(_FRAMING.size).ljust(_FRAMING.size, b"\0"))
    last = file.tell() + WORD_BYTES * (samples + 1) + _FRAME.size * (frames - 1)
    if not frames or last + _FRAME.size > source.size:
        raise cut_short(source, source.size, f"has no room for a table of {frames:,} frames")
    file.seek(last)
    if (stop := sum(_FRAME.unpack(file.read(_FRAME.size)))) > source.size:
        raise cut_short(source, source.size, f"its table promises {stop:,} bytes")
