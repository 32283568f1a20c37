"""How fast a rank reads objects, as a share of a bare s3dlio loop with as many threads.

The range of a ratio is its quartiles. Run .ci/install-s3-server first.
"""

import contextlib
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated

from benchmarks.common.figure import beside
from benchmarks.common.options import AtLeast
from raydlio import Workload
from raydlio.dataset.names import Names
from raydlio.dataset.shards import PatternFiles
from raydlio.kinds.training import rank as loop
from raydlio.kinds.training.memory import storage_options
from raydlio.kinds.training.read_plan import plan_reading
from raydlio.rank.context import RankContext
from raydlio.units import KIB, MIB
from tests.support.s3 import running_server
from tests.support.workloads import write_dataset

TARGET = 0.95
BATCH = 16
# Setting up an epoch takes 5 to 20 ms, which would weigh too much in shorter ones.
CASES = [  # Object size, objects, reads in flight.
    (4 * KIB, 2048, 1),
    (128 * KIB, 2048, 1),
    (4 * KIB, 4096, 64),
    (128 * KIB, 4096, 64),
]


def workload_of(size_bytes, objects, threads):
    return Workload.from_dict(
        {
            "dataset": {
                "format": "npz",
                "num_files_train": objects,
                "record_length_bytes": size_bytes,
            },
            "reader": {"batch_size": min(BATCH, objects), "read_threads": 1},
            "storage": {"storage_options": {"prefetch_window": threads}},
            "train": {"computation_time": 0},
        }
    )


def rank_reader(workload, location):
    """A function that runs one epoch of a rank's whole loop, and returns the bytes that it read."""
    batch, objects = workload.reader.batch_size, workload.dataset.num_files_train
    reading, context = plan_reading(workload, batch, objects=True), RankContext()
    assert reading.reads_in_flight == workload.storage.storage_options.prefetch_window
    loop.set_up(context, workload, location, storage_options(workload, reading))
    shard = PatternFiles(Names.of(workload, "train"), objects, 1).deal(objects, None)(0)
    epoch = loop.Epoch(
        phase="train", number=1, steps=objects // batch, batch_size=batch, reading=reading
    )

    def read():
        loop.prepare_epoch(context, epoch, shard)
        return loop.run_epoch(context).bytes_read

    return read


def keys_of(workload):
    return list(Names.of(workload, "train").keys(range(workload.dataset.num_files_train)))


def in_threads(threads, read, names):
    """The sum of `read(name)`."""
    pending = iter(names)
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lambda _: sum(map(read, pending)), range(threads)))


@contextlib.contextmanager
def only_server():
    """A new server, and an environment in which no client reaches anything else."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
        del os.environ[name]
    with running_server() as server:
        os.environ.update(server.env, AWS_EC2_METADATA_DISABLED="true")
        yield server


def compare(location, size_bytes, objects, threads, rounds):
    """Each reader's rate, and its CPU seconds for an object, in each round. A round is an epoch."""
    workload = workload_of(size_bytes, objects, threads)
    ours = rank_reader(workload, location)
    write_dataset(workload, location)
    import s3dlio  # After the storage has set it up, so that both readers have the same settings.

    uris = [f"{location}/{key}" for key in keys_of(workload)]

    def bare():
        return in_threads(threads, lambda uri: len(s3dlio.get(uri)), uris)

    assert ours() == bare()  # Also opens the connections.
    rates, costs = {bare: [], ours: []}, {bare: [], ours: []}
    for turn in range(rounds):
        for read in (bare, ours) if turn % 2 else (ours, bare):
            began, cpu_s = time.perf_counter(), time.process_time()
            rates[read].append(read() / (time.perf_counter() - began))
            costs[read].append((time.process_time() - cpu_s) / objects)
    return *rates.values(), *costs.values()


def measure(*, rounds: Annotated[int, AtLeast(2)] = 11):
    with only_server() as server:
        for size_bytes, objects, threads in CASES:
            location = f"s3://{server.new_bucket()}/data"
            figures = compare(location, size_bytes, objects, threads, rounds)
            bare, ours, bare_s, ours_s = map(statistics.median, figures)
            ratios = [mine / theirs for theirs, mine in zip(*figures[:2], strict=True)]
            low, ratio, high = statistics.quantiles(ratios)
            what, peer = f"Objects of {size_bytes // KIB} KiB, {threads} in flight", "s3dlio loop"
            rate = beside(what, ours / MIB, "MiB/s", peer, bare / MIB, at_least=TARGET)
            yield replace(rate, ratio=ratio, spread=(low, high))
            yield beside(f"{what}, CPU time for each", ours_s * 1e6, "µs", peer, bare_s * 1e6)
