"""How fast ObjectStorage reads, as a share of a bare s3dlio loop with as many threads.

Run from the checkout, after .ci/install-s3-server:  python -m benchmarks.s3_read
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from raydlio.storage.base import Lane, StorageOptions
from raydlio.storage.registry import open_storage
from raydlio.units import KIB, MIB, format_bytes, format_rate
from tests.support.s3 import running_server

TARGET = 0.9
CASES = [  # Object size, objects, threads.
    (4 * KIB, 512, 8),
    (128 * KIB, 512, 1),
    (128 * KIB, 512, 16),
    (128 * KIB, 512, 256),
    (8 * MIB, 16, 4),
]


def bytes_per_s(pool, threads, read, objects, seconds):
    def loop(thread):
        lane, number, total = Lane(16 * MIB), thread, 0
        while time.perf_counter() < began + seconds:
            total += read(number % objects, lane)
            number += threads
        return total

    began = time.perf_counter()
    return sum(pool.map(loop, range(threads))) / (time.perf_counter() - began)


def compare(storage, size_bytes, objects, threads, rounds, seconds):
    """The median rate of each reader, and the ratio of each round."""
    import s3dlio  # After the storage has set it up, so that both readers have the same settings.

    keys = [f"{size_bytes}/{number}" for number in range(objects)]
    uris = [storage.uri(key) for key in keys]
    for key in keys:
        storage.write(key, [os.urandom(size_bytes)])

    def bare(number, lane):
        return len(s3dlio.get(uris[number]))

    def ours(number, lane):
        with storage.open(keys[number], lane) as source:
            return sum(map(len, source.chunks()))

    rates = {bare: [], ours: []}
    with ThreadPoolExecutor(threads) as pool:
        bytes_per_s(pool, threads, ours, objects, seconds)  # Opens the connections.
        for turn in range(rounds):
            for read in (bare, ours) if turn % 2 else (ours, bare):
                rates[read].append(bytes_per_s(pool, threads, read, objects, seconds))
    ratios = [a / b for a, b in zip(rates[ours], rates[bare], strict=True)]
    return statistics.median(rates[bare]), statistics.median(rates[ours]), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each reader in a round")
    arguments = parser.parse_args()
    if arguments.rounds < 2 or arguments.seconds <= 0:
        parser.error("use at least 2 rounds, of more than 0 seconds")
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
        del os.environ[name]  # Only the server started here is to be reached.
    met = True
    with running_server() as server:
        os.environ.update(server.env)
        storage = open_storage(f"s3://{server.new_bucket()}", StorageOptions(whole_reads=True))
        print(f"{'object':>10} {'threads':>7} {'s3dlio':>14} {'raydlio':>14}  ratio (quartiles)")
        for size_bytes, objects, threads in CASES:
            bare, ours, ratios = compare(
                storage, size_bytes, objects, threads, arguments.rounds, arguments.seconds
            )
            low, ratio, high = statistics.quantiles(ratios)
            met &= ratio >= TARGET
            print(
                f"{format_bytes(size_bytes):>10} {threads:>7} {format_rate(bare):>14} "
                f"{format_rate(ours):>14}  {ratio:5.0%} ({low:.0%} to {high:.0%})",
                flush=True,
            )
    print(f"The target of {TARGET:.0%} is {'met' if met else 'missed'}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
