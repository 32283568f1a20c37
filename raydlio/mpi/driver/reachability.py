"""Checking, before any rank starts, that the hosts reach each other where MPI will connect.

A library that meets a dead interface retries in silence, at full CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from raydlio.errors import ClusterError
from raydlio.metrics.health import named
from raydlio.mpi.pmi.network import Choice, Interface

MAX_PEERS = 64
"""Each host tries to reach this many of the hosts that follow it."""

_HINT = (
    "Choose an interface that joins all hosts with --interface NAME, or open the firewall between "
    "them: MPI listens on any port."
)


@dataclass(frozen=True)
class ConnectionAttempt:
    source: str
    host: str
    interface: Interface
    failure: str | None

    def __str__(self) -> str:
        return f"{self.source} cannot reach {self.host} on {self.interface}: {self.failure}"


def peers_of(index: int, hosts: int) -> list[int]:
    return [(index + step) % hosts for step in range(1, min(hosts, MAX_PEERS + 1))]


def usable_interfaces(
    choices: Mapping[str, Choice],
    attempts: Sequence[ConnectionAttempt],
    note: Callable[[str], None],
) -> dict[str, list[str]]:
    """The working interfaces of each host whose library would also try dead ones.

    Raises if the user's own choice is dead, or if a host has no interface that all others reach.
    """
    failed = [attempt for attempt in attempts if attempt.failure]
    reached = {(each.source, each.host) for each in attempts if not each.failure}
    dead = {(each.host, each.interface.name) for each in failed}
    working = {
        host: [each.name for each in choice.interfaces if (host, each.name) not in dead]
        for host, choice in choices.items()
    }

    def may_avoid(attempt: ConnectionAttempt) -> bool:
        # Excluding any interface lets loopback in, and Open MPI 4 then hangs on it.
        return not choices[attempt.host].setting or attempt.interface.address.is_loopback

    def is_fatal(attempt: ConnectionAttempt) -> bool:
        if may_avoid(attempt):
            return not working[attempt.host]
        # Of several chosen networks, a pair of hosts uses those that both are on.
        own = choices[attempt.source].interfaces
        is_shared = any(attempt.interface.address.ip in each.address.network for each in own)
        return is_shared or (attempt.source, attempt.host) not in reached

    if fatal := list(filter(is_fatal, failed)):
        setting = choices[fatal[0].host].setting
        lines = [*map(str, fatal[:8]), *([f"and {len(fatal) - 8:,} more"] if fatal[8:] else [])]
        where = f"on the interfaces of {setting}" if setting else "on any one interface"
        raise ClusterError(
            f"the hosts do not reach each other {where}:\n" + "\n".join(lines), _HINT
        )
    avoided = [each for each in failed if may_avoid(each)]
    if not avoided:
        return {}
    kept = {
        host: list(dict.fromkeys(names))
        for host, names in working.items()
        if names and (not choices[host].setting or any(each.host == host for each in avoided))
    }
    shown = named(sorted({name for names in kept.values() for name in names}))
    note(f"note: MPI's TCP traffic is kept to {shown}, since {avoided[0]}. --interface chooses.")
    return kept
