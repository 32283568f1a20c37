"""What 10,000 and 100,000 accelerators would take, projected from costs measured here.

Start-up is counted in CPU time, which does not depend on how few cores this machine has. The driver
and Ray's GCS work for every rank, and are taken to use one core, in turn. The ranks start on their
own hosts, a core each, in waves. The wait for the autoscaler's nodes is not included.

A barrier is a round trip for each level of the tree. One level is measured as a parent with all of
its children, on this machine's cores; between hosts, the network's round trip is added.
"""

import statistics
import time
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import psutil

from benchmarks.barrier_scale import depth, measure_us
from benchmarks.common.figure import Figure
from benchmarks.common.light_cluster import light_cluster
from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import (
    AtLeast,
)
from benchmarks.common.usage import processes
from raydlio.collective.topology import tree_links
from raydlio.launch.options import Launch
from raydlio.runner.session import session
from raydlio.units import GIB, KIB

FAN_OUT = 8
FEW_RANKS = 2
CALLS = 50
PROCESSES = ("the driver", "the GCS")


def usage(process):
    """CPU seconds, open files and bytes of memory."""
    return sum(process.cpu_times()[:2]), process.num_fds(), process.memory_full_info().uss


def costs(ranks):
    """The usage of one more rank in the driver and in the GCS, the CPU seconds of the rank's own
    start, and the driver's for one call."""
    with light_cluster(1) as options, session(Launch(progress=False, **options)) as current:
        current.connect()
        both, used = (psutil.Process(), *processes("gcs_server")), {}
        for count in (1, FEW_RANKS, ranks):  # The first group pays for the imports.
            before = np.array([*map(usage, both)])
            with current.start_ranks(count) as group:
                used[count] = np.array([*map(usage, both)])
                used[count][:, 0] -= before[:, 0]
                rank_s = statistics.median(usage(each)[0] for each in processes("ray::Rank"))
                began_s = time.process_time()
                for _ in range(CALLS):
                    group.all(bool)
                call_s = (time.process_time() - began_s) / CALLS / count
    return np.maximum(used[ranks] - used[FEW_RANKS], 0) / (ranks - FEW_RANKS), rank_s, call_s


def level_us(hosts):
    return statistics.median(measure_us(hosts, tree_links(hosts, FAN_OUT), 2000))


def measure(
    *,
    accelerators: Sequence[int] = (10_000, 100_000),
    per_host: int = 8,
    round_trip_us: Annotated[float, "between two hosts", AtLeast(0)] = 100,
    ranks: Annotated[int, "the most that are started here", AtLeast(FEW_RANKS + 1)] = 32,
):
    children = min(FAN_OUT, ranks - 1)
    with memory_guard():  # These fork, so they come before Ray.
        within_us = level_us([children + 1]) * FAN_OUT / children
        across_us = level_us([1] * (children + 1)) * FAN_OUT / children
    each, rank_s, call_s = costs(ranks)

    from raydlio.launch.ranks.startup import wave_size

    for name, (cpu_s, files, size_bytes) in zip(PROCESSES, each.tolist(), strict=True):
        yield Figure(f"Measured for each rank: {name}'s CPU time to start it", cpu_s * 1e3, "ms")
        yield Figure(f"Measured for each rank: {name}'s memory", size_bytes / KIB, "KiB")
        yield Figure(f"Measured for each rank: {name}'s open files", files)
    yield Figure("Measured for each rank: its own CPU time to start", rank_s, "s")
    yield Figure("Measured for each rank: the driver's CPU time for a call", call_s * 1e6, "µs")
    yield Figure("Measured: one level of the barrier within a host", within_us, "µs")
    yield Figure("Measured: one level of the barrier over TCP", across_us, "µs")
    for total in accelerators:
        hosts = -(-total // per_host)
        waves = -(-total // wave_size(hosts))
        inner, outer = depth(tree_links([per_host])), depth(tree_links([1] * hosts))
        start_up_s = total * float(each[:, 0].sum()) + waves * rank_s
        barrier_us = inner * within_us + outer * (across_us + round_trip_us)
        what = f"Projected for {total:,}:"
        yield Figure(f"{what} start-up", start_up_s / 60, "minutes")
        yield Figure(f"{what} one call to every rank", total * call_s, "s")
        yield Figure(f"{what} one barrier", barrier_us / 1000, "ms")
        for name, (_, files, size_bytes) in zip(PROCESSES, (total * each).tolist(), strict=True):
            yield Figure(f"{what} {name}'s memory", size_bytes / GIB, "GiB")
            yield Figure(f"{what} {name}'s open files", files)
