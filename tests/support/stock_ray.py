"""A cluster as `ray start` makes it, on loopback, and calling nobody."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


def free_port():
    """Below the range that the kernel hands out, so that nothing takes it while Ray starts."""
    while True:
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port := 10_002 + secrets.randbelow(9_998))).close()
            return port


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextlib.contextmanager
def stock_cluster(*flags, env=None):
    """Yields the variables that a driver needs."""
    port = free_port()
    access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), **(env or {})}
    access["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray's switch for loopback only.
    with tempfile.TemporaryDirectory(prefix="rd", dir="/tmp") as home:
        # Without this file, the head asks the cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        quiet = {
            "HOME": home,
            "PYTHONUNBUFFERED": "1",
            "RAY_worker_niceness": "0",  # Or other tests would starve its workers.
            "RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S": "200",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        # In a session of its own it would outlive a pytest that is killed.
        setpriv = ["setpriv", "--pdeathsig=TERM"] if shutil.which("setpriv") else []
        command = [
            *setpriv,
            *(Path(sys.executable).with_name("ray"), "start", "--head", "--block"),
            *("--node-ip-address=127.0.0.1", f"--port={port}", f"--temp-dir={home}"),
            *("--include-dashboard=false", "--num-gpus=0", '--resources={"TPU": 0}'),
            "--object-store-memory=200000000",
            *("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"),
            f"--ray-client-server-port={free_port()}",
            *flags,
        ]
        head = psutil.Popen(
            command,
            env=os.environ | access | quiet,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # Linux shares the CPUs among sessions. In pytest's, all of Ray would divide one share
            # with every worker and server of the tests, and miss its own fixed timeouts.
            start_new_session=True,
        )
        try:
            said = []
            for line in head.stdout:
                said.append(line)
                if "--block" in line:
                    break
            else:
                raise RuntimeError(f"`ray start` failed:\n{''.join(said)}")
            yield access | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        finally:
            for process in [*head.children(recursive=True), head]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()
