"""Which hosts a run gets, and their memory, as far as is known before it starts."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import psutil

from raydlio.config.host_plan import HostPlan, spread
from raydlio.config.hosts import HostSlots
from raydlio.errors import UsageError
from raydlio.launch.cluster.discovery import is_this_machine
from raydlio.launch.options import Launch
from raydlio.launch.ssh import state as ssh_state
from raydlio.runner.session import Session
from raydlio.units import GIB, counted, format_bytes

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_BUFFERS_SHARE = 0.8  # Of a host's memory.
_CORES_OF_UNSEEN_HOSTS = 4


def planned_hosts(launch: Launch, ranks: int) -> tuple[HostPlan, ...]:
    """The hosts as far as they are known without a cluster."""
    hosts, each = launch.named_hosts, launch.accelerators_per_host
    if launch.has_labels:
        is_counted = launch.num_client_hosts or each
        hosts = () if is_counted else tuple(HostSlots(host.name, None) for host in hosts)
    if hosts:
        return spread(ranks, hosts)
    count = launch.hosts_wanted(ranks) or 1
    names = (f"host{i + 1}" if count > 1 else "localhost" for i in range(count))
    return spread(ranks, [HostSlots(name, each) for name in names])


def stated_memory_bytes(each_gib: float | None, hosts: int) -> float | None:
    return None if each_gib is None else each_gib * GIB * hosts


def local_memory_bytes(launch: Launch, hosts: Sequence[HostPlan]) -> int | None:
    """This whole machine's, as MLPerf's size rule counts it, if the run has no other host."""
    address = launch.address or os.environ.get("RAY_ADDRESS", "")
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if address not in ("", "local") or is_connected or len(hosts) > 1:
        return None
    if not (address or launch.named_hosts) and ssh_state.load():  # A kept cluster would be used.
        return None
    return psutil.virtual_memory().total if is_this_machine(hosts[0].name) else None


def require_memory(group: RankGroup, buffer_bytes: int, hint: str) -> None:
    """For each rank's buffers. Fewer would fit, but the storage would not be asked the same."""
    for host, facts in zip(group.hosts, group.facts, strict=True):
        if host.ranks * buffer_bytes > _BUFFERS_SHARE * facts.memory_bytes:
            raise UsageError(
                f"the requests in flight of {counted(host.ranks, 'rank')} may take "
                f"{format_bytes(host.ranks * buffer_bytes)}, and {host.name} has "
                f"{format_bytes(facts.memory_bytes)} of memory in all",
                hint,
            )


def with_ranks_per_host(launch: Launch, ranks: int) -> Launch:
    """In place of any counts that the hosts were given."""
    names = [host.login for host in launch.named_hosts]
    return replace(launch, hosts=names or None, hostfile=None, accelerators_per_host=ranks)


def host_count(current: Session) -> int:
    launch = current.launch
    if launch.num_client_hosts:
        return launch.num_client_hosts
    if launch.names_each_host:
        return len(launch.named_hosts)
    current.connect()
    from raydlio.launch.cluster.placement import match_hosts, usable_nodes

    nodes = usable_nodes(launch)
    return len(match_hosts(launch.named_hosts, nodes) if launch.named_hosts else nodes) or 1


def a_rank_a_core(current: Session, most_each: int) -> int:
    """Ranks for every host: its count, or else as many as the smallest host has cores."""
    current.connect()
    from raydlio.launch.cluster.placement import match_hosts, own_node_id, usable_nodes

    launch = current.launch
    nodes, named = usable_nodes(launch), launch.named_hosts
    if named:
        # The autoscaler may have yet to add a host. Placing the ranks waits for it, or refuses.
        with contextlib.suppress(UsageError):
            matched = match_hosts(named, nodes, own_node_id())
            named, nodes = tuple(host for host, _ in matched), [node for _, node in matched]
    cores = min((int(node.cpus) for node in nodes), default=_CORES_OF_UNSEEN_HOSTS)
    each = launch.accelerators_per_host or max(1, min(cores, most_each))
    counts = [host.slots or each for host in named] or [each] * max(1, len(nodes))
    wanted = launch.num_client_hosts or len(counts)
    return sum(counts[:wanted]) + max(0, wanted - len(counts)) * counts[-1]
