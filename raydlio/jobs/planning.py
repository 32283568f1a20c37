"""`plan`: the steps, sizes and bandwidth of a run, without starting anything."""

from __future__ import annotations

import math
import os
from typing import Any

from raydlio.config.hosts import HostSlots
from raydlio.config.locations import data_location, is_object_location
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.formats.registry import open_format
from raydlio.jobs.dropin_memory import local_memory_bytes
from raydlio.launch.options import Launch
from raydlio.plan.checkpoint import CheckpointPlan, full_ranks, plan_checkpoint
from raydlio.plan.hosts import HostPlan, spread
from raydlio.plan.training import Plan, plan_training
from raydlio.units import GIB


def plan(
    workload: Workload,
    *,
    num_accelerators: int | None = None,
    num_processes: int | None = None,
    client_host_memory_in_gb: float | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Plan | CheckpointPlan:
    """`data_dir` matters only for its kind of storage. `options` are those of `Launch`."""
    launch = Launch(**options)
    if num_accelerators is None:
        num_accelerators = num_processes
    if workload.workflow.checkpoint and not workload.workflow.train:
        ranks = launch.ranks(num_accelerators, "--num-processes", full_ranks(workload))
        return plan_checkpoint(workload, planned_hosts(launch, ranks))
    open_format(workload)
    hosts = planned_hosts(launch, launch.ranks(num_accelerators, "--num-accelerators"))
    return plan_training(
        workload,
        hosts,
        objects=is_object_location(data_location(workload, data_dir)),
        total_memory_bytes=stated_memory_bytes(client_host_memory_in_gb, len(hosts))
        or local_memory_bytes(launch, hosts),
    )


def planned_hosts(launch: Launch, ranks: int) -> tuple[HostPlan, ...]:
    """The hosts as far as they are known without a cluster."""
    hosts, each = launch.named_hosts, launch.accelerators_per_host
    if any("=" in host.name for host in hosts):  # A label may stand for any number of hosts.
        is_counted = launch.num_client_hosts or each
        hosts = () if is_counted else tuple(HostSlots(host.name, None) for host in hosts)
    if hosts:
        return spread(ranks, hosts)
    count = launch.hosts_wanted(ranks) or 1
    names = (f"host{i + 1}" if count > 1 else "localhost" for i in range(count))
    return spread(ranks, [HostSlots(name, each) for name in names])


def stated_memory_bytes(each_gib: float | None, hosts: int) -> float | None:
    if each_gib is not None and not 0 < each_gib < math.inf:
        raise UsageError(
            f"--client-host-memory-in-gb is {each_gib}", "Give each host's memory in GiB, above 0."
        )
    return each_gib and each_gib * GIB * hosts
