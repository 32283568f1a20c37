"""A head on loopback with Ray's real job server and autoscaler, whose cloud is this machine.

Run as a module, this is that head. It ends its descendants when its standard input closes.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from ray.autoscaler.node_provider import NodeProvider

from raydlio.launch.cluster.local_node import LocalNode
from raydlio.launch.cluster.node_spec import SETTINGS, NodeSpec
from raydlio.rank.descendants import adopt_orphans, end_descendants

MAX_WORKERS = 3
IDLE_S = 4
_HEAD = {"ray-node-type": "head", "ray-user-node-type": "head", "ray-node-status": "up-to-date"}


class LocalProvider(NodeProvider):
    """Starts and ends local nodes by process id. A file for each tells the tests its pid."""

    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._folder = Path(provider_config["folder"])
        self._lock = threading.Lock()
        self._nodes, self._tags, self._made = {}, {"head": _HEAD}, 0

    def non_terminated_nodes(self, tag_filters):
        with self._lock:
            for name, node in list(self._nodes.items()):
                if node.process.poll() is not None:
                    del self._nodes[name]
                    (self._folder / f"{name}.pid").unlink()
            return ["head", *self._nodes]

    def is_running(self, node_id):
        return True

    def node_tags(self, node_id):
        return self._tags[node_id]

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        if labels["pool"] == "scarce":
            raise RuntimeError("out of quota")
        for _ in range(count):
            with self._lock:
                self._made += 1
                name = f"w{self._made}"
                spec = NodeSpec(
                    token=os.environ["RAY_AUTH_TOKEN"],
                    head_address=self.provider_config["head_address"],
                    name=name,
                    cpus=1,
                    labels=labels,
                )
                identity = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": "client"}
                self._tags[name] = tags
                self._nodes[name] = node = LocalNode(spec, os.environ | identity)
                (self._folder / f"{name}.pid").write_text(str(node.process.pid))
            threading.Thread(target=self._name_head, args=(node,), daemon=True).start()

    def _name_head(self, node):
        """As `ray start` does. Or a job on this node would take any cluster on this machine."""
        from ray._private.utils import write_ray_address

        node.address(120)
        write_ray_address(self.provider_config["head_address"], node._temp_dir)

    def terminate_node(self, node_id):
        if node := self._nodes.get(node_id):
            node.stop()


@dataclass
class Head:
    address: str
    jobs_url: str
    token: str
    folder: Path
    pid: int

    @property
    def env(self):
        return {"RAY_ADDRESS": self.address, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}

    def workers(self):
        """Each worker that the autoscaler has started and not yet ended, with its process id."""
        found = {}
        for file in self.folder.glob("*.pid"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                found[file.stem] = int(file.read_text())
        return found


@contextlib.contextmanager
def autoscaling_cluster(folder, environ):
    """`environ` is added to the head's, as a Kubernetes Secret would be."""
    token = secrets.token_hex(32)
    temp_dir = Path(os.environ["RAY_TMPDIR"], "a")
    temp_dir.mkdir(exist_ok=True)
    env = {
        **os.environ,
        **SETTINGS,
        **environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "RAY_AUTH_TOKEN": token,
        "RAY_TMPDIR": str(temp_dir),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": "head",
        "RAY_NODE_TYPE_NAME": "head",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "AUTOSCALER_METRIC_PORT": str(_free_port()),
        "DASHBOARD_METRIC_PORT": str(_free_port()),
        "RAY_health_check_period_ms": "1000",
    }
    with (folder / "head.log").open("w") as log:
        head = subprocess.Popen(
            [sys.executable, "-m", __name__, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            cwd=folder,
            start_new_session=True,  # For a share of the CPUs of its own, as in `stock_ray`.
        )
    try:
        answer = head.stdout.readline()
        assert answer, (folder / "head.log").read_text()
        yield Head(*json.loads(answer), token, folder, head.pid)
    finally:
        head.communicate(timeout=60)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _config(folder, address):
    client = {"resources": {"CPU": 1}, "labels": {"pool": "clients"}, "max_workers": MAX_WORKERS}
    return {
        "cluster_name": "test",
        "max_workers": MAX_WORKERS,
        "idle_timeout_minutes": IDLE_S / 60,
        "provider": {
            "type": "external",
            "module": "tests.support.autoscaling.LocalProvider",
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "folder": str(folder),
            "head_address": address,
        },
        "cluster_synced_files": [],
        "file_mounts": {},
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "head_node_type": "head",
        "available_node_types": {
            "head": {"node_config": {}, "resources": {"CPU": 0}, "max_workers": 0},
            "client": {"node_config": {}, **client},
            "scarce": {"node_config": {}, **client, "labels": {"pool": "scarce"}},
        },
    }


def _start_head(folder):
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig
    from ray._private.utils import write_ray_address

    port = _free_port()
    config = folder / "autoscaling.yaml"
    config.write_text(json.dumps(_config(folder, f"127.0.0.1:{port}")))
    params = RayParams(
        node_ip_address="127.0.0.1",
        node_name="head",
        gcs_server_port=port,
        num_cpus=0,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=100 * 2**20,
        include_dashboard=True,
        dashboard_host="127.0.0.1",
        dashboard_port=_free_port(),
        dashboard_agent_listen_port=_free_port(),
        autoscaling_config=str(config),
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    )
    params.update(include_log_monitor=False)
    node = Node(params, head=True, shutdown_at_exit=False)
    # As `ray start` does. Without it, a job would take any cluster that it finds on this machine.
    write_ray_address(node.gcs_address, node.get_temp_dir_path())
    return node, [node.gcs_address, f"http://{node.webui_url}"]


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    adopt_orphans()
    try:
        node, addresses = _start_head(Path(sys.argv[1]))
        print(json.dumps(addresses), file=answers, flush=True)
        sys.stdin.read()
    finally:
        end_descendants()
    os._exit(0)
