"""A cloud for Ray's autoscaler, whose machines are `ray start` on this one. It needs only Ray."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

from ray.autoscaler.node_provider import NodeProvider

_HEAD = {"ray-node-type": "head", "ray-user-node-type": "head", "ray-node-status": "up-to-date"}
# The switch that keeps Ray on loopback also makes the command refuse to start a worker.
_RAY_ON_LOOPBACK = """
import types
from ray.scripts import scripts
constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**constants)
scripts.main()
"""


class BareProvider(NodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._lock = threading.Lock()
        self._nodes, self._tags = {}, {"head": _HEAD}

    def non_terminated_nodes(self, tag_filters):
        with self._lock:
            return ["head", *(name for name, node in self._nodes.items() if node.poll() is None)]

    def is_running(self, node_id):
        return True

    def node_tags(self, node_id):
        return self._tags[node_id]

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        for _ in range(count):
            with self._lock:
                name = f"w{len(self._nodes) + 1}"
                self._tags[name] = tags
                self._nodes[name] = self._start(name, tags["ray-user-node-type"])

    def terminate_node(self, node_id):
        import psutil  # Ray carries it.

        with contextlib.suppress(KeyError, psutil.NoSuchProcess):
            node = psutil.Process(self._nodes[node_id].pid)
            for process in [*node.children(recursive=True), node]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def _start(self, name, node_type):
        config = self.provider_config
        command = [sys.executable, "-c", _RAY_ON_LOOPBACK, "start", *config["flags"]]
        command += [f"--node-name={name}", "--num-cpus=1", "--dashboard-agent-listen-port=0"]
        if (
            name in config["own_disks"]
        ):  # Ray's folder is another than the head's, at the same path.
            (disk := Path(config["folder"], name)).mkdir()
            script = 'mount --bind "$0" "$1" && shift && exec "$@"'
            command = ["unshare", "-m", "sh", "-c", script, disk, config["temp_dir"], *command]
        with Path(config["folder"], f"{name}.log").open("w") as log:
            identity = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": node_type}
            # Only the head has keys to the storage.
            environ = {n: v for n, v in os.environ.items() if n not in config["heads_own"]}
            return subprocess.Popen(command, env=environ | identity, stdout=log, stderr=log)
