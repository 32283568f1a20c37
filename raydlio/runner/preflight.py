"""The quick checks of the hosts that precede every job, and that `raydlio doctor` begins with."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import raydlio
from raydlio.errors import ClusterError
from raydlio.metrics.health import BUSY_SHARE, HostCheck, findings, named
from raydlio.rank import health

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


def preflight(group: RankGroup, noted: set[tuple[str, str]]) -> None:
    """Raises for what would spoil a job, and notes what might.

    `noted` gathers each note's code and hosts, so that a later group tells only what is new.
    """
    require_same_raydlio(group)
    for finding in findings(examine_hosts(group)):
        if new := {(finding.code, host) for host in finding.hosts} - noted:
            noted |= new
            group.observer.note(f"note: {finding.message}. {finding.hint}")


def note_busy_hosts(group: RankGroup, noted: set[tuple[str, str]]) -> None:
    """Before a run that is timed. Each host is named once in `noted`."""
    if not (leaders := [r for r in group.leaders if ("busy", group.host_of(r)) not in noted]):
        return
    shares = zip(
        map(group.host_of, leaders), group.all(health.busy_share, ranks=leaders), strict=True
    )
    if busy := {host: share for host, share in shares if share >= BUSY_SHARE}:
        noted |= {("busy", host) for host in busy}
        hosts = named([f"{host} ({share:.0%})" for host, share in busy.items()])
        group.observer.note(
            f"note: other programs keep the CPUs busy on {hosts}. The figures may then show the "
            "clients, not the storage. Stop them, or use idle hosts."
        )


def require_same_raydlio(group: RankGroup) -> None:
    """Ray itself admits no node with another Python or Ray."""
    ours = raydlio.__version__
    if others := [f"{host.name} ({host.raydlio})" for host in group.facts if host.raydlio != ours]:
        raise ClusterError(
            f"this machine has raydlio {ours}, and another version is on {named(others)}",
            f"Install raydlio {ours} in the Python that runs Ray on every host.",
        )


def examine_hosts(group: RankGroup, clock_readings: int = 1) -> list[HostCheck]:
    hosts = group.all(health.examine, ranks=group.leaders)
    # A host reads its clock between two readings here, and each such pair bounds its offset.
    lows, highs = [float("-inf")] * len(hosts), [float("inf")] * len(hosts)
    for _ in range(clock_readings):
        before = time.time()
        theirs = group.all(health.clock, ranks=group.leaders)
        after = time.time()
        lows = [max(low, at - after) for low, at in zip(lows, theirs, strict=True)]
        highs = [min(high, at - before) for high, at in zip(highs, theirs, strict=True)]
    return list(map(HostCheck.with_clock, hosts, lows, highs))
