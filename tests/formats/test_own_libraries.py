"""What datagen writes, as each format's own library sees it."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile

import google_crc32c
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from PIL import Image

from raydlio.dataset.shards import Piece
from raydlio.formats.arrays import npz
from raydlio.formats.noise import Noise
from raydlio.kinds.training.loaders.reader import read_mapped


@pytest.mark.parametrize("compression", ["none", "zip"])
@pytest.mark.parametrize("dims", [[1], [3, 5], [700, 800]])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_numpy_loads_npz(local, compression, dims, dtype):
    bench = local("npz", 2, record_dims=dims, record_element_type=dtype, compression=compression)
    file = io.BytesIO(bench.encode())
    archive = zipfile.ZipFile(file)
    assert archive.testzip() is None
    assert (archive.getinfo("x.npy").compress_type == zipfile.ZIP_STORED) == (compression == "none")
    file.seek(0)
    arrays = np.load(file)
    assert (arrays["x"].shape, arrays["x"].dtype) == ((*dims, 2), dtype)
    assert (arrays["y"].tolist(), arrays["y"].dtype) == ([0, 0], "int64")


def test_npz_and_npy_are_byte_for_byte_what_numpy_writes(local):
    content, file = local("npz", 3).encode(), io.BytesIO()
    np.savez(file, **np.load(io.BytesIO(content)))
    assert file.getvalue() == content
    content, file = local("npy", 3).encode(), io.BytesIO()
    np.save(file, array := np.load(io.BytesIO(content)))
    assert (file.getvalue(), array.shape) == (content, (32, 32, 3))


@pytest.mark.parametrize("gib", [3, 5])
def test_a_zip_may_pass_the_32_bit_limits(tmp_path, gib):
    size = gib << 30
    members = [npz.Member(b"x.npy", size, 0, [None]), npz.plain_member(b"y.npy", b"labels")]
    with open(tmp_path / "sparse.zip", "w+b") as file:
        for chunk in npz.stored_zip(members):
            file.seek(size, io.SEEK_CUR) if chunk is None else file.write(chunk)
        total = file.tell()
        archive = zipfile.ZipFile(file)
        assert (archive.getinfo("x.npy").file_size, archive.read("y.npy")) == (size, b"labels")
        file.seek(-512, io.SEEK_END)
        tail = file.read()
    assert total == npz.stored_zip_bytes({b"x.npy": size, b"y.npy": 6})
    assert npz.ends_whole(tail, total)
    assert not npz.ends_whole(tail, total - 1)


@pytest.fixture(scope="module")
def example_class():
    """The part of TensorFlow's example.proto that DLIO uses."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in {
        "BytesList": [("value", 1, field.TYPE_BYTES, True)],
        "Int64List": [("value", 1, field.TYPE_INT64, True)],
        "Feature": [("bytes_list", 1, ".BytesList", False), ("int64_list", 3, ".Int64List", False)],
        "Entry": [("key", 1, field.TYPE_STRING, False), ("value", 2, ".Feature", False)],
        "Features": [("feature", 1, ".Entry", True)],
        "Example": [("features", 1, ".Features", False)],
    }.items():
        message = file.message_type.add(name=name)
        for member, number, kind, repeated in fields:
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            message.field.add(name=member, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


@pytest.mark.parametrize(("samples", "side"), [(3, 1), (30, 338), (2, 1100)])
def test_tfrecord_frames_hold_examples(local, example_class, samples, side):
    def masked_crc(data):
        crc = google_crc32c.value(data)
        return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32

    bench = local("tfrecord", samples, record_length_bytes=side * side)
    content = bench.encode()
    index = bench.format.sidecars("valid/07/a.tfrecord", bench.shape)["index/valid/a.tfrecord.idx"]
    images, end = set(), 0
    for line in index.splitlines():
        offset, size = map(int, line.split())
        assert offset == end
        frame, end = content[offset : offset + size], offset + size
        assert struct.unpack("<QI", frame[:12]) == (size - 16, masked_crc(frame[:8]))
        assert struct.unpack("<I", frame[-4:]) == (masked_crc(frame[12:-4]),)
        entries = example_class.FromString(frame[12:-4]).features.feature
        features = {entry.key: entry.value for entry in entries}
        (image,) = features["image"].bytes_list.value
        assert [len(image)] == features["size"].int64_list.value == [side * side]
        images.add(image)
    assert (len(images), end) == (samples, len(content))
    zipped = local("tfrecord", samples, record_length_bytes=side * side, compression="gzip")
    assert gzip.decompress(zipped.encode()) == content


@pytest.mark.parametrize(
    ("dataset", "shape", "chunks"),
    [
        ({}, (5, 32, 32), None),
        ({"hdf5": {"num_dset_per_record": 12}}, (5, 32, 32), None),
        ({"record_dims": [6, 70], "hdf5": {"num_dset_per_record": 2}}, (5, 3, 70), None),
        ({"record_dims": [2, 70], "hdf5": {"num_dset_per_record": 2}}, (5, 70), None),
        ({"hdf5": {"chunk_dims": [2, 5, 64]}}, (5, 32, 32), (2, 5, 32)),
        ({"hdf5": {"chunk_dims": [1, 1, 2], "max_shape": [64, 64]}}, (5, 32, 32), (1, 1, 2)),
        ({"hdf5": {"chunk_dims": [1, 32, 32]}, "compression": "gzip"}, (5, 32, 32), (1, 32, 32)),
        ({"hdf5": {"chunk_dims": [1, 32, 32]}, "compression": "lzf"}, (5, 32, 32), (1, 32, 32)),
    ],
)
def test_h5py_reads_hdf5(local, dataset, shape, chunks):
    bench = local("hdf5", 5, record_element_type="int16", **dataset)
    options = bench.workload.dataset.hdf5
    with h5py.File(io.BytesIO(bench.encode())) as file:
        names = [f"records_{k}" for k in range(options.num_dset_per_record)]
        assert set(file) == {"labels", "records", *names}
        assert file["records"] == file["records_0"]
        assert file["labels"][:].tolist() == [0] * 5
        for records in map(file.get, names):
            assert (records.shape, records.dtype, records.chunks) == (shape, "int16", chunks)
            assert records.maxshape == (5, *(options.max_shape or shape[1:]))
            assert records.compression == dataset.get("compression")
            assert np.count_nonzero(records[:]) > 0.99 * records.size
        assert len({row.tobytes() for name in names for row in file[name]}) == 5 * len(names)


@pytest.mark.parametrize("name", ["jpeg", "png"])
@pytest.mark.parametrize("dims", [[1, 1], [37, 50], [20, 30, 3], [1100, 1200]])
def test_pillow_decodes_images(local, name, dims):
    bench = local(name, record_dims=dims)
    content = bench.encode()
    Image.open(io.BytesIO(content)).verify()
    image = Image.open(io.BytesIO(content))
    pixels = np.asarray(image)
    assert (image.format, pixels.shape, pixels.dtype) == (name.upper(), tuple(dims), "uint8")
    assert pixels.size == 1 or pixels[-1].std() > 10  # A scan that ran short would end in grey.
    assert len(content) == bench.format.file_bytes(bench.shape) < 1.3 * pixels.size + 500


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float32", "bool"])
def test_csv_has_a_line_of_numbers_for_each_sample(local, dtype):
    text = local("csv", 3, record_length_bytes=50_000, record_element_type=dtype).encode()
    rows = np.loadtxt(io.BytesIO(text), dtype=dtype.replace("bool", "uint8"), delimiter=",")
    assert rows.shape == (3, 223 * 223)
    assert len({row.tobytes() for row in rows}) == 3


def test_compressed_csv_is_the_same_text(local):
    for method, unpack in {
        "gzip": gzip.decompress,
        "bz2": bz2.decompress,
        "xz": lzma.decompress,
        "zip": lambda content: zipfile.ZipFile(io.BytesIO(content)).read("data"),
    }.items():
        assert unpack(local("csv", 3, compression=method).encode()) == local("csv", 3).encode()


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_pyarrow_reads_parquet(local, compression):
    options = {"row_group_size": 4, "generation_batch_size": 6}
    content = local("parquet", 13, parquet=options, compression=compression).encode()
    file = pq.ParquetFile(io.BytesIO(content))
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    assert [group.num_rows for group in groups] == [4, 2, 4, 2, 1]
    assert groups[0].column(0).compression == compression.replace("none", "uncompressed").upper()
    rows = file.read()["data"].to_pylist()
    assert ({len(row) for row in rows}, len(set(map(bytes, rows)))) == ({1024}, 13)


def test_parquet_columns_have_dlios_types(local):
    expected = {
        ("int64", 1): "int64",
        ("float16", 3): "fixed_size_list<element: halffloat>[3]",
        ("list", 1): "fixed_size_list<element: float>[1]",
        ("string", 1): "string",
        ("binary", 9): "binary",
        ("bool", 4): "bool",
    }
    columns = [{"name": dtype, "dtype": dtype, "size": size} for dtype, size in expected]
    table = pq.read_table(io.BytesIO(local("parquet", 20, parquet={"columns": columns}).encode()))
    assert [str(field.type) for field in table.schema] == list(expected.values())
    row = table.to_pylist()[19]
    assert (len(row["binary"]), row["string"][:2], row["string"][2:].isdigit()) == (9, "s_", True)


def test_indexed_binary_has_its_two_indexes(local):
    bench = local("indexed_binary", 3, record_element_type="int16")
    assert bench.encode() == bytes(Noise(1, 0).take(3 * 2048))
    assert bench.format.sidecars("train/a", bench.shape) == {
        "train/a.off.idx": struct.pack("=3Q", 0, 2048, 4096),
        "train/a.sz.idx": struct.pack("=3Q", 2048, 2048, 2048),
    }


def test_a_shuffled_arrow_row_is_read_where_pyarrow_keeps_its_columns(local):
    rows, widths = 2000, (8, 500, 64)
    table = pa.table(
        {
            str(width): pa.array([row.to_bytes(width) for row in range(rows)], pa.binary(width))
            for width in widths
        }
    )
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    bench, content = local("arrow", rows), sink.getvalue()
    bench.put(content)
    with bench.open() as source:
        for row in (0, 500, 1400):
            spans = bench.format.sample_spans(source, row, rows)
            assert [content[start:stop] for start, stop in spans] == [
                row.to_bytes(width) for width in widths
            ]
        assert sum(read_mapped(bench.format, source, Piece(bench.key, 7, 30, rows), 5)) == 30
