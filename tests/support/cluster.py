"""A real Ray cluster of three nodes on loopback, shared by the whole suite."""

import contextlib
import os
import secrets
from dataclasses import dataclass

from raydlio.launch.cluster.local_node import LocalNode
from raydlio.launch.cluster.node_spec import NodeSpec

HOSTS = ("h1", "h2", "h3")


@dataclass
class Cluster:
    address: str
    token: str
    stack: contextlib.ExitStack

    @property
    def env(self):
        """What a driver needs to use this cluster."""
        return {"RAY_ADDRESS": self.address, "RAY_AUTH_TOKEN": self.token}

    def add_node(self, name, environ=None, **spec):
        """It starts in the background; `node.address(timeout)` waits for it."""
        spec = NodeSpec(token=self.token, head_address=self.address, name=name, cpus=1, **spec)
        node = LocalNode(spec, {**os.environ, **(environ or {})})
        self.stack.callback(node.stop)
        return node


@contextlib.contextmanager
def ray_cluster(hosts=HOSTS):
    """Every node but the first has stale storage variables, as a shell profile might leave."""
    token = secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        head = LocalNode(NodeSpec(token=token, name=hosts[0], cpus=2, labels={"rack": "a"}))
        stack.callback(head.stop)
        cluster = Cluster(head.address(120), token, stack)
        stale = {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9", "AWS_SECRET_ACCESS_KEY": "stale"}
        stale["AZURE_CLIENT_ID"] = "workers"  # But for this one, which a platform gives.
        for node in [cluster.add_node(name, stale, labels={"rack": "b"}) for name in hosts[1:]]:
            node.address(120)
        yield cluster
