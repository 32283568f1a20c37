"""Whether the clients lacked CPU, and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence

from raydlio.metrics.health import BUSY_SHARE
from raydlio.metrics.operations import HostCpu
from raydlio.metrics.usage import CpuUse
from raydlio.results.base import Diagnosis

MAX_OWN_SHARE = 0.25
"""Of a transfer's time, what making or checking its bytes may take."""
_OTHERS_MATTER = 0.4


def cpu_shortage(cpu: CpuUse, in_flight: float, share: float = 0.6) -> str | None:
    """A host's load proves nothing: what counts is whether the ranks' own threads lacked CPU.

    `share` of the requests' time must have gone on using or awaiting a CPU.
    """
    queued = cpu.queued_cores or 0.0
    if cpu.running_cores >= 0.2 and queued >= max(0.5, cpu.running_cores / 2):
        return (
            f"On average {queued:.1f} threads of a rank were waiting for a CPU, and "
            f"{cpu.running_cores:.1f} running."
        )
    if cpu.python_cores >= 0.7:
        return f"A rank's threads computed on {cpu.python_cores:.1f} cores; Python gives them one."
    if cpu.reader_cores + queued >= max(0.4, share * in_flight):
        return (
            f"Of a rank's {in_flight:.1f} requests in flight, {cpu.reader_cores + queued:.1f} "
            "were using or awaiting a CPU, not the storage."
        )
    return None


def crowded(hosts: Sequence[HostCpu]) -> HostCpu | None:
    """The host on which other programs left the ranks least, if they left next to nothing."""
    worst = max(hosts, key=lambda host: host.others_share, default=None)
    if worst and worst.others_share >= _OTHERS_MATTER:
        return worst if worst.others_share + worst.ranks_cores / worst.cpus >= BUSY_SHARE else None
    return None


def others_fact(hosts: Sequence[HostCpu]) -> list[str]:
    if not (host := crowded(hosts)):
        return []
    return [f"Other programs took {host.others_share:.0%} of the CPU time of {host.host}."]


def cpu_remedy(hosts: Sequence[HostCpu]) -> str:
    if host := crowded(hosts):
        return f"Stop the other programs on {host.host}, or use idle hosts."
    if any(host.ranks > 1 for host in hosts):
        return "Spread the ranks over more hosts, or use hosts with more cores."
    return "Use hosts with more or faster cores."


def client_cpu(fact: str, hosts: Sequence[HostCpu], next_step: str = "") -> Diagnosis:
    """It clears no storage: the run could not ask it for more."""
    summary = "The clients' CPUs held the run back, so the storage may be faster."
    facts = (fact, *others_fact(hosts))
    return Diagnosis("client_cpu", facts, summary, next_step or cpu_remedy(hosts))
