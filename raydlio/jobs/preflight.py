"""The quick checks of the hosts that precede every job, and that `raydlio doctor` begins with."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import raydlio
from raydlio.errors import ClusterError
from raydlio.metrics.checkup import Checkup, findings, named
from raydlio.rank import checkup

if TYPE_CHECKING:
    from raydlio.launch.crew import Crew


def preflight(crew: Crew, noted: set[tuple[str, str]]) -> None:
    """Raises for what would spoil a job, and notes what might.

    `noted` gathers each note's code and hosts, so that a later crew tells only what is new.
    """
    require_same_raydlio(crew)
    for finding in findings(examine_hosts(crew)):
        if new := {(finding.code, host) for host in finding.hosts} - noted:
            noted |= new
            crew.observer.note(f"note: {finding.message}. {finding.hint}")


def require_same_raydlio(crew: Crew) -> None:
    """Ray itself admits no node with another Python or Ray."""
    ours = raydlio.__version__
    if others := [f"{host.name} ({host.raydlio})" for host in crew.facts if host.raydlio != ours]:
        raise ClusterError(
            f"this machine has raydlio {ours}, and another version is on {named(others)}",
            f"Install raydlio {ours} in the Python that runs Ray on every host.",
        )


def examine_hosts(crew: Crew, clock_readings: int = 1) -> list[Checkup]:
    hosts = crew.all(checkup.examine, ranks=crew.leaders)
    # A host reads its clock between two readings here, and each such pair bounds its offset.
    lows, highs = [float("-inf")] * len(hosts), [float("inf")] * len(hosts)
    for _ in range(clock_readings):
        before = time.time()
        theirs = crew.all(checkup.clock, ranks=crew.leaders)
        after = time.time()
        lows = [max(low, at - after) for low, at in zip(lows, theirs, strict=True)]
        highs = [min(high, at - before) for high, at in zip(highs, theirs, strict=True)]
    return list(map(Checkup.with_clock, hosts, lows, highs))
