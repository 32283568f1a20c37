"""Compression of a whole file, as a stream."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from raydlio.formats.common.reading import ChunkStream, SourceFile, parsing
from raydlio.formats.noise import CHUNK_BYTES, Sink
from raydlio.storage.base import Chunk, Source

MAGIC_BYTES = 12
_ZSTD_WINDOW_LOG = 31  # Text corpora are often packed with `zstd --long=31`.
_MAGIC = {
    b"\x1f\x8b\x08": "gzip",
    b"\xfd7zXZ\x00": "xz",
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # A skippable frame, which pzstd writes first.
}


def compressed(chunks: Iterable[Chunk], method: str, level: int) -> Iterator[Chunk]:
    codec: Any
    if method == "none":
        yield from chunks
        return
    if method == "zip":
        yield from deflated_zip({"data": chunks}, level)
        return
    if method == "gzip":
        codec = zlib.compressobj(level, wbits=31)
    elif method == "zstd":
        from backports import zstd

        flags = {
            zstd.CompressionParameter.compression_level: level,
            zstd.CompressionParameter.checksum_flag: 1,
        }
        codec = zstd.ZstdCompressor(options={int(key): value for key, value in flags.items()})
    elif method == "bz2":
        import bz2

        codec = bz2.BZ2Compressor(max(1, level))
    else:
        import lzma

        codec = lzma.LZMACompressor(preset=level)
    yield from filter(None, map(codec.compress, chunks))
    yield codec.flush()


def deflated_zip(members: Mapping[str, Iterable[Chunk]], level: int) -> Iterator[Chunk]:
    import zipfile

    sink = Sink()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        for name, chunks in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(chunk)
                    yield from sink.drain()
    yield from sink.drain()


def method_of(head: bytes) -> str | None:
    """Files are known by their content, since DLIO gives compressed ones no other ending."""
    if head[:3] == b"BZh" and head[4:10] == b"1AY&SY":
        return "bz2"
    return next((method for magic, method in _MAGIC.items() if head.startswith(magic)), None)


def sniffed(chunks: Iterator[Chunk]) -> tuple[bytes, Iterator[Chunk]]:
    """The first few bytes, and an iterator that still yields all the chunks."""
    before = b""
    for chunk in chunks:
        if len(before) + len(chunk) >= MAGIC_BYTES:
            head = before + chunk[: MAGIC_BYTES - len(before)]
            return head, chain((before, chunk) if before else (chunk,), chunks)
        before += chunk
    return before, iter((before,) if before else ())


def decompressed(source: Source, chunks: Iterable[Chunk], method: str) -> Iterator[Chunk]:
    """Always checks the stream's checksum and its end."""
    import bz2
    import gzip
    import lzma
    import zipfile

    with parsing(source, method):
        if method == "zip":  # Its directory comes last, so it cannot be read as a stream.
            head = bytes(next(iter(chunks)))
            archive = zipfile.ZipFile(SourceFile(source, head, source.lane.request_bytes))
            file: Any = archive.open(max(archive.infolist(), key=lambda info: info.file_size))
        elif method == "zstd":
            from backports import zstd

            limit: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
            file = zstd.open(ChunkStream(chunks), options=limit)
        else:
            file = {"gzip": gzip, "bz2": bz2, "xz": lzma}[method].open(ChunkStream(chunks))
        with file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
