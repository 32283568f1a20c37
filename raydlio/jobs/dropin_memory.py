"""The memory of a run's hosts, where it can be known without a cluster."""

import os
import sys
from collections.abc import Sequence

from raydlio.launch import ssh_state
from raydlio.launch.cluster import is_this_machine
from raydlio.launch.options import Launch
from raydlio.plan.hosts import HostPlan


def local_memory_bytes(launch: Launch, hosts: Sequence[HostPlan]) -> int | None:
    """This machine's, if the run would have no other host."""
    import psutil

    address = launch.address or os.environ.get("RAY_ADDRESS", "")
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if address not in ("", "local") or is_connected or len(hosts) > 1:
        return None
    if not (address or launch.named_hosts) and ssh_state.load():  # A kept cluster would be used.
        return None
    return psutil.virtual_memory().total if is_this_machine(hosts[0].name) else None
