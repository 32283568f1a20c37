"""The small objects of `raydlio io`, beside a bare s3dlio loop with as many threads.

The server shares the cores, so its work is part of both rates. Run .ci/install-s3-server first.
"""

import os
import secrets
import time
from collections.abc import Sequence

from benchmarks.ceiling.turns import in_a_run, in_turns
from benchmarks.common.figure import beside, median_of
from benchmarks.s3_read import in_threads, only_server
from raydlio.kinds.io.layout import SMALL_BYTES
from raydlio.rank.context import RankContext

SECONDS = 3


def bare_loop(location, threads, objects):
    """As in a round of raydlio's: HEADs of half of the new objects, and GETs of the others."""
    RankContext().open_storage(location)  # So that s3dlio has the settings that a rank gives it.
    import s3dlio

    folder = f"{location}/{secrets.token_hex(8)}"
    uris, content = [f"{folder}/{i % 4}/{i}" for i in range(objects)], os.urandom(SMALL_BYTES)
    calls = {
        "put": (lambda uri: s3dlio.put_bytes(uri, content), uris),
        "head": (s3dlio.stat, uris[::2]),
        "get": (s3dlio.get, uris[1::2]),
        "delete": (s3dlio.delete, uris),
    }
    rates = {}
    for name, (call, own) in calls.items():
        began = time.perf_counter()
        in_threads(threads, lambda uri, call=call: call(uri) is None, own)
        rates[name] = len(own) / (time.perf_counter() - began)
    return rates


def compare(location, depth, rounds):
    def work(tester):
        objects = tester.metadata().parts[0].operations
        return list(in_turns(tester.metadata, lambda: bare_loop(location, depth, objects), rounds))

    given = {"num_processes": 1, "depth": depth, "duration": SECONDS, "tests": "metadata"}
    pairs = in_a_run(work, data_dir=location, **given)
    for name in pairs[0][1]:
        what = f"{name.upper()} of 4 KiB objects, {depth} in flight"
        yield median_of(
            beside(what, part.operations_per_s, "a second", "s3dlio", theirs[name], at_least=0.95)
            for ours, theirs in pairs
            for part in ours.parts
            if part.name == name
        )


def measure(*, depths: Sequence[int] = (1, 32), rounds: int = 15):
    with only_server() as server:
        for depth in depths:
            yield from compare(f"s3://{server.new_bucket()}", depth, rounds)
