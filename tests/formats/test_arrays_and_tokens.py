"""What counts as a sample in a user's arrays, and how their row groups and tokens are read."""

import io
import os

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from raydlio.dataset.shards import Piece
from raydlio.errors import DatasetError
from raydlio.kinds.training.loaders.reader import read_mapped
from raydlio.kinds.training.read_plan import plan_reading


def saved(save, *args, **arrays):
    save(file := io.BytesIO(), *args, **arrays)
    return file.getvalue()


def ragged(count):
    return np.array([np.zeros(length + 1) for length in range(count)], object)


def hdf5(fill):
    with h5py.File(file := io.BytesIO(), "w") as opened:
        fill(opened)
    return file.getvalue()


def one_dataset_a_sample(file):
    for index in range(10):
        file[f"scan{index}"] = np.ones((64, 64))


def rows_of_varying_length(file):
    rows = file.create_dataset("x", (10,), h5py.vlen_dtype("u1"))
    for index in range(10):
        rows[index] = np.ones(5000, "u1")
    file["classes"] = np.arange(100)


def a_type_that_numpy_lacks(file):
    file["x"] = np.ones((10, 64))
    h5py.h5d.create(file.id, b"when", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((10,)))


def only_the_labels_are_as_long(file):
    file["points"], file["labels"] = np.ones((5000, 3)), np.arange(10)


SPARSE = {"data": np.ones(500), "indices": np.arange(500), "indptr": np.arange(0, 501, 50)}


@pytest.mark.parametrize(
    ("name", "content", "samples"),
    [
        ("npy", saved(np.save, np.zeros((200, 200, 3), "u1")), 200),
        ("npy", saved(np.save, np.zeros((3, 10, 7), "u1")), 10),
        ("npy", saved(np.save, ragged(10)), 10),
        ("npz", saved(np.savez, data=ragged(10)), 10),
        ("npz", saved(np.savez, **SPARSE, shape=(10, 99), format=b"csr"), 10),
        ("npz", saved(np.savez_compressed, x=np.ones(500), labels=np.arange(10)), 10),
        ("npz", saved(np.savez, *np.ones((10, 64, 64))), 10),
        ("safetensors", safetensors.numpy.save({"a": np.ones(500), "b": np.ones((10, 2))}), 10),
        ("safetensors", safetensors.numpy.save({f"s{n}": np.ones(64) for n in range(10)}), 10),
        ("safetensors", safetensors.numpy.save({"latents": np.ones((4, 8, 8))}), 1),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_the_stated_count_wins_over_a_guess(anywhere, name, content, samples):
    bench = anywhere(name, samples)
    bench.put(content)
    assert (bench.count(), bench.read()) == (samples, [samples])
    assert bench.lane.bytes_read >= len(content)


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    ("fill", "data_bytes"),
    [
        (one_dataset_a_sample, 327_680),
        (rows_of_varying_length, 50_000),
        (a_type_that_numpy_lacks, 5120),
        (only_the_labels_are_as_long, 120_000),
    ],
)
def test_hdf5_gives_the_stated_count_and_its_data_is_read(local, fill, data_bytes, verify):
    bench = local("hdf5", 10, {"reader.verify": verify})
    bench.put(hdf5(fill))
    assert bench.count() == 10
    bench.read(request_bytes=4096)
    assert bench.lane.bytes_read >= data_bytes


def test_hdf5_that_is_read_whole_is_read_once_over_its_batches(local):
    bench = local("hdf5", 10)
    content, bytes_read = bench.put(hdf5(one_dataset_a_sample)), 0
    bench.count()
    for first in range(10):
        bench.read(first, 1)
        bytes_read += bench.lane.bytes_read
    assert len(content) <= bytes_read < 1.1 * len(content)


def test_a_file_with_no_evidence_for_the_stated_count_tells_its_own(local):
    bench = local("npz", 10)
    bench.put(saved(np.savez, data=np.ones(500)))
    assert bench.count() == 500


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int64", "bool"])
def test_safetensors_reads_our_files(local, dtype):
    bench = local("safetensors", 5, record_dims=[3, 4], record_element_type=dtype)
    tensor = safetensors.numpy.load(bench.encode())["x"]
    assert (tensor.shape, tensor.dtype) == ((5, 3, 4), dtype)


def parquet_of(rows, row_bytes, group_rows):
    table = pa.table({"a": pa.array([os.urandom(row_bytes) for _ in range(rows)], pa.binary())})
    return saved(lambda file: pq.write_table(table, file, row_group_size=group_rows))


def test_an_empty_parquet_file_counts_no_samples(local):
    bench = local("parquet")
    bench.put(parquet_of(0, 0, 10))
    assert bench.count() == 0


@pytest.mark.parametrize("samples", [1, 8192])
@pytest.mark.parametrize("record_bytes", [64, 65_536])
def test_a_users_row_group_is_one_request_whatever_size_is_stated(local, samples, record_bytes):
    bench = local("parquet", samples, record_length_bytes=record_bytes)
    bench.put(parquet_of(8192, 3072, 1024))
    request_bytes = plan_reading(bench.workload, 256, objects=False).request_bytes
    bench.count()
    for first in range(0, 8192, 1024):
        bench.read(first, 1024, 8192, request_bytes)
        assert bench.lane.requests == 1


def test_hugging_faces_parquet_requests_are_those_of_pyarrows_scanner(local, fetches):
    bench, theirs = local("parquet", keys={"reader.data_loader": "huggingface"}), []

    class Watched(io.BytesIO):
        def read(self, size=-1):
            theirs.append((self.tell(), size))
            return super().read(size)

    file = Watched(bench.put(parquet_of(640, 65_536, 64)))
    fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(file)
    assert len(fragment.row_groups) == 10
    list(fragment.to_batches(batch_readahead=0, fragment_readahead=0))
    request_bytes = plan_reading(bench.workload, 1, objects=False).request_bytes
    bench.read(total=640, request_bytes=request_bytes)
    assert (fetches, len(theirs)) == (sorted(theirs, key=lambda read: (read != theirs[0], read)), 3)


TOKENS = {"record_dims": [1024], "record_element_type": "uint16"}


def test_numpy_maps_our_tokens_and_we_count_its(local, tmp_path):
    bench = local("tokens", 7, **TOKENS)
    bench.generate()
    assert np.memmap(tmp_path / bench.key, np.uint16, "r").shape == (7 * 1024,)
    np.arange(10_000, dtype=np.uint16).tofile(tmp_path / bench.key)
    assert bench.count() == 9


def test_ranks_read_scattered_windows_and_none_twice(anywhere, monkeypatch):
    bench, indices = anywhere("tokens", 60, **TOKENS), []
    bench.generate()
    span = bench.format.sample_spans
    monkeypatch.setattr(
        bench.format, "sample_spans", lambda *args: indices.append(args[1]) or span(*args)
    )
    for first in (0, 30):
        with bench.open() as source:
            assert sum(read_mapped(bench.format, source, Piece(bench.key, first, 30, 60), 5)) == 30
        assert (bench.lane.requests, bench.lane.bytes_read) == (30, 30 * 2048)
    assert sorted(indices) == list(range(60))
    assert max(indices[:30]) > 45


def test_a_short_token_file_is_an_error_and_no_crash(anywhere):
    bench = anywhere("tokens", 60, **TOKENS)
    bench.put(bench.encode()[:50_000])
    with bench.open() as source, pytest.raises(DatasetError, match=bench.key):
        list(read_mapped(bench.format, source, Piece(bench.key, 0, 60, 60), 5))
