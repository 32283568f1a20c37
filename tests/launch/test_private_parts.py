"""Ray's private parts are used in one folder only, and a slow raylet gets the flag's time."""

import os
import re
import signal
import threading
from pathlib import Path

import psutil

import raydlio
from raydlio.launch.cluster.local_node import LocalNode
from raydlio.launch.cluster.node_spec import NodeSpec
from tests.support.command import eventually

PRIVATE = re.compile(r"\bray\.(_\w+|experimental|autoscaler)|from ray import _")


def test_only_one_folder_names_a_private_part():
    package = Path(raydlio.__file__).parent
    users = {
        path.parent
        for path in package.rglob("*.py")
        if PRIVATE.search(path.read_text().replace("ray.__version__", ""))
    }
    assert users == {package / "launch/ray_private"}


def test_a_raylet_may_take_longer_than_rays_own_limit(tmp_path):
    """Ray's limit is 30 s. A clock that runs 100 times as fast makes it 0.3 s."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\nif sys.orig_argv[-1] == 'raydlio.launch.cluster.node':\n"
        "    real = time.monotonic\n    time.monotonic = lambda: 100 * real()\n"
    )
    node = LocalNode(NodeSpec(token="a" * 64), os.environ | {"PYTHONPATH": str(tmp_path)})
    try:
        below = psutil.Process(node.process.pid).children
        (raylet,) = eventually(lambda: [each for each in below() if _name(each) == "raylet"])
        raylet.send_signal(signal.SIGSTOP)
        threading.Timer(3, raylet.send_signal, [signal.SIGCONT]).start()
        assert node.address(120).startswith("127.0.0.1:")
    finally:
        node.stop()


def test_the_agent_does_not_keep_asking_for_a_dashboard():
    node = LocalNode(NodeSpec(token="a" * 64))
    try:
        node.address(120)
        log = Path(node._temp_dir, "session_latest/logs/dashboard_agent.log")
        eventually(lambda: log.exists() and re.search(r"Loaded \d+ modules", log.read_text()))
        assert "ReporterAgent" in log.read_text() and "EventAgent" not in log.read_text()
    finally:
        node.stop()


def _name(process):
    try:
        return process.name()
    except psutil.Error:
        return ""
