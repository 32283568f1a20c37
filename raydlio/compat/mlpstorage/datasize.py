"""`datasize`: the dataset that MLPerf Storage's rule asks of these hosts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from raydlio.config.host_plan import HostPlan
from raydlio.config.workload import Workload
from raydlio.kinds.training.sizing import DatasetSize, size_dataset
from raydlio.launch.options import Launch
from raydlio.runner.hosts import local_memory_bytes, planned_hosts, stated_memory_bytes
from raydlio.runner.session import session


@dataclass(frozen=True, kw_only=True)
class Sizing(DatasetSize):
    ranks: int
    num_hosts: int
    total_memory_bytes: int
    memory_measured: bool


def datasize(
    workload: Workload, ranks: int, host_memory_gib: float | None, launch: Launch
) -> Sizing:
    """Without a figure, the hosts are asked for their memory."""
    hosts = planned_hosts(launch, ranks)
    count = max(len(hosts), named_host_count(launch) if host_memory_gib else 0)
    memory_bytes = stated_memory_bytes(host_memory_gib, count) or local_memory_bytes(launch, hosts)
    if memory_bytes is None:
        memories = _ask_hosts(launch, ranks, hosts)
        count, memory_bytes = len(memories), sum(memories)
    return Sizing(
        **vars(size_dataset(workload, ranks, memory_bytes)),
        ranks=ranks,
        num_hosts=count,
        total_memory_bytes=round(memory_bytes),
        memory_measured=host_memory_gib is None,
    )


def named_host_count(launch: Launch) -> int:
    """mlpstorage counts the memory of all these, even of those that get no rank."""
    return launch.num_client_hosts or (len(launch.named_hosts) if launch.names_each_host else 0)


def _ask_hosts(launch: Launch, ranks: int, hosts: tuple[HostPlan, ...]) -> list[int]:
    """One rank on each host that the run would use, however many ranks the run has."""
    names = [host.name for host in launch.named_hosts]
    is_known = launch.names_each_host
    count = len(hosts) if is_known else launch.hosts_wanted(ranks)
    asking = replace(
        launch,
        hosts=[host.name for host in hosts] if is_known else names,
        hostfile=None,
        num_client_hosts=count,
        accelerators_per_host=None,
    )
    with session(asking) as current:
        current.connect()
        from raydlio.launch.cluster.placement import usable_nodes

        count = count or max(1, min(ranks, len(usable_nodes(asking))))
        with current.start_ranks(count, checked=False) as group:
            return [host.mlperf_memory_bytes for host in group.facts]
