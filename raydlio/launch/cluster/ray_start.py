"""Starts a Ray node with the public `ray start`, for a Ray whose private parts have changed."""

from __future__ import annotations

import os
import site
import socket
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

from raydlio.launch.cluster.node_spec import (
    FALLBACK_LABEL,
    OBJECT_STORE_BYTES,
    NodeSpec,
    RayletEnded,
)

_REAL_HOME = "RAYDLIO_HOME"


def ray_command(*words: str) -> list[str]:
    """The `ray` program of this Python, which need not be on the PATH."""
    (script,) = entry_points(group="console_scripts", name="ray")
    code = f"import {script.module} as script; script.{script.attr}()"
    return [sys.executable, "-P", "-c", code, *words]


def start_node(spec: NodeSpec, temp_dir: str) -> str:
    """Returns the cluster's address. Ray's processes stay behind, as descendants of this one."""
    labels = ",".join(map("=".join, (spec.all_labels | {FALLBACK_LABEL: "true"}).items()))
    words = [
        *("start", "--block", "--num-gpus=0", '--resources={"TPU": 0}', f"--labels={labels}"),
        *(f"--node-ip-address={spec.ip}", f"--object-store-memory={OBJECT_STORE_BYTES}"),
        *("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"),
        *([f"--node-name={spec.name}"] if spec.name else []),
        *([f"--num-cpus={spec.cpus}"] if spec.cpus is not None else []),
    ]
    if address := spec.head_address:
        words.append(f"--address={address}")
    else:
        family = socket.AF_INET6 if ":" in spec.ip else socket.AF_INET
        with (
            socket.create_server((spec.ip, 0), family=family) as one,
            socket.create_server((spec.ip, 0), family=family) as other,
        ):
            port, client_port = one.getsockname()[1], other.getsockname()[1]
        address = f"[{spec.ip}]:{port}" if ":" in spec.ip else f"{spec.ip}:{port}"
        words += ["--head", f"--port={port}", f"--temp-dir={temp_dir}", "--include-dashboard=false"]
        # Ray Client cannot be turned off, and ends the head if another user has its usual port.
        words.append(f"--ray-client-server-port={client_port}")
    # Unless this file is in its home folder, a head asks the cloud metadata addresses where it is.
    Path(temp_dir, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HOME": temp_dir,
        _REAL_HOME: os.path.expanduser("~"),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
    log = Path(temp_dir, "ray-start.log")
    with log.open("w") as output:
        ray = subprocess.Popen(
            ray_command(*words), env=os.environ | variables, stdout=output, stderr=output
        )
    while "--block" not in log.read_text(errors="replace"):  # Its last paragraph.
        try:
            status = ray.wait(0.1)
        except subprocess.TimeoutExpired:
            continue
        printed = log.read_text(errors="replace")
        error = RayletEnded if "timed out during startup" in printed else RuntimeError
        raise error(f"`ray start` ended with status {status}: {printed[-1000:].strip()}")
    return address


def restore_home() -> None:
    """In a rank on such a node, so that it finds ~/.aws and the like."""
    if home := os.environ.pop(_REAL_HOME, None):
        os.environ["HOME"] = home
