"""The barrier across hosts that are network namespaces, beside Open MPI's over TCP. Needs root.

Each host has one rank, and all call the barrier back to back. They share this machine's cores, so
neither side spins: raydlio's ranks block, and Open MPI's yield when idle.
"""

import contextlib
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

from benchmarks.barrier_scale import measure_us
from benchmarks.common.figure import beside, median_of
from benchmarks.common.options import AtLeast, require_programs
from raydlio.collective.topology import tree_links
from tests.support.lab import Namespace

TARGET = 1.2
PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    MPI_Init(&count, &words);
    int steps = atoi(words[1]);
    for (int step = 0; step < 20; step++) MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int step = 0; step < steps; step++) MPI_Barrier(MPI_COMM_WORLD);
    printf("%f\n", (MPI_Wtime() - began) / steps * 1e6);
    return MPI_Finalize();
}
"""
# Open MPI starts its daemons through this in place of ssh. An address picks the namespace.
AGENT = """#!/bin/sh
space=$(cat "$(dirname "$0")/$1") name=host-${1##*.}
shift
exec ip netns exec "$space" unshare --uts sh -c "hostname $name; $*"
"""


def bridged_hosts(stack, count):
    """Each namespace by its address."""
    switch = Namespace(stack)
    switch.ip("link add bridge0 type bridge")
    switch.ip("link set bridge0 up")
    hosts = {f"10.77.0.{number}": Namespace(stack) for number in range(1, count + 1)}
    for number, (address, space) in enumerate(hosts.items()):
        space.plug("eth0", f"{address}/24", switch, f"port{number}")
        switch.ip(f"link set port{number} master bridge0")
    return hosts


def open_mpi(folder, hosts):
    """The command, but for the number of steps."""
    (folder / "barrier.c").write_text(PROGRAM)
    subprocess.run(["mpicc.openmpi", "-O2", "barrier.c", "-o", "barrier"], cwd=folder, check=True)
    (folder / "agent").write_text(AGENT)
    (folder / "agent").chmod(0o755)
    for address, space in hosts.items():
        (folder / address).write_text(space.name)
    settings = {
        "plm_rsh_agent": folder / "agent",
        "pml": "ob1",
        "btl": "tcp,self",
        "btl_tcp_if_include": "eth0",
        "oob_tcp_if_include": "eth0",
        "rtc_hwloc_vmhole": "none",  # The daemons would share one file of the topology.
        "mpi_yield_when_idle": 1,
    }
    return [
        *next(iter(hosts.values())).prefix,
        *("mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "-H", ",".join(hosts)),
        *(word for name, value in settings.items() for word in ("--mca", name, str(value))),
        str(folder / "barrier"),
    ]


def measure(*, hosts: Annotated[int, AtLeast(2)] = 8, steps: int = 5000, rounds: int = 5):
    require_programs("mpicc.openmpi", "mpirun.openmpi")
    what, figures, one_each = f"A barrier across {hosts} network namespaces", [], [1] * hosts
    with contextlib.ExitStack() as stack:
        spaces = bridged_hosts(stack, hosts)
        command = open_mpi(Path(stack.enter_context(tempfile.TemporaryDirectory())), spaces)
        for _ in range(rounds):
            ours = statistics.fmean(measure_us(one_each, tree_links(one_each), steps, spaces))
            printed = subprocess.check_output([*command, str(steps)], input=b"").split()
            assert len(printed) == hosts, printed
            theirs = statistics.fmean(map(float, printed))
            figures.append(beside(what, ours, "µs", "Open MPI over TCP", theirs, at_most=TARGET))
    yield median_of(figures)
