"""How many ranks each host runs. Ranks are numbered host by host, in the order given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raydlio.config.hosts import HostSlots
from raydlio.errors import TooFewSlotsError
from raydlio.units import counted


@dataclass(frozen=True)
class HostPlan:
    name: str
    ranks: int


def spread(ranks: int, hosts: Sequence[HostSlots]) -> tuple[HostPlan, ...]:
    """Hosts with a count fill in order, as under mpirun; the others share the rest evenly.

    A host that gets no rank is left out.
    """
    left, shares = ranks, {}
    for index, host in enumerate(hosts):
        if host.slots is not None:
            shares[index] = min(host.slots, left)
            left -= shares[index]
    open_hosts = [index for index in range(len(hosts)) if index not in shares]
    if left and not open_hosts:
        raise TooFewSlotsError(
            f"the hosts have {counted(ranks - left, 'slot')} for {counted(ranks, 'rank')}",
            "Raise the hosts' counts, leave the counts out, or ask for fewer ranks.",
            max(shares.values(), default=1),
        )
    for place, index in enumerate(open_hosts):
        shares[index] = left // len(open_hosts) + (place < left % len(open_hosts))
    return tuple(HostPlan(host.name, shares[i]) for i, host in enumerate(hosts) if shares[i])
