"""Matching hosts to Ray nodes, and reserving them with one placement group."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup

from raydlio.config.hosts import HostSlots
from raydlio.errors import ClusterError, UsageError
from raydlio.launch.cluster import is_this_machine
from raydlio.launch.options import Launch
from raydlio.plan.hosts import HostPlan, spread
from raydlio.units import counted

# Ranks mostly sleep, so they may outnumber the cores, and runs may share a host.
_BUNDLE = {"CPU": 0.01}
_BUNDLE_WITHOUT_CPU = {"memory": 1024.0 * 1024}


@dataclass(frozen=True, kw_only=True)
class Node:
    id: str
    name: str
    """Unique in the cluster."""
    hostname: str
    ip: str
    cpus: float
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Placement:
    hosts: tuple[HostPlan, ...]
    nodes: tuple[Node, ...]
    group: PlacementGroup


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
            cpus=node["Resources"].get("CPU", 0),
            labels=node["Labels"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    repeats = Counter(node.name for node in nodes)
    nodes = [replace(n, name=f"{n.name}-{n.id[:6]}") if repeats[n.name] > 1 else n for n in nodes]
    return sorted(nodes, key=lambda node: (len(node.name), node.name))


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
        if not found and "=" not in name:
            found = [node for ip in _addresses(name) for node in known.get(ip, [])]
        if not found:
            listed = ", ".join(f"{node.name} ({node.ip})" for node in nodes[:20])
            raise UsageError(
                f"no Ray node has the name, address or label {host.name}",
                f"The cluster's nodes are: {listed}{', ...' if len(nodes) > 20 else ''}.",
            )
        free = [node for node in found if node.id not in matched]
        if not free:
            raise UsageError(
                f"{host.name} and {matched[found[0].id][0].name} are the same Ray node",
                "Name each host once, with a count if it is to run several ranks.",
            )
        for node in free if "=" in name else free[:1]:
            matched[node.id] = (replace(host, name=node.name) if "=" in name else host, node)
    return list(matched.values())


@contextlib.contextmanager
def placed(launch: Launch, ranks: int) -> Iterator[Placement]:
    pairs = _choose(launch)
    hosts = spread(ranks, [host for host, _ in pairs])
    by_name = {host.name: node for host, node in pairs}
    nodes = tuple(by_name[host.name] for host in hosts)
    group = ray.util.placement_group(
        [dict(_BUNDLE if node.cpus else _BUNDLE_WITHOUT_CPU) for node in nodes],
        strategy="STRICT_SPREAD",
        bundle_label_selector=[{"ray.io/node-id": node.id} for node in nodes],
    )
    try:
        deadline = time.monotonic() + launch.startup_timeout
        while not group.wait(1):
            if launch.cancel.is_set():
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"Ray had no free CPU on {', '.join(host.name for host in hosts)} for "
                    f"{launch.startup_timeout:g} s",
                    "See what holds them with `ray status`, or raise --startup-timeout.",
                )
        yield Placement(hosts, nodes, group)
    finally:
        ray.util.remove_placement_group(group)


def _choose(launch: Launch) -> list[tuple[HostSlots, Node]]:
    nodes = live_nodes()
    if launch.named_hosts:
        pairs = match_hosts(launch.named_hosts, nodes, ray.get_runtime_context().get_node_id())
    else:  # A node without CPUs is a head that is meant to run no work.
        pairs = [(HostSlots(node.name, None), node) for node in nodes if node.cpus]
    if len(pairs) < (wanted := launch.num_client_hosts or 1):
        raise UsageError(
            f"{counted(wanted, 'host')} wanted, but the cluster has {len(pairs)} to run ranks on",
            "Add nodes with CPUs to the cluster, or ask for fewer hosts.",
        )
    return pairs[: launch.num_client_hosts]


def _addresses(name: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None)]
    except (OSError, UnicodeError):
        return []
