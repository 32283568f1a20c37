"""The requests that the storage sees, for the formats that have a choice."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raydlio.errors import DatasetError
from raydlio.formats.arrays import hdf5
from raydlio.formats.common.reading import Cache
from raydlio.storage.base import Lane

COLUMNS = [{"name": name, "dtype": "binary", "size": 2000} for name in "abcd"]


def parquet(local, keys=None):
    bench = local("parquet", 40, keys, parquet={"columns": COLUMNS, "row_group_size": 4})
    return bench, pq.read_metadata(io.BytesIO(bench.generate()))


def span(metadata, group, first, last):
    first, last = (metadata.row_group(group).column(column) for column in (first, last))
    start, last_start = (c.dictionary_page_offset or c.data_page_offset for c in (first, last))
    return start, last_start + last.total_compressed_size - start


def test_parquet_coalesces_adjacent_row_groups(local, fetches):
    bench, metadata = parquet(local, {"storage.storage_options.coalesce_rgs": 3})
    assert bench.format.samples_per_task == 12
    bench.count()
    fetches.clear()
    assert bench.read() == [12, 12, 12, 4]
    assert [at for at, _ in fetches] == [span(metadata, group, 0, 3)[0] for group in (0, 3, 6, 9)]
    assert bench.lane.bytes_read == sum(span(metadata, group, 0, 3)[1] for group in range(10))


@pytest.mark.parametrize("chosen", [["c", "b"], [1, 2]])
def test_parquet_reads_only_the_chosen_columns(local, fetches, chosen):
    bench, metadata = parquet(local, {"storage.storage_options.columns": chosen})
    bench.count()
    fetches.clear()
    bench.read(4, 8)
    assert fetches == [span(metadata, 1, 1, 2), span(metadata, 2, 1, 2)]


def test_parquet_names_a_missing_column(local):
    bench, _ = parquet(local, {"storage.storage_options.columns": ["e"]})
    with pytest.raises(DatasetError, match="has no column 'e'") as error:
        bench.read()
    assert "a, b, c, d" in error.value.hint


def test_parquet_finds_a_column_after_nested_ones_and_skips_empty_groups(local, fetches):
    table = pa.table({"pair": [{"x": 1, "y": [2]}] * 5, "z": range(5)})
    file = io.BytesIO()
    with pq.ParquetWriter(file, table.schema) as writer:
        for part in (table[:0], table, table[:0], table):
            writer.write_table(part)
    bench = local("parquet", 10, {"storage.storage_options.columns": ["z"]})
    metadata = pq.read_metadata(io.BytesIO(bench.put(file.getvalue())))
    assert bench.read() == [5, 5]
    assert fetches[1:] == [span(metadata, 1, 2, 2), span(metadata, 3, 2, 2)]


def test_parquet_tasks_read_each_byte_and_the_footer_once(local, fetches):
    bench, metadata = parquet(local)

    def task(first):
        with bench.storage.open(bench.key, Lane(1 << 20)) as source:
            return sum(bench.format.read(source, first, 5, 40))

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(task, range(0, 40, 5))) == 40
    stop = sum(span(metadata, 9, 0, 3))
    footer = [(at, length) for at, length in fetches if at + length > stop]
    assert len(footer) == len(set(footer)) <= 2
    data = sorted(request for request in fetches if request not in footer)
    assert [at for at, _ in data] + [stop] == [4] + [at + length for at, length in data]


@pytest.mark.parametrize("name", ["indexed_binary", "mmap_indexed_binary"])
@pytest.mark.parametrize("shuffle", ["off", "seed", "random"])
def test_indexed_binary_follows_sample_shuffle(local, fetches, name, shuffle):
    bench = local(name, 100, {"reader.sample_shuffle": shuffle})
    bench.generate()
    orders = []
    for _ in range(2):
        fetches.clear()
        bench.read(10, 50)
        orders.append([i // 1024 for at, size in fetches for i in range(at, at + size, 1024)])
    assert sorted(orders[0]) == list(range(10, 60))
    assert (orders[0] == sorted(orders[0])) == (len(fetches) == 1) == (shuffle == "off")
    assert (orders[0] == orders[1]) == (shuffle != "random")


@pytest.mark.parametrize(
    ("content", "problem"),
    [(None, "missing"), (b"", "damaged"), (b"\1" * 9, "damaged"), (b"\1" * 8, "3 offsets but 1")],
)
def test_indexed_binary_names_a_bad_index(local, content, problem):
    bench = local("indexed_binary", 3)
    bench.generate()
    key = f"{bench.key}.sz.idx"
    bench.storage.delete(key) if content is None else bench.storage.write(key, [content])
    with pytest.raises(DatasetError, match=problem):
        bench.read()


@pytest.mark.parametrize("options", [{}, {"chunk_dims": [1, 32, 32]}])
def test_hdf5_files_of_one_layout_are_parsed_once(local, monkeypatch, options):
    parses, parse = [], hdf5._parse
    monkeypatch.setattr(hdf5, "_parse", lambda *args: parses.append(1) or parse(*args))
    bench = local("hdf5", 8, hdf5=options)
    for seed in range(3):
        bench.key = f"train/{seed}.hdf5"
        bench.storage.write(bench.key, [content := bench.encode(seed)])
        bench.read()
    assert len(parses) == 1
    bench.key = "train/same_size.hdf5"
    bench.storage.write(bench.key, [local("hdf5", 2).encode().ljust(len(content))])
    with pytest.raises(DatasetError, match="holds 2 samples"):
        bench.read()


def test_the_cache_drops_the_least_recently_used():
    cache, loads = Cache(250_000), []
    for key in "abacab":
        cache.get(key, lambda key=key: loads.append(key) or np.zeros(100_000, np.uint8))
    assert loads == list("abcb")
