"""A ZIP of NumPy arrays: the interleaved samples in `x`, and their labels in `y`."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain

from zlib_ng import zlib_ng

from raydlio.formats.arrays import zips
from raydlio.formats.arrays.npy import (
    array_header,
    header_bytes,
    parse_header,
    samples_array,
    samples_in,
)
from raydlio.formats.base import Format, Shape, cut_short, too_few
from raydlio.formats.common.compression import deflated_zip
from raydlio.formats.common.reading import SourceFile, parsing, peek, skim
from raydlio.formats.common.writing import gathered
from raydlio.formats.noise import CHUNK_BYTES, Noise
from raydlio.storage.base import Chunk, Source

_MAX_ARRAYS = 64  # Only this many of the largest have their shapes read.


class Npz(Format):
    compressions = ("zip", "gzip")  # Both mean deflate, as in np.savez_compressed.

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        header, data_bytes = samples_array(self.dataset, shape)
        if self.dataset.compression != "none":
            x: Iterator[Chunk] = chain((header,), noise.chunks(data_bytes))
            members = {"x.npy": x, "y.npy": iter((self._labels(),))}
            return gathered(deflated_zip(members, self.dataset.compression_level))
        samples = zips.noise_member(b"x.npy", header, data_bytes, noise)
        return gathered(zips.stored_zip([samples, zips.plain_member(b"y.npy", self._labels())]))

    def file_bytes(self, shape: Shape) -> int | None:
        if self.dataset.compression != "none":
            return None
        header, data_bytes = samples_array(self.dataset, shape)
        samples = self.dataset.num_samples_per_file
        labels_bytes = len(array_header("<i8", (samples,))) + 8 * samples
        sizes = {b"x.npy": len(header) + data_bytes, b"y.npy": labels_bytes}
        return zips.stored_zip_bytes(sizes)

    def count_samples(self, source: Source) -> int:
        return self._count(source, peek(source))

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        if self.verify:
            head = self._verified(source)
        else:
            head, tail, size = skim(source.skimmed())
            if not (head.startswith(b"PK\3\4") and zips.ends_whole(tail, size)):
                # It may yet be whole, and end in a comment.
                with _archive(source, SourceFile(source, head)):
                    pass
        if total > 1 and (found := self._count(source, head)) < total:
            raise too_few(source, found, total)
        yield count

    def _labels(self) -> bytes:
        samples = self.dataset.num_samples_per_file
        return array_header("<i8", (samples,)) + bytes(8 * samples)

    def _verified(self, source: Source) -> bytes:
        head = peek(source)
        file = SourceFile(source, head, source.lane.request_bytes)
        with _archive(source, file) as archive:
            for info in archive.infolist():
                with archive.open(info) as member:
                    if info.compress_type == zipfile.ZIP_STORED:
                        _check_stored(file, info)
                    else:
                        while member.read(CHUNK_BYTES):  # zipfile checks the CRC at the end.
                            pass
        return head

    def _count(self, source: Source, head: bytes) -> int:
        if self.dataset.num_samples_per_file == 1:
            return 1
        start = _start_of_x(head)
        length = header_bytes(start)
        expected, found = self.dataset.num_samples_per_file, None
        if length is not None and length <= len(start):
            found = samples_in(self.dataset, parse_header(source, start).shape)
            if found == expected:
                return found
        with _archive(source, SourceFile(source, head)) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            if len(members) == expected and "x.npy" not in archive.namelist():
                return expected  # An array for each sample.
            members.sort(key=lambda info: -info.file_size)
            for info in members[:_MAX_ARRAYS]:
                with archive.open(info) as member:
                    start = member.read(12)
                    start += member.read(max(0, (header_bytes(start) or 0) - 12))
                shape = parse_header(source, start).shape
                if found is None or info.filename == "x.npy":
                    found = samples_in(self.dataset, shape)
                elif shape[:1] == (expected,):
                    found = expected
                if found == expected:
                    return expected
                if info.filename == "indptr.npy" and shape == (expected + 1,):
                    return expected  # The rows of a sparse matrix, as scipy saves one.
        return found or 0


def _start_of_x(head: bytes) -> bytes:
    """The first bytes of `x`, if the file begins with it, which spares reading the directory."""
    name_at = zips.LOCAL.size
    if not head.startswith(b"x.npy", name_at):
        return b""
    _, _, _, method, *_, name_bytes, extra_bytes = zips.LOCAL.unpack_from(head)
    data = head[name_at + name_bytes + extra_bytes :]
    if method == zipfile.ZIP_DEFLATED:
        with contextlib.suppress(zlib.error):
            return zlib.decompressobj(wbits=-15).decompress(data, 512)
    return data


def _check_stored(file: SourceFile, info: zipfile.ZipInfo) -> None:
    """zipfile would copy each byte three times, and use a slower CRC."""
    file.seek(info.header_offset)
    *_, name_bytes, extra_bytes = zips.LOCAL.unpack(file.read(zips.LOCAL.size))
    start, crc = file.tell() + name_bytes + extra_bytes, 0
    for view in file.views(start, start + info.file_size):
        crc = zlib_ng.crc32(view, crc)
    if crc != info.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {info.filename!r}")


@contextlib.contextmanager
def _archive(source: Source, file: SourceFile) -> Iterator[zipfile.ZipFile]:
    with parsing(source, "npz", file):
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            archive = None
        if archive is None or not archive.infolist() or bytes(file.head[:4]) != b"PK\3\4":
            raise file.failure or cut_short(source, source.size, "is not a whole ZIP of arrays")
        with archive:
            yield archive
