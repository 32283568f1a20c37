"""Sets up a rank's process: its limits, its cores and its address for the barrier."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import platform
import socket
from pathlib import Path

import psutil

import raydlio
from raydlio.errors import UsageError
from raydlio.metrics.hosts import HostFacts
from raydlio.rank import limits
from raydlio.rank.context import RankContext
from raydlio.rank.topology import cpu_groups

_SPIN_S = 100e-6


def spin_s(context: RankContext) -> float:
    """How long a rank may poll before it blocks. Call it before the rank is pinned.

    A core that has gone idle takes tens of microseconds to wake, by a varying amount, and every
    other rank waits for it. Polling avoids that, but only pays where no rank needs the core.
    """
    has_own_core = context.local_ranks <= limits.usable_cpus()
    return _SPIN_S if has_own_core and context.ranks > 1 else 0.0


def tune_process(bind_to: str, local_rank: int) -> None:
    limits.raise_open_files()
    cpus = None
    if bind_to != "none":
        groups = cpu_groups(bind_to)
        cpus = groups[local_rank % len(groups)]
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(ProcessLookupError):
            if cpus:
                os.sched_setaffinity(thread, cpus)
            # Ray's workers run at nice 15 by default. Only a privileged one may undo that.
            with contextlib.suppress(PermissionError):
                os.setpriority(
                    os.PRIO_PROCESS, thread, min(0, os.getpriority(os.PRIO_PROCESS, thread))
                )


def barrier_address(interface: str | None, default: str) -> str:
    """`interface` is a name such as `eth1`, or a subnet such as `10.1.0.0/16`."""
    if interface is None:
        return default
    addresses = [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in sorted(entries, key=lambda entry: entry.family)
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    ]
    for name, address in addresses:
        if name == interface or _in_subnet(address, interface):
            return address
    raise UsageError(
        f"this host has no address on the interface {interface}",
        f"It has: {', '.join(f'{name} ({address})' for name, address in addresses)}.",
    )


def host_facts(context: RankContext) -> HostFacts:
    return HostFacts(
        name=context.host,
        hostname=socket.gethostname(),
        address=context.address,
        ranks=context.local_ranks,
        cpus=limits.host_cpus(),
        memory_bytes=limits.memory_bytes(),
        cpu_limit=limits.cgroup_limits().cpus,
        memory_limit_bytes=limits.cgroup_limits().memory_bytes,
        machine_memory_bytes=psutil.virtual_memory().total,
        kernel=platform.release(),
        python=platform.python_version(),
        raydlio=raydlio.__version__,
        processor=platform.machine(),
        cpuinfo=_proc_table("cpuinfo"),
        meminfo=_proc_table("meminfo"),
    )


def _proc_table(name: str) -> dict[str, str]:
    try:
        lines = Path("/proc", name).read_text(errors="replace").splitlines()
    except OSError:
        return {}
    pairs = (line.split(":", 1) for line in lines if ":" in line)
    return {key.strip(): value.strip() for key, value in pairs if key.strip() != "processor"}


def _in_subnet(address: str, subnet: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(subnet, strict=False)
    except ValueError:
        return False
