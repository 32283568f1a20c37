"""How fast one thread makes a preset's Parquet file, beside pyarrow's encoder making the same."""

import time

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common.figure import beside, medians
from raydlio import Workload
from raydlio.formats.common.shapes import sample_shapes
from raydlio.formats.noise import Noise
from raydlio.formats.tables.parquet import encoded_by_pyarrow, parquet_file
from raydlio.storage.heap import reuse_large_buffers
from raydlio.units import MIB

TARGET = 5
ROWS = {"dlrm": 16 * 6144, "flux": 48}  # Part of a file, in whole row groups.


def made(write, dataset, seed):
    return write(dataset, next(sample_shapes(dataset, range(1))), Noise(seed))


def checked_bytes(write, dataset):
    """The file's size, once pyarrow has decoded each value and checked each page's checksum."""
    content = b"".join(made(write, dataset, 0))
    table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read()
    table.validate(full=True)
    assert table.num_rows == dataset.num_samples_per_file
    return len(content)


def bytes_per_cpu_s(write, dataset, seed):
    began = time.process_time()
    return sum(map(len, made(write, dataset, seed))) / (time.process_time() - began)


def measure(*, rounds: int = 5):
    reuse_large_buffers()  # As datagen's ranks do.
    writers = (encoded_by_pyarrow, parquet_file)
    for name, rows in ROWS.items():
        keys = {"dataset.num_samples_per_file": rows}
        dataset = Workload.preset(name, "b200").override(keys).dataset
        their_mib, our_mib = (checked_bytes(write, dataset) / MIB for write in writers)
        theirs, ours = medians(
            [bytes_per_cpu_s(write, dataset, seed) / MIB for write in writers]
            for seed in range(rounds)
        )
        what = f"Parquet datagen on one thread, {name}"
        yield beside(what, ours, "MiB/s", "pyarrow", theirs, at_least=TARGET)
        yield beside(f"The size of that file, {name}", our_mib, "MiB", "pyarrow", their_mib)
