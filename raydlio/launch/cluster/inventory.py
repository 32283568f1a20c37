"""The cluster's nodes, and which of them a host's name or a selector stands for."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import ray

from raydlio.config.hosts import HostSlots
from raydlio.errors import UsageError
from raydlio.launch.cluster.discovery import is_ray_client, is_this_machine
from raydlio.launch.cluster.monitor import ask_ray
from raydlio.launch.options import Launch
from raydlio.launch.selector import matches, parse_selector


@dataclass(frozen=True, kw_only=True)
class Node:
    id: str
    name: str
    """Unique in the cluster."""
    hostname: str
    ip: str
    port: int
    """Its raylet's."""
    cpus: float
    labels: Mapping[str, str]


def live_nodes() -> list[Node]:
    nodes = [
        Node(
            id=node["NodeID"],
            # A node that was given no name has its address for one.
            name=node[
                "NodeManagerHostname"
                if node["NodeName"] == node["NodeManagerAddress"]
                else "NodeName"
            ],
            hostname=node["NodeManagerHostname"],
            ip=node["NodeManagerAddress"],
            port=node["NodeManagerPort"],
            cpus=node["Resources"].get("CPU", 0),
            labels=node["Labels"],
        )
        for node in ask_ray(ray.nodes)
        if node["Alive"]
    ]
    repeats = Counter(node.name for node in nodes)
    nodes = [replace(n, name=f"{n.name}-{n.id[:6]}") if repeats[n.name] > 1 else n for n in nodes]
    return sorted(nodes, key=lambda node: (len(node.name), node.name))


def own_node_id() -> str | None:
    return None if is_ray_client() else ray.get_runtime_context().get_node_id()


def match_hosts(
    hosts: Sequence[HostSlots], nodes: Sequence[Node], here: str | None = None
) -> list[tuple[HostSlots, Node]]:
    """`key=value` stands for all nodes with that label, and any other name for one node."""
    known: dict[str, list[Node]] = {}
    for node in nodes:
        known.setdefault(node.name.lower(), []).insert(0, node)
        aliases = (node.ip, node.hostname, node.hostname.partition(".")[0])
        labels = (*node.labels.values(), *map("=".join, node.labels.items()))
        for name in {name.lower() for name in (*aliases, *labels)} - {node.name.lower()}:
            known.setdefault(name, []).append(node)

    matched: dict[str, tuple[HostSlots, Node]] = {}
    for host in hosts:
        name = host.name.rpartition("@")[2].lower()
        found = known.get(name, [])
        if not found and is_this_machine(name):
            found = [node for node in nodes if node.id == here]
        if not found and not host.is_label:
            found = [node for ip in _addresses(name) for node in known.get(ip, [])]
        if not found:
            listed = some([f"{node.name} ({node.ip})" for node in nodes])
            raise UsageError(
                f"no Ray node has the name, address or label {host.name}",
                f"The cluster's nodes are: {listed}.",
            )
        free = [node for node in found if node.id not in matched]
        if not free:
            raise UsageError(
                f"{host.name} and {matched[found[0].id][0].name} are the same Ray node",
                "Name each host once, with a count if it is to run several ranks.",
            )
        for node in free if host.is_label else free[:1]:
            matched[node.id] = (replace(host, name=node.name) if host.is_label else host, node)
    return list(matched.values())


def usable_nodes(launch: Launch, nodes: Sequence[Node] | None = None) -> list[Node]:
    """Of these, or of all. A node without CPUs is a head that is meant to run no work."""
    selector, nodes = parse_selector(launch.node_selector), live_nodes() if nodes is None else nodes
    return [node for node in nodes if node.cpus and matches(selector, node.labels)]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def _addresses(name: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None)]
    except (OSError, UnicodeError):
        return []
