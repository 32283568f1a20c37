"""Starts a Ray node through Ray's private `Node` class: quickly, with forked workers, and with no
dashboard process. Any of these parts may change in a later Ray."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from raydlio.launch.cluster.node_spec import OBJECT_STORE_BYTES, NodeSpec, RayletEnded
from raydlio.launch.ray_private import fork_client, fork_server, quiet_agent

PRIVATE_PART_CHANGED = (ImportError, AttributeError, TypeError)
"""What `start_node` raises if this Ray's private parts have changed."""

_running: list[Any] = []  # The fork server lives as long as the pipe that its handle holds.


def start_node(spec: NodeSpec, temp_dir: str) -> str:
    """Returns the cluster's address."""
    if not os.path.exists(script := fork_client.worker_script()):
        raise ImportError(f"no {script}")
    server, worker_path = fork_server.start(temp_dir)
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class QuietNode(Node):
        def start_api_server(self, *args: object, **kwargs: object) -> None:
            """Ray starts this process even with the dashboard and usage reports off, and it then
            asks the cloud metadata addresses where it is. Nothing else in a head calls out."""

        def start_ray_processes(self) -> None:
            """Ray would give the raylet a fixed 30 s to register. The driver has its own limit."""
            super().start_ray_processes()  # type: ignore[no-untyped-call]
            while "raylet" not in dict(self.dead_processes()):  # type: ignore[no-untyped-call]
                with contextlib.suppress(RuntimeError):
                    services.get_node(self.gcs_address, self._node_id)
                    return
                time.sleep(0.05)
            raise RayletEnded("Ray's raylet ended as it started")

    # An override of a method that is gone would silently do nothing.
    for overridden in ("start_api_server", "start_ray_processes"):
        getattr(Node, overridden)
    _wrap_agent(services)
    params = RayParams(
        gcs_address=spec.head_address,
        node_ip_address=spec.ip,
        node_name=spec.name,
        num_cpus=spec.cpus,
        num_gpus=0,
        resources={"TPU": 0},  # Finding a TPU would make Ray ask Google's metadata address.
        labels=spec.all_labels,
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=temp_dir,
        worker_path=worker_path,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        no_monitor=True,
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    )
    params.update(include_log_monitor=False)
    node = QuietNode(params, head=spec.head_address is None, shutdown_at_exit=False)
    _running.extend((server, node))
    return str(node.gcs_address)


def _wrap_agent(services: Any) -> None:
    """It only saves CPU time, so a Ray without this function starts its agent as usual."""
    name = "_build_python_executable_command_memory_profileable"
    plain: Any = getattr(services, name, None)

    def python(process: str, *arguments: Any, **settings: Any) -> list[str]:
        words: list[str] = plain(process, *arguments, **settings)
        is_due = process == "dashboard_agent" and quiet_agent.__file__ not in words
        return [*words, quiet_agent.__file__] if is_due else words

    if plain:
        setattr(services, name, python)
