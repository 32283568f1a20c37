"""The CPU that a rank spends on each GiB of large objects, beside other clients of S3.

Run .ci/install-s3-server and `pip install s3torchconnectorclient` first.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common.figure import beside
from benchmarks.common.options import Refused
from benchmarks.s3_read import in_threads, keys_of, only_server, rank_reader, workload_of
from raydlio.units import GIB, MIB, format_rate
from tests.support.workloads import write_dataset

THREADS = 4
CASES = [(8 * MIB, 48), (140 * MIB, 4)]  # Object size, objects. The second size is unet3d's.
PREFIX = "data"

_readers = {}


def raydlio(workload, bucket):
    return rank_reader(workload, f"s3://{bucket}/{PREFIX}")


def s3torchconnector(workload, bucket):
    """Its native client, whose parts are dropped as they come. Its file objects copy them."""
    from s3torchconnectorclient._mountpoint_s3_client import MountpointS3Client

    region, endpoint = os.environ["AWS_REGION"], os.environ["AWS_ENDPOINT_URL"]
    client = MountpointS3Client(region, endpoint=endpoint, force_path_style=True)
    return _each_object(workload, lambda key: sum(map(len, client.get_object(bucket, key))))


def obstore_whole(workload, bucket):
    store = _obstore(bucket)
    return _each_object(workload, lambda key: len(store.get(key).bytes()))


def obstore_stream(workload, bucket):
    store = _obstore(bucket)
    return _each_object(workload, lambda key: sum(map(len, store.get(key).stream())))


def obstore_pieces(workload, bucket):
    """The pieces as they come from the socket, which are never joined."""
    store = _obstore(bucket)
    return _each_object(workload, lambda key: sum(map(len, store.get(key).stream(0))))


CLIENTS = [raydlio, s3torchconnector, obstore_whole, obstore_stream, obstore_pieces]


def _obstore(bucket):
    from obstore.store import S3Store

    return S3Store(bucket, client_options={"allow_http": True})


def _each_object(workload, read):
    keys = [f"{PREFIX}/{key}" for key in keys_of(workload)]
    return lambda: in_threads(THREADS, read, keys)


def epoch(client, workload, bucket):
    """In the client's own process: the bytes, the CPU seconds of all threads, and the seconds."""
    if client not in _readers:
        _readers[client] = client(workload, bucket)
        _readers[client]()  # Opens the connections.
    began, cpu_s = time.perf_counter(), time.process_time()
    return _readers[client](), time.process_time() - cpu_s, time.perf_counter() - began


def compare(workload, bucket, rounds):
    """Each client's median CPU seconds for a GiB, and median rate. They take turns."""
    write_dataset(workload, f"s3://{bucket}/{PREFIX}")
    spawn, epochs = multiprocessing.get_context("spawn"), {client: [] for client in CLIENTS}
    with contextlib.ExitStack() as stack:
        processes = {each: stack.enter_context(ProcessPoolExecutor(1, spawn)) for each in CLIENTS}
        for turn in range(rounds):
            for client in CLIENTS[:: -1 if turn % 2 else 1]:
                done = processes[client].submit(epoch, client, workload, bucket)
                epochs[client].append(done.result())
    (size_bytes,) = {size for each in epochs.values() for size, _, _ in each}  # All read it all.
    return {
        client: (
            statistics.median(cpu_s for _, cpu_s, _ in each) * GIB / size_bytes,
            size_bytes / statistics.median(wall_s for _, _, wall_s in each),
        )
        for client, each in epochs.items()
    }


def measure(*, rounds: int = 5):
    if not importlib.util.find_spec("s3torchconnectorclient"):
        raise Refused("a client to compare with is missing: pip install s3torchconnectorclient")
    with only_server() as server:
        for size_bytes, objects in CASES:
            workload = workload_of(size_bytes, objects, THREADS)
            figures = compare(workload, server.new_bucket(), rounds)
            for client, (cpu_s, rate) in figures.items():
                line = f"{client.__name__}: {cpu_s:.2f} CPU-s/GiB, {format_rate(rate)}"
                print(line, file=sys.stderr)
            ours, connector, *obstore = (figures[client][0] for client in CLIENTS)
            for peer, theirs in (("obstore's best", min(obstore)), ("s3torchconnector", connector)):
                what = f"Objects of {size_bytes // MIB} MiB, beside {peer}"
                yield beside(what, ours, "CPU-s/GiB", peer, theirs, at_most=1)
