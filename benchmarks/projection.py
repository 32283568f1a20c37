"""What 16,000 accelerators on 2,000 hosts would take, projected from costs measured here.

Times are CPU times, which do not depend on how few cores this machine has. Real ranks on a few
nodes give the cost of starting a host, to Ray's head and to the driver. To that is added a task on
a new worker for each host, as on a cluster that raydlio did not start. The stages before the first
step, the heartbeats and the driver's memory are measured at full size, on stand-in hosts.

While the ranks start, the driver, the GCS and the head's raylet share the head's cores, and go no
faster than the busiest of the driver, the raylet and the GCS's main thread. Then each wave of ranks
is given the time of its imports, and the stages follow one by one. The wait for the autoscaler's
nodes, for an install and for the storage is not included.

A barrier is a round trip for each level of the tree. One level is measured as a parent with all of
its children, on this machine's cores; between hosts, the network's round trip is added.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np

from benchmarks.barrier_scale import depth, measure_us
from benchmarks.common.figure import Figure
from benchmarks.common.head import PARTS, Head
from benchmarks.common.light_cluster import light_cluster
from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import AtLeast
from raydlio.collective.topology import tree_links
from raydlio.launch.options import Launch
from raydlio.runner.session import session
from raydlio.units import GIB, KIB

FAN_OUT = 8
TASKS = 12
RANKS_IMPORTS = (
    "import ray._private.workers.default_worker, raydlio.kinds.training.rank\n"
    "from raydlio.launch.ranks.actor import load_backend; load_backend()"
)


def real_costs(hosts, per_host, rounds):
    """For one more host: the head's CPU seconds to start it and for one task, and what it holds."""
    with light_cluster(hosts + 1) as options, session(Launch(progress=False, **options)) as current:
        current.connect()
        head, names = Head(), [f"h{number + 2}" for number in range(hosts)]

        def started(names):
            launch = replace(current.launch, hosts=names)
            child = current.child(launch, None, current.observer)
            return child.start_ranks(per_host * len(names), checked=False)

        def start_s(names):
            used = head.meter()
            with started(names):
                return used()

        with started(names[:1]):  # It pays for the imports, and stays so that no memory is reused.
            before = head.held()
            with started(names[1:]):
                held = (head.held() - before) / (hosts - 1)
        starts, tasks = [], []
        for _ in range(rounds):
            head.learn_idle()
            starts.append((start_s(names) - start_s(names[:1])) / (hosts - 1))
            head.learn_idle()
            tasks.append(task_s(head, names))
    return *np.maximum(np.median([starts, tasks], axis=1), 0), np.maximum(held, 0)


def task_s(head, names):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ids = [node["NodeID"] for node in ray.nodes() if node["NodeName"] in names]
    task = ray.remote(num_cpus=0, max_calls=1)(lambda: None)
    on_node = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(each, soft=False))
        for each in ids
    ]
    ray.get(on_node[0].remote(), timeout=600)
    used = head.meter()
    ray.get([on_node[number % len(ids)].remote() for number in range(TASKS)], timeout=600)
    return used() / TASKS


def full_size_costs(ranks, per_host):
    with tempfile.TemporaryDirectory(prefix="raydlio-bench-") as folder:
        call = f"from benchmarks.stand_in_hosts import simulate; simulate{ranks, per_host, folder}"
        if subprocess.call([sys.executable, "-c", call]):
            sys.exit("The run with stand-ins failed.")
        return json.loads(Path(folder, "costs.json").read_text())


def imports_s():
    """The CPU time with which a rank starts where it is not forked."""
    child = subprocess.Popen([sys.executable, "-c", RANKS_IMPORTS])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("A rank's imports failed.")
    return usage.ru_utime + usage.ru_stime


def level_us(hosts):
    return statistics.median(measure_us(hosts, tree_links(hosts, FAN_OUT), 2000))


def measure(
    *,
    accelerators: Annotated[int, AtLeast(64)] = 16_000,
    per_host: int = 8,
    head_cores: Annotated[int, "of the projected cluster's head"] = 4,
    round_trip_us: Annotated[float, "between two hosts", AtLeast(0)] = 100,
    hosts: Annotated[int, "the most that are started here", AtLeast(2)] = 4,
    rounds: int = 5,
):
    children = min(FAN_OUT, hosts * per_host - 1)
    with memory_guard():  # These fork, so they come before Ray.
        within_us = level_us([children + 1]) * FAN_OUT / children
        across_us = level_us([1] * (children + 1)) * FAN_OUT / children
    rank_s, run = imports_s(), full_size_costs(accelerators, per_host)
    start_s, supply_s, held = real_costs(hosts, per_host, rounds)

    from raydlio.launch.ranks.group import POLL_S, beat_interval_s
    from raydlio.launch.ranks.startup import wave_size

    all_hosts, what = -(-accelerators // per_host), f"Measured for each host of {per_host} ranks:"
    for name, cpu_s in zip((*PARTS, "the GCS's main thread"), start_s + supply_s, strict=True):
        yield Figure(f"{what} CPU time of {name} to start it", float(cpu_s) * 1e3, "ms")
    for name, (size_bytes, files) in zip(PARTS, held.tolist(), strict=False):
        yield Figure(f"{what} Ray's memory in {name}", size_bytes / KIB, "KiB")
        yield Figure(f"{what} open files of {name}", files)
    yield Figure("Measured: a rank's own CPU time to start, where it is not forked", rank_s, "s")
    what = f"Measured with stand-ins for {all_hosts:,} hosts:"
    yield Figure(f"{what} stages before the first step", run["stages"])
    yield Figure(f"{what} the driver's CPU time for them", run["stages_s"], "s")
    yield Figure(f"{what} the driver's CPU time to hear every rank", run["beat_s"], "s")
    yield Figure(f"{what} the driver's peak memory", run["peak_bytes"] / GIB, "GiB")

    driver_s, gcs_s, raylet_s, gcs_main_s = (all_hosts * (start_s + supply_s)).tolist()
    waves = -(-accelerators // wave_size(all_hosts)) + 1  # The tasks are one more.

    def first_step_s(cores):
        head_s = max((driver_s + gcs_s + raylet_s) / cores, driver_s, gcs_main_s, raylet_s)
        return head_s + waves * (rank_s + POLL_S) + run["stages_s"]

    heard_s = max(beat_interval_s(all_hosts, Launch().stall_timeout), run["beat_s"] + POLL_S)
    inner, outer = depth(tree_links([per_host])), depth(tree_links([1] * all_hosts))
    barrier_us = inner * within_us + outer * (across_us + round_trip_us)
    (driver_bytes, _), (gcs_bytes, gcs_files) = (all_hosts * held).tolist()
    what = f"Projected for {accelerators:,} on {all_hosts:,} hosts:"
    on_head = f"{what} first step, with {head_cores} cores on the head"
    yield Figure(on_head, first_step_s(head_cores), "s", at_most=120)
    yield Figure(f"{what} first step, if the head had one core", first_step_s(1), "s")
    yield Figure(f"{what} every rank is heard every", heard_s, "s", at_most=2)
    yield Figure(f"{what} one barrier", barrier_us / 1000, "ms")
    driver_gib = (run["peak_bytes"] + driver_bytes) / GIB
    yield Figure(f"{what} the driver's memory", driver_gib, "GiB", at_most=2)
    yield Figure(f"{what} the GCS's memory", gcs_bytes / GIB, "GiB")
    yield Figure(f"{what} the GCS's open files", gcs_files)
