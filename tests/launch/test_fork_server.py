"""Workers on raydlio's own nodes."""

import os
import random
import subprocess
import sys

import psutil
import pytest
import ray

from raydlio.jobs.session import session
from raydlio.launch import fork_client
from raydlio.launch.options import Launch


def describe_process():
    def describe(*_):
        return " ".join(psutil.Process().parent().cmdline()), random.random(), os.getpgid(0)

    return describe


@pytest.fixture
def connected(cluster):
    with session(Launch(progress=False, hosts="h1")) as current:
        current.connect()
        yield current


def test_ranks_are_forked_and_share_neither_randomness_nor_a_process_group(connected):
    with connected.crew(2) as crew:
        parents, draws, groups = zip(*crew.all(describe_process()), strict=True)
        assert list(groups) == crew.pids
    assert all("raydlio.launch.fork_server" in parent for parent in parents)
    assert draws[0] != draws[1]


def test_a_worker_with_a_runtime_env_does_its_own_imports(connected):
    task = ray.remote(runtime_env={"env_vars": {"A": "b"}})(describe_process())
    assert "raylet" in ray.get(task.remote(), timeout=120)[0]


def test_without_its_server_the_client_becomes_the_worker(tmp_path):
    command = [sys.executable, fork_client.__file__, "--help"]
    env = os.environ | {fork_client.SOCKET_VARIABLE: str(tmp_path / "gone")}
    assert "usage: default_worker.py" in subprocess.check_output(command, env=env, text=True)
