"""How far the launch scales, and how long it takes."""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import raydlio
from benchmarks.common.figure import Figure, beside, medians
from benchmarks.common.light_cluster import light_cluster
from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.usage import Sampler, family_pss_bytes, processes
from raydlio.units import GIB
from tests.support.cluster import ray_cluster
from tests.support.command import RAYDLIO
from tests.support.mpi import (
    LIBRARIES,
    PYTHON_RING,
    compiled_ring,
    is_right,
    python_with,
    ring_lines,
)

START_RATIO = 1.5
_ON_LOOPBACK = ("--mca", "pml", "ob1", "--mca", "btl_tcp_if_include", "lo")
# Linux gives each session an equal share of the CPUs. Here every host's ranks are one, and all of
# Ray's nodes together are one more, which ranks that poll in MPI_Init would starve.
_POLITELY = ("sh", "-c", 'echo 19 2>/dev/null >/proc/self/autogroup; exec "$0"')


def scale(*, ranks: int = 200, nodes: int = 6, library: Literal[tuple(LIBRARIES)] = "openmpi4"):
    """MPI_Init and an allreduce on many uneven Ray nodes. Run .ci/install-mpi first."""
    counts = [ranks // nodes + (node < ranks % nodes) for node in range(nodes)]
    hosts = [f"h{node + 1}:{count}" for node, count in enumerate(counts)]
    output = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, light_cluster(nodes) as options:
        ring, raylets = compiled_ring(library, folder), len(processes("raylet"))
        cluster_bytes, began = family_pss_bytes(), time.monotonic()
        with Sampler(family_pss_bytes, 0.5) as memory:
            done = raydlio.mpirun(
                [*_POLITELY, ring], hosts=hosts, stdout=output, timeout=900, **options
            )
        job_s = time.monotonic() - began
    host_of_rank = [node for node, count in enumerate(counts) for _ in range(count)]
    is_correct = is_right(ring_lines(output.getvalue().decode()), host_of_rank)
    if done.status != "completed" or not is_correct or raylets != nodes:
        results = "right" if is_correct else "wrong"
        sys.exit(f"{done.status} on {raylets} nodes, with {results} results. {done.message}")
    what = f"`MPI_Init` and an allreduce, {ranks} ranks on {nodes} nodes"
    yield Figure(what, job_s, "s")
    yield Figure(f"{what}, memory (PSS)", max(memory.values, default=0) / GIB, "GiB")
    yield Figure(f"Of that, the {nodes} idle nodes", cluster_bytes / GIB, "GiB")


def start(*, ranks: int = 32, rounds: int = 3):
    """From the command to its exit on a running cluster, beside Open MPI's own mpirun.

    The ranks are on one host, and the two launchers take turns. Run .ci/install-mpi first.
    """
    with memory_guard(), tempfile.TemporaryDirectory() as folder, ray_cluster(["h1"]) as cluster:
        Path(folder, "ring.py").write_text(PYTHON_RING)
        env = {**os.environ, **cluster.env, "RAY_AUTH_MODE": "token"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        flags = ["-n", str(ranks), "--oversubscribe", "--allow-run-as-root", *_ON_LOOPBACK]

        def seconds(launcher, program):
            began = time.monotonic()
            text = subprocess.check_output(
                [*launcher, *flags, *program], env=env, input="", text=True
            )
            elapsed_s = time.monotonic() - began
            assert is_right(ring_lines(text), [0] * ranks), text
            return elapsed_s

        for library in ("openmpi4", "openmpi5"):
            python = python_with(library)
            theirs = python.with_name("mpirun") if library == "openmpi5" else "mpirun.openmpi"
            launchers = ([*RAYDLIO, "mpirun"], [theirs])
            for kind, program in (
                ("C", [compiled_ring(library, folder)]),
                ("mpi4py", [python, f"{folder}/ring.py"]),
            ):
                times = [[seconds(each, program) for each in launchers] for _ in range(rounds + 1)]
                ours_s, theirs_s = medians(times[1:])
                what = f"Command to exit, {ranks} ranks, Open MPI {library[-1]}, {kind}"
                yield beside(what, ours_s, "s", "mpirun", theirs_s, at_most=START_RATIO)
