"""Ray as users have it: started by `ray start`, reached over ray://, older, or changed inside."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.command import eventually
from tests.support.stock_ray import free_port, listens, stock_cluster
from tests.support.tools import missing

ROOT = Path(__file__).parents[2]
FLAGS = "-m unet3d -g h100 -na 2 -dd null:// --json -p train.computation_time=0.01"
RUN = ["run", *FLAGS.split()]
SHORT = [*RUN, "train.epochs=1"]


def assert_completed(done):
    assert done.status == 0, done.stderr
    assert done.json["train"]["steps_by_rank"] == [12, 12]


def site_with(folder, code):
    """Variables that run the code in every new Python."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def test_the_oldest_ray_serves_an_own_node_and_a_users_cluster(raydlio_cli):
    if not (folder := ROOT / ".ci/tools/oldest-ray").is_dir():
        missing("the oldest Ray")
    oldest = re.search(r'"ray\[default\]>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    env = {"PYTHONPATH": str(folder)}
    with stock_cluster(env=env) as access:
        # Less than Ray's 60 s, after which it would replace a worker that had crashed.
        words = (*SHORT, "--startup-timeout=55")
        for done in (raydlio_cli(*words, env=env), raydlio_cli(*words, env=access)):
            assert_completed(done)
            assert done.json["versions"]["ray"].startswith(f"{oldest}.")
            assert "`ray start`" not in done.stderr


def test_a_changed_private_part_falls_back_to_ray_start(raydlio_cli, tmp_path):
    change = (
        "import sys\nif sys.orig_argv[-1] == 'raydlio.launch.cluster.node':\n"
        "    sys.modules['ray._private.resource_isolation_config'] = None\n"
    )
    env = site_with(tmp_path, change) | {"ROCR_VISIBLE_DEVICES": "2,3"}
    (tmp_path / "home.py").write_text(
        "import os, pathlib\ndef batches(rank, world_size, epoch):\n"
        f"    pathlib.Path({str(tmp_path / 'home')!r}).write_text(os.environ['HOME'])\n"
        "    return range(12)\n"
    )
    words = ["run", "--loader", "home.py:batches", "--step-time", 0.01, "-na", 2, "--json"]
    # Another user's head has Ray Client's usual port, or else this socket takes it.
    with socket.socket() as taken:
        if not listens(10001):
            taken.bind(("127.0.0.1", 10001))
            taken.listen()
        done = raydlio_cli(*words, env=env)
    assert_completed(done)
    assert "so it used `ray start`" in done.stderr
    assert (tmp_path / "home").read_text() == os.environ["HOME"]


@pytest.mark.slow
def test_neither_an_agent_that_fails_once_nor_amds_variable_stops_a_run(raydlio_cli, tmp_path):
    fail_once = (
        "import os, sys\nif 'dashboard/agent.py' in str(sys.orig_argv[:4]):\n"
        f"    if not os.path.exists(mark := {str(tmp_path / 'failed')!r}):\n"
        "        os.mkdir(mark)\n        os._exit(1)\n"
    )
    env = site_with(tmp_path, fail_once) | {"ROCR_VISIBLE_DEVICES": "2,3"}
    assert_completed(raydlio_cli(*SHORT, env=env))
    assert (tmp_path / "failed").exists()


@pytest.fixture(scope="module")
def users_cluster(no_call_home, tmp_path_factory):
    """A driver's variables, and the port of the ray:// address."""
    port = free_port()
    # Ray's proxy forks a server for each client, which gRPC's fork handlers may upset.
    proxy = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    with stock_cluster(f"--ray-client-server-port={port}", env=proxy) as access:
        del access["GRPC_ENABLE_FORK_SUPPORT"]  # The driver keeps the default.
        # Were a private part used, this would end the driver.
        forbid = (
            "import sys\nif 'run' in sys.orig_argv:\n"
            "    from raydlio.launch.ray_private import driver\n"
            "    driver.adjusted = driver.reload_settings = driver.allow_other_hosts = None\n"
        )
        yield access | site_with(tmp_path_factory.mktemp("site"), forbid), port


def test_a_users_cluster_is_reached_by_ray_client(users_cluster, raydlio_cli):
    env, port = users_cluster
    eventually(lambda: listens(port), 120)  # `ray start` does not wait for its proxy.
    assert_completed(raydlio_cli(*SHORT, f"--address=ray://127.0.0.1:{port}", env=env))


def test_a_users_cluster_is_reached_by_its_address(users_cluster, raydlio_cli):
    assert_completed(raydlio_cli(*SHORT, env=users_cluster[0]))


def test_a_users_stopped_gcs_is_named(users_cluster, start):
    """It spoils the cluster, so it comes last."""
    env, _ = users_cluster
    running = start(*RUN, "train.epochs=10000", env=env)
    running.wait_for("epoch 2/")
    flag = f"--gcs_server_port={env['RAY_ADDRESS'].rpartition(':')[2]}"
    (gcs,) = (p for p in psutil.Process().children(recursive=True) if _has(p, flag))
    gcs.send_signal(signal.SIGSTOP)
    done = running.finish()
    assert (done.status, done.json["status"]) == (1, "failed"), done.stderr
    assert f"error: Ray's GCS (gcs_server) at {env['RAY_ADDRESS']} has not" in done.stderr


def _has(process, word):
    try:
        return word in process.cmdline()
    except psutil.Error:
        return False


def test_a_second_job_for_another_cluster_is_refused(cluster):
    script = """if True:
        import json, raydlio
        workload = raydlio.Workload.preset("unet3d").override({"train.epochs": 1000})
        with raydlio.start(workload, data_dir="null://", num_accelerators=1) as first:
            while not first.progress.label.startswith("epoch") and not first.wait(0.1):
                pass
            try:
                raydlio.run(workload, data_dir="null://", num_accelerators=1, address="127.0.0.1:9")
            except raydlio.UsageError as error:
                print(json.dumps(error.message))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    expected = f"this process is connected to the Ray cluster at {cluster.address}, not to"
    assert json.loads(done.stdout).startswith(expected), done.stderr


@pytest.mark.parametrize("files", [3, 100])
def test_a_dead_address_is_named_whatever_the_plan(raydlio_cli, tmp_path, files):
    sizes = f"dataset.num_files_train={files}", "dataset.format=npy", "reader.batch_size=7"
    (config := tmp_path / "own.yaml").write_text("model: {name: own}")
    done = raydlio_cli("run", "--config", config, "-na", 1, "--address=127.0.0.1:9", "-p", *sizes)
    assert done.status == 1 and "error: no Ray cluster answers" in done.stderr
