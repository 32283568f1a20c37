"""Matching hosts to Ray nodes, and reserving them with one placement group."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydlio.config.host_plan import HostPlan, spread
from raydlio.config.hosts import HostSlots
from raydlio.errors import ClusterError, UsageError
from raydlio.launch.cluster import autoscaler
from raydlio.launch.cluster.discovery import is_ray_client, is_this_machine
from raydlio.launch.cluster.monitor import ask_ray, tell_ray, while_connected
from raydlio.launch.cluster.node_spec import FALLBACK_LABEL
from raydlio.launch.options import Launch
from raydlio.launch.ranks.failures import LostError
from raydlio.launch.selector import describe, matches, parse_selector
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.progress import Observer, Progress
from raydlio.units import counted

# Ranks mostly sleep, so they may outnumber the cores, and runs may share a host.
_BUNDLE = {"CPU": 0.01}
_BUNDLE_WITHOUT_CPU = {"memory": 1024.0 * 1024}
_POLL_S = 0.25
_CROWDED_S = 5.0  # Ray takes a moment to use a new node. After this, others hold its CPUs.
_STATUS_S = 3.0  # Between two runs of `ray status`, each of which costs a CPU-second.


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


@dataclass(frozen=True)
class Placement:
    hosts: tuple[HostPlan, ...]
    nodes: tuple[Node, ...]
    group: PlacementGroup
    bundles: tuple[int, ...]
    """Each host's index in the group."""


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
            listed = _some([f"{node.name} ({node.ip})" for node in nodes])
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


def usable_nodes(launch: Launch) -> list[Node]:
    """A node without CPUs is a head that is meant to run no work."""
    selector = parse_selector(launch.node_selector)
    return [node for node in live_nodes() if node.cpus and matches(selector, node.labels)]


@contextlib.contextmanager
def placed(launch: Launch, ranks: int, observer: Observer) -> Iterator[Placement]:
    """Ranks go on nodes that are there already, or on any that a pending group calls up."""
    pairs = _choose(launch, ranks)
    if pairs:
        hosts = spread(ranks, [host for host, _ in pairs])
        if len(hosts) < len(pairs) and launch.has_labels:
            observer.note(
                f"note: --hosts stands for {len(pairs):,} nodes, and only {len(hosts):,} of them "
                f"will run the {counted(ranks, 'rank')}. Ask for more ranks to use them all."
            )
        by_name = {host.name: node for host, node in pairs}
        nodes = [by_name[host.name] for host in hosts]
        bundles = [_BUNDLE if node.cpus else _BUNDLE_WITHOUT_CPU for node in nodes]
        selectors = [{"ray.io/node-id": node.id} for node in nodes]
    else:
        bundles = [_BUNDLE] * (launch.hosts_wanted(ranks) or 1)
        selectors = [parse_selector(launch.node_selector)] * len(bundles)
    group = ask_ray(
        lambda: ray.util.placement_group(
            [dict(bundle) for bundle in bundles],
            strategy="STRICT_SPREAD",
            bundle_label_selector=selectors if any(selectors) else None,
        )
    )
    try:
        _await(group, launch, observer, nodes if pairs else [])
        bundle_of = {
            node_id: int(index)
            for index, node_id in ask_ray(lambda: ray.util.placement_group_table(group))[
                "bundles_to_node_id"
            ].items()
        }
        if not pairs:
            nodes = [node for node in live_nodes() if node.id in bundle_of]
            slots = [HostSlots(node.name, launch.accelerators_per_host) for node in nodes]
        if len(nodes) != len(bundles) or any(node.id not in bundle_of for node in nodes):
            raise LostError("a Ray node was lost as soon as it was reserved", "See `ray status`.")
        if slow := [node.name for node in nodes if FALLBACK_LABEL in node.labels]:
            observer.note(
                f"note: raydlio does not know the private parts of Ray {ray.__version__}, so it "
                f"used `ray start` on {_some(slow)}. Ranks start more slowly, and take more memory."
            )
        hosts = hosts if pairs else spread(ranks, slots)
        yield Placement(hosts, tuple(nodes), group, tuple(bundle_of[node.id] for node in nodes))
    finally:
        tell_ray(lambda: ray.util.remove_placement_group(group))


def wait_for_dead_nodes(node_ids: Collection[str], launch: Launch, observer: Observer) -> None:
    """Wait until each of these nodes answers or Ray gives it up, which may take it a minute."""
    ping: Any = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    pings = ask_ray(
        lambda: [
            ping.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(each, soft=False)
            ).remote()
            for each in while_connected(node_ids)
        ]
    )
    began, lines = time.monotonic(), WaitLines()
    while pings and time.monotonic() - began < launch.startup_timeout:
        lines.tell(observer, driver_wait(began, "Ray to find out which nodes are left"))
        pings = ask_ray(partial(ray.wait, pings, num_returns=len(pings), timeout=_POLL_S))[1]
        if launch.cancel.is_set():
            raise KeyboardInterrupt


def _choose(launch: Launch, ranks: int) -> list[tuple[HostSlots, Node]]:
    """Empty if the choice is Ray's, so that its autoscaler may add nodes."""
    if launch.named_hosts:
        return _named(launch)
    nodes, wanted = usable_nodes(launch), launch.hosts_wanted(ranks)
    is_short = len(nodes) < (wanted or 1)
    if (wanted or is_short) and autoscaler.may_grow():
        return []
    if is_short:
        raise UsageError(*_shortage(launch, wanted or 1, len(nodes)))
    return [(HostSlots(node.name, launch.accelerators_per_host), node) for node in nodes[:wanted]]


def _named(launch: Launch) -> list[tuple[HostSlots, Node]]:
    pairs = match_hosts(launch.named_hosts, live_nodes(), own_node_id())
    selector = parse_selector(launch.node_selector)
    names = {host.name for host in launch.named_hosts}
    for host, node in pairs:
        if host.name in names and not matches(selector, node.labels):
            raise UsageError(
                f"{host.name} does not match --node-selector {describe(selector)}",
                "Leave out that host, or the selector.",
            )
    pairs = [(host, node) for host, node in pairs if matches(selector, node.labels)]
    if len(pairs) < (wanted := launch.num_client_hosts or 1):
        raise UsageError(*_shortage(launch, wanted, len(pairs)))
    return pairs[: launch.num_client_hosts]


def _await(group: PlacementGroup, launch: Launch, observer: Observer, pinned: list[Node]) -> None:
    wanted, deadline = group.bundle_count, time.monotonic() + launch.startup_timeout
    short_at, asked_at, failure = time.monotonic(), 0.0, ""
    began, lines = time.monotonic(), WaitLines()
    while not ask_ray(lambda: group.wait(1)):
        if launch.cancel.is_set():
            raise KeyboardInterrupt
        alive = live_nodes() if pinned else usable_nodes(launch)
        ids = {node.id for node in alive}
        if gone := [node.name for node in pinned if node.id not in ids]:
            raise LostError(f"the Ray node of {_some(gone)} is gone", "See `ray status`.")
        is_short = len(alive) < wanted
        short_at = time.monotonic() if is_short else short_at
        is_crowded = time.monotonic() - short_at > _CROWDED_S
        awaited = "a free CPU on each host" if is_crowded else _hosts(launch, wanted)
        observer.progress(
            Progress(f"waiting for {awaited}", min(len(alive), wanted), wanted, "hosts")
        )
        lines.tell(observer, driver_wait(began, awaited))
        is_due = time.monotonic() > min(asked_at + _STATUS_S, deadline)
        if is_short and not failure and is_due and not is_ray_client():
            if failure := autoscaler.launch_failure():
                observer.note(f"note: {failure.strip()}")
            asked_at = time.monotonic()
        if time.monotonic() <= deadline:
            continue
        waited = f"{launch.startup_timeout:g} s"
        if is_short:
            message, hint = _shortage(launch, wanted, len(alive))
            raise ClusterError(
                f"{message}, after {waited}",
                f"{failure}{hint} If nodes are on their way, raise "
                "--startup-timeout; `ray status` shows them.",
            )
        raise ClusterError(
            f"for {waited}, Ray had no free CPU on {counted(wanted, 'host')} of "
            f"{_some([node.name for node in pinned or alive])}",
            "See what holds them with `ray status`, or raise --startup-timeout.",
        )


def _hosts(launch: Launch, count: int) -> str:
    labels = describe(parse_selector(launch.node_selector))
    return counted(count, "host") + (f" with {labels}" if labels else "")


def _shortage(launch: Launch, wanted: int, found: int) -> tuple[str, str]:
    hint = "Add nodes with CPUs, let the autoscaler have more workers, or ask for fewer hosts."
    nodes = live_nodes()
    for key in parse_selector(launch.node_selector):
        values = sorted({node.labels[key] for node in nodes if key in node.labels})
        hint += f" The nodes' {key} is: {_some(values)}." if values else f" No node has a {key}."
    return f"{_hosts(launch, wanted)} wanted, but the cluster has {found} to run ranks on", hint


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def _addresses(name: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None)]
    except (OSError, UnicodeError):
        return []
