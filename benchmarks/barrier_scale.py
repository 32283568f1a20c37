"""How the barrier's latency grows with the number of ranks.

Each rank is a forked process with the real transport and no Ray. Ranks form uneven "hosts": Unix
sockets within one, loopback TCP between them. They call barrier() back to back, and the figures
are the time of one call, over all ranks and steps.

All ranks share this machine's cores. Once they outnumber the cores, a step costs the sum of their
work, so expect a steady time for each. On real hosts, the time follows the depth instead.
"""

import itertools
import multiprocessing
import os
import statistics
import sys
import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Annotated, Any

from benchmarks.common.figure import Figure
from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import (
    AtLeast,
    Refused,
)
from raydlio.collective.topology import Links, Listener, tree_links
from raydlio.collective.tree import Membership, Peer, SocketTree
from raydlio.errors import BarrierError
from raydlio.rank.limits import raise_open_files
from tests.support.lab import Namespace

RANKS = (8, 32, 128, 256, 576, 1024)
HOST_SIZES = (5, 3, 8, 11, 13)
WARM_UP_STEPS = 20
PATIENCE_S = 300.0


def uneven_hosts(ranks: int) -> list[int]:
    hosts: list[int] = []
    sizes = itertools.cycle(HOST_SIZES)
    while left := ranks - sum(hosts):
        hosts.append(min(left, next(sizes)))
    return hosts


def depth(links: Sequence[Links]) -> int:
    depths: list[int] = []
    for own in links:
        depths.append(0 if own.parent is None else depths[own.parent] + 1)
    return max(depths)


def receive(pipe: Connection) -> Any:
    if not pipe.poll(PATIENCE_S):
        sys.exit(f"No answer within {PATIENCE_S:g} s. Try fewer --steps.")
    message = pipe.recv()
    if isinstance(message, BarrierError):
        sys.exit(str(message))
    return message


def run_rank(pipe: Connection, steps: int, address: str, space: Namespace | None) -> None:
    if space:
        space.enter()
    try:
        listener = Listener(address)
        pipe.send(listener.endpoint)
        with closing(SocketTree(receive(pipe), listener, connect_timeout_s=60)) as tree:
            times_ns = array("q")
            for _ in range(WARM_UP_STEPS + steps + 1):
                began_ns = time.perf_counter_ns()
                tree.barrier()
                times_ns.append(time.perf_counter_ns() - began_ns)
        # The last step competes with the ranks that are already exiting.
        pipe.send(times_ns[WARM_UP_STEPS:-1])
    except BarrierError as error:
        pipe.send(error)


def measure_us(
    hosts: Sequence[int],
    links: Sequence[Links],
    steps: int,
    spaces: Mapping[str, Namespace] | None = None,
) -> list[float]:
    """`spaces` has each rank's address and network namespace."""
    context = multiprocessing.get_context("fork")
    processes, pipes = [], []
    try:
        for place in spaces.items() if spaces else [("127.0.0.1", None)] * len(links):
            ours, theirs = context.Pipe()
            process = context.Process(target=run_rank, args=(theirs, steps, *place))
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        names = [f"host-{index}" for index, count in enumerate(hosts) for _ in range(count)]
        peers = [Peer(rank, names[rank], receive(pipe)) for rank, pipe in enumerate(pipes)]
        token = os.urandom(32)
        for me, own, pipe in zip(peers, links, pipes, strict=True):
            parent = None if own.parent is None else peers[own.parent]
            pipe.send(Membership(me, parent, tuple(peers[rank] for rank in own.children), token))
        return [time_ns / 1000 for pipe in pipes for time_ns in receive(pipe)]
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def measure(
    *,
    ranks: Annotated[Sequence[int], AtLeast(2)] = RANKS,
    steps: Annotated[int, AtLeast(2)] = 300,
    fan_out: Annotated[int, AtLeast(2)] = 8,
):
    most_files = raise_open_files()
    if most_files < (needed_files := 3 * max(ranks) + 64):
        raise Refused(f"this needs {needed_files} open files, and ulimit -Hn is {most_files}")
    with memory_guard():
        for count in ranks:
            hosts = uneven_hosts(count)
            links = tree_links(hosts, fan_out)
            times_us = measure_us(hosts, links, steps)
            median_us = statistics.median(times_us)
            p99_us = statistics.quantiles(times_us, n=100, method="inclusive")[-1]
            what = f"A barrier of {count:,} processes"
            yield Figure(f"{what}, median", median_us / 1000, "ms")
            yield Figure(f"{what}, p99", p99_us / 1000, "ms")
            yield Figure(f"{what}, for each", median_us / count, "µs")
            yield Figure(f"{what}, depth of the tree", depth(links))
