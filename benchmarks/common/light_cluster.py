"""Many real Ray nodes on one machine, for the benchmarks of scale.

Each has its own raylet, object store and workers. Left out are Ray's two Python agents, for the
dashboard and for runtime environments: raydlio uses neither, and they are most of a node's memory.
"""

import contextlib
import os
import secrets
import signal
import sys
import tempfile
import time

from benchmarks.common.memory_guard import memory_guard
from raydlio import Observer
from raydlio.launch.cluster.node_spec import NodeSpec, apply_settings
from raydlio.launch.ray_private.embedded import start_node
from raydlio.rank.descendants import adopt_orphans, end_descendants
from raydlio.rank.limits import raise_open_files

_UNUSED_PORT = 9
_AGENTS = ("dashboard_agent_command", "runtime_env_agent_command")
_PORTS = ("metrics-agent-port", "metrics_export_port", "runtime_env_agent_port")
_SETTINGS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    # All nodes share this machine's cores, so let them talk less, and be slow to answer.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_health_check_timeout_ms": "120000",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_raylet_start_wait_time_s": "60",
}


@contextlib.contextmanager
def light_cluster(hosts):
    """Yields the options that make a job use nodes h1, h2 and so on, under the memory guard."""
    token = secrets.token_hex(32)
    apply_settings(NodeSpec(token=token))
    os.environ.update(_SETTINGS)
    raise_open_files()
    _leave_out_agents()
    adopt_orphans()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with memory_guard(), tempfile.TemporaryDirectory(prefix="rd", dir="/tmp") as temp_dir:
        try:
            address = None
            for number in range(1, hosts + 1):
                spec = NodeSpec(token=token, head_address=address, name=f"h{number}", cpus=1)
                address = start_node(spec, temp_dir)
            yield {"address": address, "startup_timeout": 600, "stall_timeout": 300}
        finally:
            end_descendants()


def _leave_out_agents():
    from ray._private import services

    start = services.start_ray_process
    replaced = dict.fromkeys(_AGENTS, 'sh -c "exec sleep infinity"')
    replaced |= dict.fromkeys((*_PORTS, "dashboard_agent_listen_port"), _UNUSED_PORT)

    def start_without_agents(command, kind, **settings):
        if kind == "raylet":
            command = [word for word in command if word[2:].partition("=")[0] not in replaced]
            command += [f"--{name}={value}" for name, value in replaced.items()]
        return start(command, kind, **settings)

    services.start_ray_process = start_without_agents


class Stages(Observer):
    """Prints each stage, and calls `at_stage` as it begins."""

    def __init__(self):
        self.began = {}
        self._origin = time.monotonic()

    def progress(self, progress):
        if progress.label not in self.began:
            self.began[progress.label] = time.monotonic() - self._origin
            print(f"[{self.began[progress.label]:6.1f} s] {progress.label}", file=sys.stderr)
            self.at_stage(progress.label)

    def at_stage(self, label):
        pass
