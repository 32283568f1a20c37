"""JSON lines: each line that is not blank is a sample."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Iterator

from raydlio.errors import DatasetError
from raydlio.formats.base import Shape
from raydlio.formats.common.compression import compressed, sniffed
from raydlio.formats.common.streams import FileContent, Mark, StreamFormat, utf8_start
from raydlio.formats.noise import CHUNK_BYTES, Noise, gathered
from raydlio.storage.base import Chunk, Source
from raydlio.units import MIB

MAX_LINE_BYTES = 256 * MIB
_BEFORE, _AFTER = b'{"text":"', b'"}\n'
_BLANK_LINE = re.compile(rb"\n[ \t\r]*(?=\n)")
_HINT = "Save the file as UTF-8, with one whole JSON value on each line."


class JsonLines(StreamFormat):
    extensions = (
        "ndjson",
        *(
            f"{text}.{packing}"
            for text in ("jsonl", "ndjson", "json")
            for packing in ("gz", "zst", "zstd", "bz2", "xz")
        ),
    )
    compressions = ("gzip", "zstd")
    has_lines = True

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        lines = gathered(self._lines(shape, noise))
        return compressed(lines, self.dataset.compression, self.dataset.compression_level)

    def file_bytes(self, shape: Shape) -> int | None:
        if self.dataset.compression != "none":
            return None
        line_bytes = math.prod(shape) * self.dataset.item_bytes + len(_BEFORE + _AFTER)
        return line_bytes * self.dataset.num_samples_per_file

    def walk(self, source: Source, counting: bool) -> Iterator[Mark]:
        content = FileContent(source, source.chunks())
        found = offset = 0
        for text in _whole_lines(source, content.chunks):
            offset += len(text)
            if self.verify:
                _parse(source, text, found)
            elif not found or not text.endswith(b"\n"):  # Another format, or a file cut short.
                _parse(source, text.lstrip().partition(b"\n")[0], found)
            ended = b"\n" + text + b"\n"
            found += ended.count(b"\n") - 1 - len(_BLANK_LINE.findall(ended))
            yield found, content.file_offset(offset)

    def _lines(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        text_bytes = math.prod(shape) * self.dataset.item_bytes
        for _ in range(self.dataset.num_samples_per_file):
            yield _BEFORE
            for done in range(0, text_bytes, CHUNK_BYTES):
                length = min(CHUNK_BYTES, text_bytes - done)
                yield base64.b64encode(noise.take(length * 3 // 4 + 1))[:length]
            yield _AFTER


def _whole_lines(source: Source, chunks: Iterator[Chunk]) -> Iterator[bytes]:
    """Runs of whole lines, and then the last line if it has no line end."""
    head, chunks = sniffed(chunks)
    skip_bytes = utf8_start(source, head, _HINT)
    unended = bytearray()
    for chunk in chunks:
        for at in range(skip_bytes, len(chunk), CHUNK_BYTES):
            lines, end, rest = bytes(chunk[at : at + CHUNK_BYTES]).rpartition(b"\n")
            if end:
                yield b"".join((unended, lines, end))
                unended.clear()
            unended += rest
            if len(unended) > MAX_LINE_BYTES:
                raise DatasetError(
                    f"{source.uri}: has a line of over {MAX_LINE_BYTES:,} bytes, the limit", _HINT
                )
        skip_bytes = max(0, skip_bytes - len(chunk))
    if unended:
        yield bytes(unended)


def _parse(source: Source, text: bytes, before: int) -> None:
    for number, line in enumerate(filter(bytes.strip, text.split(b"\n")), before + 1):
        try:
            value = json.loads(line.decode(), parse_int=str)
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, UnicodeDecodeError):
                cause = "it is not UTF-8"
            elif b"\r" in line.strip():
                cause = "lines end in CR alone, not in LF or CRLF"
            elif line.strip() == b"[" or line.lstrip().startswith(b"[{"):
                cause = "it begins a JSON array that spans lines"
            elif line.lstrip().startswith((b"#", b"//", b"```")):
                cause = "it is a comment or a Markdown fence"
            problem = f"{source.uri}: record {number:,} is not a whole JSON value: {cause}"
            raise DatasetError(problem, f"{_HINT} If it was cut short, copy it again.") from None
        if number == 1 and isinstance(value, list) and value and isinstance(value[0], dict):
            raise DatasetError(f"{source.uri}: is one JSON array of records, not JSON lines", _HINT)
