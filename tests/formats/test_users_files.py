"""Files that datagen did not write."""

import gzip
import io
import itertools
import random
import zipfile

import google_crc32c
import h5py
import numpy as np
import pytest
from PIL import Image

from raydlio.errors import DatasetError
from raydlio.formats.records.tfrecord import frame_header, masked


def saved(save, *args, **options):
    file = io.BytesIO()
    save(file, *args, **options)
    return file.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_with_other_names_counts_its_largest_array(local, save):
    content = saved(save, labels=np.zeros(7), images=np.zeros((7, 20, 30, 3)))
    for expected, found in [(1, 1), (7, 7), (100, 7)]:
        bench = local("npz", expected)
        bench.put(content)
        assert bench.count() == found
        assert bench.read(total=found) == [found]


def test_npz_may_end_in_a_comment(local):
    file = io.BytesIO(local("npz").encode())
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = b"made by me" * 100
    bench = local("npz")
    bench.put(file.getvalue())
    assert bench.read() == [1]


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((7, 5), ">f4", order="F"),
        np.zeros(7, "U3"),
        np.zeros(7, [(f"column{k}", "i4") for k in range(400)]),
    ],
)
def test_npy_of_any_type_is_checked_against_its_header(local, array):
    bench = local("npy", 7)
    content = bench.put(saved(np.save, array))
    assert (bench.count(), bench.read()) == (7, [7])
    bench.put(content[:-1])
    with pytest.raises(DatasetError, match="header promises"):
        bench.read()


def records(sizes):
    payloads = map(random.Random(0).randbytes, sizes)
    crc = google_crc32c.value
    return [frame_header(len(p)) + p + masked(crc(p)).to_bytes(4, "little") for p in payloads]


@pytest.mark.parametrize("index", ["none", "dlio", "beside", "stale", "junk"])
@pytest.mark.parametrize(
    "sizes", [[84, 34, 34, 84, 184], [0, 5000, 1, 9000, 0], [10] * 40 + [20] * 40, [0x088B1F, 3]]
)
def test_tfrecords_of_varying_size_are_read_by_range(local, fetches, sizes, index):
    frames = records(sizes)
    offsets = [0, *itertools.accumulate(map(len, frames))]
    bench = local("tfrecord", len(sizes))
    content = bench.put(b"".join(frames))
    lines = "".join(f"{at} {len(frame)}\r\n" for at, frame in zip(offsets, frames, strict=False))
    key = f"{bench.key}.idx" if index == "beside" else f"index/{bench.key}.idx"
    if index != "none":
        bench.storage.write(key, [{"stale": "0 50\n", "junk": "x y"}.get(index, lines).encode()])
    assert bench.count() == len(sizes)
    if index in ("dlio", "beside"):
        assert {length for _, length in fetches} == {12}
    bench.read(1, len(sizes) - 1)
    assert fetches[-1] == (offsets[1], len(content) - offsets[1])
    bench.read()
    bench.put(content[:-1])
    for call in (bench.count, bench.read, lambda: bench.read(0, 1)):
        with pytest.raises(DatasetError, match="ends inside a record"):
            call()


def test_a_bad_header_among_equal_tfrecords_is_found(local):
    bench = local("tfrecord", 100)
    content = bytearray(b"".join(records([84] * 100)))
    content[5709] ^= 1
    bench.put(content)
    with pytest.raises(DatasetError, match="header at offset 5,700"):
        bench.read()


def test_compression_is_known_by_content(local):
    for name in ("tfrecord", "csv"):
        bench = local(name, 5)
        bench.put(gzip.compress(bench.encode()))
        assert (bench.count(), sum(bench.read(1, 2))) == (5, 2)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_hdf5_with_other_names_reads_every_array_of_samples(local, fetches, options):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", **options) as file:
        file["scans/images"] = np.full((9, 5000), 1, np.uint8)
        file["scans/masks"] = np.full((9, 3000), 2, np.uint8)
        file["version"], file["means"] = 3, [1.0, 2.0]
    bench = local("hdf5", 100)
    content = bench.put(buffer.getvalue())
    assert bench.count() == 9
    bench.read(7, 2, total=9)
    assert [content[at : at + size] for at, size in fetches[-2:]] == [b"\1" * 10000, b"\2" * 6000]
    bench.put(content[:-1])
    with pytest.raises(DatasetError):
        bench.read(0, 1, total=9)


def photo(kind, **options):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (60, 60, 3), np.uint8))
    return saved(image.save, kind, **options)


@pytest.mark.parametrize("name", ["jpeg", "png"])
@pytest.mark.parametrize("trailer", [b"", b"\0" * 3, b"vendor data" * 500])
@pytest.mark.parametrize("image", [photo("jpeg"), photo("jpeg", progressive=True), photo("png")])
def test_real_images_are_read_whatever_their_name_or_trailer(local, name, image, trailer):
    bench = local(name, record_length_bytes=100)
    bench.put(image + trailer)
    assert bench.read() == [1]
    bench.put(image[:-2])
    with pytest.raises(DatasetError, match="no end marker"):
        bench.read()


def test_a_thumbnails_end_is_not_the_images(local):
    image = photo("jpeg", exif=b"Exif\0\0" + photo("jpeg"))
    bench = local("jpeg")
    bench.put(image[: image.index(b"\xff\xd9") + 2])
    with pytest.raises(DatasetError, match="no end marker"):
        bench.read()


@pytest.mark.parametrize("name", ["jpeg", "png"])
@pytest.mark.parametrize("start", [b"abcd", b"\xff\xd8\xff\x01"])
def test_headerless_images_are_checked_by_size(local, name, start):
    pixels = start + random.Random(0).randbytes(1020)
    bench = local(name)
    bench.put(pixels)
    assert bench.read() == [1]
    bench.put(pixels[:-1])
    with pytest.raises(DatasetError, match="1,024 bytes of raw pixels"):
        bench.read()
    assert local(name, record_length_bytes_stdev=100).read() == [1]


@pytest.mark.parametrize("request_bytes", [1, 2, 5, 4096])
@pytest.mark.parametrize(
    "text",
    [
        b"1,2\n3,4\n5,6\n",
        b"1,2\n3,4\n5,6",
        b"\xef\xbb\xbf1,2\r\n\r\n3,4\r\n5,6\r\n\r\n",
        b"\xef\xbb\xbf\n\n1,2\n\n\n3,4\n5,6\n\n",
        b"\xef\xbb\xbf\r\n1,2\r\n3,4\r\n5,6",
    ],
)
def test_csv_as_people_save_it_has_the_same_rows(local, text, request_bytes):
    bench = local("csv", 3)
    bench.put(text)
    assert (bench.count(), bench.read(request_bytes=request_bytes)) == (3, [3])
    bench.put(text[: text.index(b",6")])
    with pytest.raises(DatasetError, match="ends inside line"):
        bench.read(request_bytes=request_bytes)
