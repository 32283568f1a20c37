"""The hosts that get an actor, and the layout of the ranks on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import cast

from raydlio.config.hosts import AUTO, HostEntry, list_entries, merged
from raydlio.errors import UsageError
from raydlio.launch.options import Launch
from raydlio.mpi.driver.mapping import (
    MappedHost,
    PlacedRank,
    Topology,
    map_ranks,
    ranks_on_hosts,
    require_within_limits,
)
from raydlio.mpi.driver.placement import with_logins
from raydlio.mpi.driver.request import ProgramRequest
from raydlio.runner.hosts import host_count, with_ranks_per_host
from raydlio.runner.session import Session


@dataclass(frozen=True)
class RankLayout:
    hosts: Sequence[MappedHost]
    placed: Sequence[PlacedRank]
    program_of_rank: Sequence[int]


class HostChoice:
    """Made before any cluster starts, so that what cannot fit is refused at once."""

    def __init__(self, request: ProgramRequest, launch: Launch) -> None:
        self._request, self._policy = request, request.placement.policy
        counts = [program.num_processes for program in request.programs]
        self.ranks = None if counts == [None] else sum(launch.ranks(n, "-n") for n in counts)
        require_within_limits(self.ranks or 1, self._policy.per_host or 1)
        shared = request.placement.hosts
        self._own = [
            with_logins(list_entries(each.hosts or ()), shared) for each in request.programs
        ]
        own = [host for hosts in self._own for host in hosts]
        if any(host.is_label for host in own):
            raise UsageError("a program of `A : B` has a label for a host", "Name its hosts.")
        launch = replace(launch, hosts=[host.login for host in merged(shared)] or None)
        kept = {host.name.lower() for host in launch.named_hosts if not all(self._own)}
        self._shared = [host for host in shared if host.name.lower() in kept]
        named = merged([*self._shared, *own])
        self._default_slots = launch.accelerators_per_host
        self._each = self._policy.per_host or launch.accelerators_per_host
        self._has_labels = any(host.is_label for host in named)
        counted = {self._level(host) for host in (*self._shared, *own) if host.slot_per}
        self.levels = self._policy.levels | counted
        """Those of the CPUs that the hosts must be asked for."""
        if self._shared and not (self._has_labels or own or counted or self._policy.per_object):
            hosts = {host.name.lower(): MappedHost(host.name) for host in named}
            used = self._ranks_by_host(self._among(self._shared, hosts))
            named = tuple(host for host in named if used[host.name])
        if named and not self._has_labels:
            launch = replace(launch, hosts=[host.login for host in named], num_client_hosts=None)
        self.launch = with_ranks_per_host(launch, 1)
        """For a session whose ranks are the hosts' actors."""

    def count(self, current: Session) -> int:
        """How many hosts to reserve."""
        if self.launch.named_hosts and not self._has_labels:
            return len(self.launch.named_hosts)
        if self._has_labels:
            self._shared = self._matched(current)
        policy, ranks = self._policy, self.ranks
        if not ranks:
            return host_count(current)
        is_filled = self._each and not policy.deals
        needed = -(-ranks // self._each) if self._each else 1
        may_exceed = policy.may_exceed_slots
        if self._each and not (self._has_labels or self.launch.num_client_hosts or may_exceed):
            # An autoscaler may add the hosts that are missing.
            return needed if is_filled else min(ranks, max(needed, host_count(current)))
        return min(host_count(current), needed if is_filled and not self._has_labels else ranks)

    def layout(self, names: Sequence[str], topologies: Sequence[Topology]) -> RankLayout:
        known = {
            name.lower(): MappedHost(name, self._each, topology)
            for name, topology in zip(names, topologies, strict=True)
        }
        shared = self._among(self._shared, known) or list(known.values())
        counts = [program.num_processes for program in self._request.programs]
        placed: list[PlacedRank] = []
        if any(self._own) or self._is_mapped_by_program(shared):
            for count, own in zip(counts, self._own, strict=True):
                taken = Counter(place.host for place in placed)
                placed += map_ranks(count, self._among(own, known) or shared, self._policy, taken)
        else:
            placed = map_ranks(self.ranks, shared, self._policy)
        programs = [n for n, count in enumerate(counts) for _ in range(count or len(placed))]
        return RankLayout(list(known.values()), placed, programs)

    def _among(
        self, entries: Sequence[HostEntry], known: Mapping[str, MappedHost]
    ) -> list[MappedHost]:
        """Each host once; or, for Hydra, once for each run of lines that name it."""
        if self._policy.follows_list:
            runs = groupby(entries, key=lambda entry: entry.name.lower())
            entries = [merged(run)[0] for _, run in runs]
        else:
            entries = merged(entries)
        hosts = []
        for entry in entries:
            if host := known.get(entry.name.lower()):
                slots = len(host.topology[self._level(entry)]) if entry.slot_per else entry.slots
                slots = slots or self._default_slots
                hosts.append(replace(host, slots=slots, max_slots=entry.max_slots))
        return hosts

    def _level(self, entry: HostEntry) -> str:
        return self._policy.cpu_level if entry.slot_per == AUTO else str(entry.slot_per)

    def _is_mapped_by_program(self, hosts: Sequence[MappedHost]) -> bool:
        """Open MPI starts each program of `A : B` at the first host that has a slot left."""
        slots = [self._policy.per_host or host.slots for host in hosts]
        has_room = self._policy.oversubscribe or sum(filter(None, slots)) >= (self.ranks or 0)
        return all(slots) and has_room and not (self._policy.wraps or self._policy.per_object)

    def _ranks_by_host(self, hosts: Sequence[MappedHost]) -> Counter[str]:
        if not self._is_mapped_by_program(hosts):
            return ranks_on_hosts(self.ranks, hosts, self._policy)
        taken = Counter[str]()
        for program in self._request.programs:
            taken += ranks_on_hosts(program.num_processes, hosts, self._policy, taken)
        return taken

    def _matched(self, current: Session) -> list[HostEntry]:
        """Each node that a label stands for gets the label's count."""
        current.connect()
        from raydlio.launch.cluster.placement import live_nodes, match_hosts

        pairs = match_hosts(merged(self._shared), live_nodes())
        return [cast("HostEntry", host) for host, _ in pairs]
