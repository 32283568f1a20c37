"""Which host and which CPUs each rank gets. Arithmetic only."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, groupby, islice

from raydlio.config.host_plan import spread
from raydlio.config.hosts import HostSlots
from raydlio.errors import UsageError
from raydlio.mpi.driver.policies import Policy
from raydlio.rank.topology import LEVELS
from raydlio.units import counted

MAX_RANKS = 100_000
MAX_RANKS_PER_HOST = 4096

Cpus = frozenset[int]
Topology = Mapping[str, Sequence[Cpus]]


@dataclass(frozen=True)
class MappedHost:
    name: str
    slots: int | None = None
    topology: Topology = field(default_factory=dict)
    max_slots: int | None = None


@dataclass(frozen=True)
class PlacedRank:
    host: str
    cpus: Cpus | None = None
    """None if the rank is not bound."""


@dataclass(frozen=True)
class _Process:
    host: int
    turn: int
    """Its index among this program's ranks on the host."""
    home: Cpus
    """The cores that are assigned to it, whether or not it is bound to them."""


def map_ranks(
    ranks: int | None,
    hosts: Sequence[MappedHost],
    policy: Policy,
    taken: Mapping[str, int] | None = None,
) -> list[PlacedRank]:
    """Each rank's host and CPUs. `taken` counts the ranks of earlier programs on each host.

    A host may be listed more than once if the policy follows the list.
    """
    counts = ranks_on_hosts(ranks, hosts, policy, taken)
    turns = _hosts_in_list_order(sum(counts.values()), hosts, policy) if policy.follows_list else []
    hosts = list({host.name: host for host in hosts}.values())
    processes = []
    for index, host in enumerate(hosts):
        earlier = (taken or {}).get(host.name, 0)
        homes = _assign_cores(host, policy, earlier + counts[host.name])[earlier:]
        processes += [_Process(index, turn, home) for turn, home in enumerate(homes)]
    if turns:
        by_host = groupby(processes, lambda each: hosts[each.host].name)
        queues = {name: deque(own) for name, own in by_host}
        processes = [queues[name].popleft() for name in turns]
    return [
        PlacedRank(hosts[each.host].name, _bound(each.home, hosts[each.host].topology, policy))
        for each in _in_rank_order(processes, hosts, policy)
    ]


def ranks_on_hosts(
    ranks: int | None,
    hosts: Sequence[MappedHost],
    policy: Policy,
    taken: Mapping[str, int] | None = None,
) -> Counter[str]:
    slots = [_slots(host, policy) for host in hosts]
    ranks = ranks or sum(count or 1 for count in slots)
    require_within_limits(ranks, 1)
    room = sum(count or (1 if policy.follows_list else ranks) for count in slots)
    if ranks > room and not policy.may_exceed_slots:
        raise UsageError(
            f"the hosts have {counted(room, 'slot')} for {counted(ranks, 'rank')}",
            "Raise the hosts' counts, leave the counts out, or add --oversubscribe.",
        )
    earlier = Counter(taken or {})
    if policy.follows_list:
        counts = Counter(_hosts_in_list_order(ranks, hosts, policy))
    else:
        free = [_left(n, earlier[host.name]) for host, n in zip(hosts, slots, strict=True)]
        limits = [_left(host.max_slots, earlier[host.name]) for host in hosts]
        # A program with its own list of hosts may have slots that earlier programs took.
        fits = policy.oversubscribe or None in free or sum(filter(None, free)) >= ranks
        shares = _shares(ranks, free if fits else slots, limits, policy)
        counts = Counter({host.name: n for host, n in zip(hosts, shares, strict=True)})
    require_within_limits(ranks, max(counts.values()))
    for host in hosts:
        if host.max_slots and (count := earlier[host.name] + counts[host.name]) > host.max_slots:
            raise UsageError(
                f"{host.name} would run {count:,} ranks, and its max_slots is {host.max_slots:,}",
                "Ask for fewer ranks, or raise max_slots in the hostfile.",
            )
    return counts


def require_within_limits(ranks: int, on_one_host: int) -> None:
    if ranks > MAX_RANKS or on_one_host > MAX_RANKS_PER_HOST:
        asked = f"{ranks:,} ranks" if ranks > MAX_RANKS else f"{on_one_host:,} ranks on one host"
        raise UsageError(
            f"{asked} are too many",
            f"The limits are {MAX_RANKS:,} in all and {MAX_RANKS_PER_HOST:,} on a host.",
        )


def overloaded_hosts(
    placed: Sequence[PlacedRank], hosts: Sequence[MappedHost], level: str
) -> list[str]:
    """The hosts where a set of CPUs has more ranks bound to it than cores or hardware threads."""
    topologies = {host.name: host.topology for host in hosts}
    crowded = (
        place.host
        for place, ranks in Counter(placed).items()
        if place.cpus
        and ranks > sum(bool(place.cpus & unit) for unit in topologies[place.host][level])
    )
    return list(dict.fromkeys(crowded))


def _slots(host: MappedHost, policy: Policy) -> int | None:
    if policy.per_object:
        return policy.per_object * len(host.topology[policy.map_by])
    return policy.per_host or host.slots


def _left(slots: int | None, taken: int) -> int | None:
    return slots and max(slots - taken, 0)


def _hosts_in_list_order(ranks: int, hosts: Sequence[MappedHost], policy: Policy) -> list[str]:
    one_pass = (host.name for host in hosts for _ in range(_slots(host, policy) or 1))
    return list(islice(cycle(one_pass), ranks))


def _shares(
    ranks: int, slots: Sequence[int | None], limits: Sequence[int | None], policy: Policy
) -> list[int]:
    if None in slots or ranks <= sum(filter(None, slots)):
        return _round_robin(ranks, slots) if policy.deals else _filled(ranks, slots)
    if policy.deals:
        return _round_robin(ranks, limits)
    full = [count or 0 for count in slots]
    spare = [_left(most, count) for most, count in zip(limits, full, strict=True)]
    extra = _round_robin(ranks - sum(full), spare)
    return [count + more for count, more in zip(full, extra, strict=True)]


def _filled(ranks: int, slots: Sequence[int | None]) -> list[int]:
    shares = spread(ranks, [HostSlots(str(index), count) for index, count in enumerate(slots)])
    by_index = {int(share.name): share.ranks for share in shares}
    return [by_index.get(index, 0) for index in range(len(slots))]


def _round_robin(ranks: int, slots: Sequence[int | None]) -> list[int]:
    """One rank to each host in turn. Full hosts are skipped, until all are full."""
    counts, everyone = [0] * len(slots), range(len(slots))
    open_hosts = list(everyone)
    while ranks:
        open_hosts = [i for i in open_hosts if counts[i] != slots[i]] or list(everyone)
        for index in open_hosts[:ranks]:
            counts[index] += 1
            ranks -= 1
    return counts


def _assign_cores(host: MappedHost, policy: Policy, ranks: int) -> list[Cpus]:
    """Objects take ranks in turn, or `per_object` at a time, and hand out their cores in order."""
    if not policy.levels:
        return [frozenset()] * ranks
    width, level = policy.cpus_per_rank or 1, policy.map_by
    if level not in LEVELS and not policy.cpus_per_rank:
        level = policy.binding or policy.cpu_level
    is_fine = level == "hwthread" or (policy.binding == "hwthread" and policy.cpus_per_rank)
    units = host.topology["hwthread" if is_fine else policy.cpu_level]
    # With several cores a rank, a core is no object to map to: ranks take them one after another.
    is_whole_host = level not in LEVELS or (width > 1 and level in ("core", "hwthread"))
    objects = [units] if is_whole_host else _units_by_object(host.topology[level], units)
    used, homes = [0] * len(objects), []
    for turn in range(ranks):
        index = turn // (policy.per_object or 1) % len(objects)
        own = objects[index]
        is_short = policy.cpus_per_rank and used[index] + width > len(own)
        if is_short and not (policy.oversubscribe or policy.may_overload):
            raise UsageError(
                f"{host.name} has too few CPUs for {counted(ranks, 'rank')} with PE={width}",
                "Lower PE or the number of ranks, or add --oversubscribe.",
            )
        given = (own[(used[index] + i) % len(own)] for i in range(min(width, len(own))))
        homes.append(frozenset[int]().union(*given))
        used[index] += width
    return homes


def _units_by_object(objects: Sequence[Cpus], units: Sequence[Cpus]) -> list[Sequence[Cpus]]:
    return [[unit & each for unit in units if unit & each] for each in objects]


def _bound(home: Cpus, topology: Topology, policy: Policy) -> Cpus | None:
    if not policy.binding:
        return None
    touched = [group for group in topology[policy.binding] if group & home]
    return frozenset().union(*(touched if policy.cpus_per_rank else touched[:1]))


def _in_rank_order(
    processes: Sequence[_Process], hosts: Sequence[MappedHost], policy: Policy
) -> list[_Process]:
    level, order = policy.rank_by, policy.rank_order
    if not level and not order:
        level, order = policy.map_by, "span" if policy.spans_hosts else None
        level = level if level == "node" or order else "slot"
    level = level or policy.map_by
    if level == "node" or (level == "slot" and order == "span"):
        return sorted(processes, key=lambda each: (each.turn, each.host))
    if level == "slot":
        return list(processes)
    keys, seen = {}, Counter[tuple[int, int]]()
    for each in processes:
        groups = hosts[each.host].topology[level]
        place = (each.host, next(i for i, group in enumerate(groups) if group & each.home))
        turn = seen[place]
        seen[place] += 1
        by_order = {"span": (turn, *place), "fill": (*place, turn)}
        keys[each] = by_order.get(order or "", (place[0], turn, place[1]))
    return sorted(processes, key=keys.__getitem__)
