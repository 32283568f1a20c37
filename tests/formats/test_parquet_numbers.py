"""Files that raydlio lays out itself are those that pyarrow would write, but for their values."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd

from raydlio import Workload
from raydlio.formats.noise import Noise
from raydlio.formats.tables import parquet_thrift as thrift
from raydlio.formats.tables.parquet import encoded_by_pyarrow, parquet_file
from raydlio.units import MIB

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = [*INTEGERS, "float16", "float32", "float64", "list"]
SHAPE = (32, 32)


def dataset_of(rows, **options):
    dataset = {"format": "parquet", "num_samples_per_file": rows, "parquet": options}
    return Workload.from_dict({"dataset": dataset}).dataset


def preset(name, rows):
    return Workload.preset(name, "b200").override({"dataset.num_samples_per_file": rows}).dataset


def written(dataset, write=parquet_file, seed=1):
    return b"".join(map(bytes, write(dataset, SHAPE, Noise(seed))))


def opened(content):
    return pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)


def groups(file):
    return [file.metadata.row_group(index) for index in range(file.num_row_groups)]


def chunks(file):
    return [group.column(at) for group in groups(file) for at in range(group.num_columns)]


def assert_alike(dataset, tolerance):
    ours, theirs = opened(written(dataset)), opened(written(dataset, encoded_by_pyarrow))
    assert ours.schema.equals(theirs.schema)
    assert ours.schema_arrow == theirs.schema_arrow
    assert [group.num_rows for group in groups(ours)] == [g.num_rows for g in groups(theirs)]
    end = 4
    for mine, wanted in zip(chunks(ours), chunks(theirs), strict=True):
        assert (mine.num_values, mine.is_stats_set) == (wanted.num_values, wanted.is_stats_set)
        assert mine.dictionary_page_offset == end
        end += mine.total_compressed_size
        size = pytest.approx(wanted.total_compressed_size, rel=tolerance, abs=64)
        assert mine.total_compressed_size == size
    table = ours.read(use_threads=False)
    table.validate(full=True)
    assert table.num_rows == dataset.num_samples_per_file
    for column in table.columns:
        values = column.combine_chunks()
        assert not values.null_count
        assert not pa.types.is_nested(values.type) or not values.flatten().null_count
    return ours, theirs


@pytest.mark.parametrize("dataset", [preset("dlrm", 7000), preset("flux", 3), dataset_of(1500)])
def test_presets_keep_the_sizes_that_pyarrow_gives_them(dataset):
    ours, theirs = assert_alike(dataset, 0.02)
    wanted = pytest.approx(theirs.metadata.serialized_size, rel=0.05, abs=64)
    assert ours.metadata.serialized_size == wanted


@pytest.mark.parametrize("seed", range(40))
def test_any_columns_and_row_groups(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 1, 2, 7, 8, 15, 16, 17, 300, 70_000]) for _ in range(rng.randint(1, 3))]
    columns = [
        {"name": f"é{at}", "dtype": rng.choice(DTYPES), "size": size}
        for at, size in enumerate(sizes)
    ]
    rows = max(1, rng.choice([1, 3, 200, 9000, 600_000]) // max(sizes))
    group_rows = max(1, rows // rng.choice([1, 1, 2, 17]))
    batch_rows = rng.choice([0, group_rows + 1])
    options = {"row_group_size": group_rows, "generation_batch_size": batch_rows}
    assert_alike(dataset_of(rows, columns=columns, **options), 0.1)


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_values_vary_and_lie_within_the_statistics(dtype):
    columns = [{"dtype": dtype}]
    file = opened(written(dataset_of(5000, columns=columns, row_group_size=5000)))
    values = file.read()["data"].to_numpy()
    assert len(np.unique(values)) >= min(256**values.itemsize, 2000)
    (chunk,) = chunks(file)
    low, high = chunk.statistics.min, chunk.statistics.max
    if isinstance(low, bytes):
        low, high = np.frombuffer(low + high, dtype)
    values = values[~np.isnan(values)]
    assert low <= values.min() < values.max() <= high


@pytest.mark.parametrize("dataset", [preset("dlrm", 2 * 6144), preset("flux", 3), dataset_of(4096)])
def test_two_files_together_do_not_compress(dataset):
    both = written(dataset) + written(dataset, seed=2)
    option = zstd.CompressionParameter
    far = {option.enable_long_distance_matching: 1, option.window_log: 27}
    assert len(zstd.compress(both, options=far)) > 0.97 * len(both)
    assert both.startswith(written(dataset))


def test_a_large_row_group_is_made_a_few_pages_at_a_time():
    sizes = [len(chunk) for chunk in parquet_file(preset("flux", 24), SHAPE, Noise(1))]
    assert max(sizes) < 4 * MIB < sum(sizes) / 10


def test_a_changed_value_fails_its_pages_checksum():
    content = bytearray(written(dataset_of(100)))
    content[len(content) // 2] ^= 1
    with pytest.raises(OSError, match="CRC"):
        opened(bytes(content)).read()


@pytest.mark.parametrize("number", [0, 1, 2**31 - 1, 2**34, 2**45 + 12345])
def test_offsets_beyond_32_bits_are_encoded_whole(number):
    (wanted,) = thrift.i64(number).parts
    assert thrift.integers([number], len(wanted)).tobytes() == wanted
