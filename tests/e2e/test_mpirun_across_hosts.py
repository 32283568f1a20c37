"""Real MPI libraries on uneven hosts that are network namespaces, in a cluster kept over ssh."""

import contextlib
import os
import subprocess

import psutil
import pytest

from tests.support.command import Running, eventually
from tests.support.lab import Lab, needs_root
from tests.support.mpi import (
    LIBRARIES,
    PYTHON_RING,
    compiled_ring,
    is_right,
    python_with,
    ring_lines,
)

pytestmark = needs_root

DEAD_INTERFACE = {
    "mpich": ("-genv", "UCX_NET_DEVICES", "eth2"),
    "openmpi4": ("--mca", "btl_tcp_if_include", "eth2"),
}


@pytest.fixture(scope="module")
def lab(no_call_home):
    with contextlib.ExitStack() as stack:
        lab = Lab(stack)
        (lab.folder / "ring.py").write_text(PYTHON_RING)

        def cluster(*words):
            return Running(["cluster", *words], lab.folder, **lab.settings()).finish()

        up = cluster("up", "--hosts", "a,b")
        stack.callback(cluster, "down")
        assert up.status == 0, up.stderr
        yield lab


@pytest.fixture
def mpirun(lab, raydlio_cli):
    def run(*words, **env):
        # UCX would find that the hosts are one machine, and use shared memory between them.
        return raydlio_cli("mpirun", "--timeout", 90, *words, **lab.settings(UCX_TLS="tcp", **env))

    return run


def still_running(lab):
    found = []
    for process in lab.spaces["a"].processes() + lab.spaces["b"].processes():
        with contextlib.suppress(psutil.Error):
            words = " ".join(process.cmdline())
            found += [words] if "ring" in words or "programs.supervisor" in words else []
    return [words for words in found if "raylet" not in words and "agent.py" not in words]


@pytest.mark.parametrize("library", LIBRARIES)
def test_mpi4py_finds_its_library_and_avoids_the_dead_interface(library, lab, mpirun):
    python = python_with(library)
    path = f"{python.parent}:{os.environ['PATH']}"
    done = mpirun("-H", "b:3,a:2", "--json", "python", lab.folder / "ring.py", PATH=path)
    assert done.status == 0, done.stderr
    rows = ring_lines(done.stderr)
    assert is_right(rows, "bbbaa"), done.stderr
    assert [row["host"] for row in rows] == ["host-b"] * 3 + ["host-a"] * 2
    assert all(row["library"].startswith(library) for row in rows)
    assert done.json["ranks_by_host"] == {"b": 3, "a": 2}
    assert done.json["mpi"] == ("pmi" if library == "mpich" else "pmix")
    assert "kept to eth0, eth1, since b cannot reach a on eth2" in done.stderr


@pytest.mark.parametrize("library", LIBRARIES)
def test_two_c_programs_dealt_to_the_hosts_and_bound(library, lab, mpirun):
    ring, before = compiled_ring(library, lab.folder), bytes_sent(lab, "eth1")
    flags = "--interface eth1 -host a:3,b:2 --map-by node --bind-to hwthread:overload-allowed"
    done = mpirun(*flags.split(), "-np", 1, ring, ":", "-np", 4, ring)
    assert (done.status, done.messages) == (0, "using the cluster kept on a, b\n")
    rows = ring_lines(done.stdout)
    assert is_right(rows, "aabab")
    assert [(row["program"], row["cpus"]) for row in rows] == [(0, 1)] + [(1, 1)] * 4
    assert bytes_sent(lab, "eth1") - before > 2000  # The check of the interface takes about 600.


def bytes_sent(lab, interface):
    path = f"/sys/class/net/{interface}/statistics/tx_bytes"
    return int(subprocess.check_output([*lab.spaces["a"].prefix, "cat", path]))


@pytest.mark.parametrize("library", ["openmpi4", "openmpi5"])
def test_keys_that_no_fence_collected_are_fetched_on_demand(library, lab, mpirun):
    flags = "--interface eth0 -mca pmix_base_collect_data 0 -mca pmix_base_async_modex 1"
    done = mpirun(*flags.split(), "-H", "a:1,b:2", compiled_ring(library, lab.folder))
    assert is_right(ring_lines(done.stdout), "abb"), done.stderr


@pytest.mark.parametrize("library", DEAD_INTERFACE)
def test_a_chosen_interface_that_leads_nowhere_is_refused_before_the_start(library, lab, mpirun):
    done = mpirun(*DEAD_INTERFACE[library], "-H", "a,b", compiled_ring(library, lab.folder))
    assert (done.status, done.stdout) == (1, "")
    assert f"a cannot reach b on eth2 ({lab.address('b', 2)})" in done.stderr


def test_loopback_that_an_exclusion_lets_in_is_avoided(lab, mpirun):
    ring = compiled_ring("openmpi4", lab.folder)
    done = mpirun("--mca", "btl_tcp_if_exclude", "eth2", "-H", "a:2,b:1", ring)
    assert is_right(ring_lines(done.stdout), "aab"), done.stderr
    assert "kept to eth0, eth1, since a cannot reach b on lo" in done.stderr


def test_an_interface_that_a_host_lacks_is_named(lab, mpirun):
    ring = compiled_ring("openmpi5", lab.folder)
    done = mpirun("--mca", "btl_tcp_if_include", "ib0", "-H", "a,b", ring)
    assert done.status == 2
    assert "host a failed: btl_tcp_if_include is ib0, but this host has no such" in done.stderr


@pytest.mark.parametrize(
    ("library", "fault", "status", "cause"),
    [
        ("mpich", "abort", 42, "called MPI_Abort with code 42"),
        pytest.param(
            "openmpi4", "abort", 42, "called MPI_Abort with code 42", marks=pytest.mark.slow
        ),
        ("openmpi5", "abort", 42, "called MPI_Abort with code 42"),
        pytest.param(
            "mpich", "crash", 137, "ended with status 137 (SIGKILL)", marks=pytest.mark.slow
        ),
        ("openmpi5", "crash", 137, "ended with status 137 (SIGKILL)"),
    ],
)
def test_a_failed_rank_ends_the_job_and_leaves_nothing(library, fault, status, cause, lab, mpirun):
    ring = compiled_ring(library, lab.folder)
    done = mpirun("--interface", "eth0", "-H", "a:2,b:1", ring, fault)
    assert done.status == status, done.stderr
    assert f"error: rank 2 on b {cause}" in done.stderr
    assert ("MPI_ABORT" in done.stderr) == (fault == "abort" and library != "mpich")
    eventually(lambda: not still_running(lab), 10)
