"""How many ranks a search's hosts can hold, and getting it more hosts."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import ray

from raydlio.config.host_plan import spread
from raydlio.config.hosts import HostSlots
from raydlio.errors import UsageError
from raydlio.launch.cluster.autoscaler import Call, may_grow
from raydlio.launch.cluster.choice import HostRequest
from raydlio.launch.cluster.inventory import (
    Node,
    live_nodes,
    match_hosts,
    own_node_id,
    usable_nodes,
)
from raydlio.launch.cluster.keeping import Kept, kept_hosts
from raydlio.launch.cluster.monitor import ask_ray
from raydlio.launch.cluster.placement import add_to_kept, keep_hosts
from raydlio.launch.cluster.reservations import Survey, survey
from raydlio.launch.cluster.waiting import described, pause
from raydlio.launch.options import Launch
from raydlio.launch.selector import describe, parse_selector
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.progress import Observer, Progress
from raydlio.units import counted

_MEMORY_SHARE = 0.75
_QUIET_S = 15.0  # Three of the autoscaler's rounds. If it launches nothing in these, it will not.
_NO_MORE = "the cluster has no more hosts"


def most_ranks(
    launch: Launch, wanted: int, rank_bytes: int, free_bytes: Mapping[str, int]
) -> tuple[int, str]:
    """Up to `wanted`, and what rules out one more: `slots`, `memory` or nothing.

    `free_bytes` is what hosts were seen to have. Ray's own figure also knows a container's limit.
    """
    if launch.named_hosts:
        pairs = match_hosts(launch.named_hosts, live_nodes(), own_node_id())
    else:
        nodes, kept = usable_nodes(launch), kept_hosts()
        nodes = [node for node in nodes if kept and node.id in kept.held] or nodes
        pairs = [(HostSlots(node.name, launch.accelerators_per_host), node) for node in nodes]
    pairs = pairs[: launch.num_client_hosts]
    stated = {node["NodeID"]: node["Resources"].get("memory", 0) for node in ask_ray(ray.nodes)}
    machine_of = {host.name: node.ip for host, node in pairs}  # Nodes may share a machine.
    room: dict[str, float] = {}
    for host, node in pairs:
        known = (stated.get(node.id), free_bytes.get(host.name), room.get(node.ip))
        room[node.ip] = min(filter(None, known), default=float("inf"))

    def obstacle(ranks: int) -> str:
        try:
            plans = spread(ranks, [host for host, _ in pairs])
        except UsageError:
            return "slots"
        needed: Counter[str] = Counter()
        for plan in plans:
            needed[machine_of[plan.name]] += plan.ranks * rank_bytes
        full = any(size > _MEMORY_SHARE * room[ip] for ip, size in needed.items())
        return "memory" if full else ""

    most = bisect_left(range(1, wanted + 1), True, key=lambda ranks: bool(obstacle(ranks)))
    return most, obstacle(most + 1) if most < wanted else ""


class Clients:
    """The hosts of a search that names none. The study keeps them."""

    def __init__(self, kept: Kept, launch: Launch, observer: Observer) -> None:
        self._kept, self._launch, self._observer = kept, launch, observer
        self._selector = describe(parse_selector(launch.node_selector))
        self._has_begun = False
        self.count = 0
        self.refusal = ""
        """Why the last request for more was not met."""

    def hold(self, least_ranks: int, most_ranks: int) -> None:
        """Waits for hosts as a run of the fewest ranks would. Then takes any that are free and
        that the most could use, since another driver might take them before they are needed."""
        launch = self._launch
        least, most = launch.hosts_wanted(least_ranks) or 1, self.hosts_for(most_ranks)
        nodes = usable_nodes(launch)
        self._recount(nodes)
        if self._has_begun and self.count >= least:
            return
        self._has_begun = True
        open_ended = replace(launch, accelerators_per_host=None, num_client_hosts=None)
        count = max(least, min(most, len(nodes))) if launch.num_client_hosts else least
        if count > 1 or launch.num_client_hosts:
            request = HostRequest(replace(open_ended, num_client_hosts=count), count)
            keep_hosts(self._kept, request, self._observer)
        if not launch.num_client_hosts:
            keep_hosts(self._kept, HostRequest(open_ended, most), self._observer)
        self._recount(live_nodes())

    def hosts_for(self, ranks: int) -> int:
        """The most that so many ranks may use."""
        count = -(-ranks // (self._launch.accelerators_per_host or 1))
        return min(count, self._launch.num_client_hosts or count)

    def grow(self, wanted: int) -> bool:
        """Towards so many hosts, as far as the cluster goes. Returns whether there are more."""
        if wanted <= (before := self.count):
            return False
        with self._kept.waiting(), Call(self._launch) as call:
            self.refusal = self._gather(wanted, call)
        if self.count > before:
            self._observer.note(f"the search now has {counted(self.count, 'host')}")
        return self.count > before

    def _gather(self, wanted: int, call: Call) -> str:
        launch, refusals, lines = self._launch, self._kept.refusals, WaitLines()
        began = moved_at = time.monotonic()
        while True:
            before, now = self.count, survey()
            is_overtaken = not self._take_free(wanted, now)
            if (missing := wanted - self.count) <= 0:
                return ""
            if self.count > before:
                moved_at = time.monotonic()
            if not is_overtaken and (self._selector in refusals or not may_grow(now.nodes)):
                return self._with_holders(refusals.get(self._selector, _NO_MORE), now)
            if not is_overtaken and self.count == before:
                # Near its ceiling, the autoscaler can only meet one of the smaller requests.
                call.ask_for({missing >> halved for halved in range(missing.bit_length())}, now)
            awaited = counted(missing, "more host")
            self._observer.progress(Progress(f"asking for {awaited}", self.count, wanted, "hosts"))
            lines.tell(self._observer, driver_wait(began, awaited))
            if call.look(now):
                if call.status.is_launching and not call.failure:
                    moved_at = time.monotonic()
                if call.status.has_no_autoscaler or time.monotonic() - moved_at > _QUIET_S:
                    failure = call.failure[:1].lower() + call.failure[1:-1]
                    refusals[self._selector] = failure or _NO_MORE
            if time.monotonic() - began > launch.startup_timeout:
                timeout = (
                    f"no more hosts came within --startup-timeout ({launch.startup_timeout:g} s)"
                )
                return self._with_holders(refusals.setdefault(self._selector, timeout), now)
            pause(launch, 0)

    def _take_free(self, wanted: int, now: Survey) -> bool:
        """False if another driver came first."""
        launch, kept = self._launch, self._kept
        blocked = kept.held | (set() if launch.share_hosts else {*now.taken, *now.full})
        free = [node for node in usable_nodes(launch, now.nodes) if node.id not in blocked]
        self._recount(now.nodes)
        free = free[: max(0, wanted - self.count)]
        is_taken = not free or add_to_kept(kept, launch, self._observer, free, now)
        self._recount(now.nodes)
        return is_taken

    def _recount(self, nodes: Sequence[Node]) -> None:
        held = sum(node.id in self._kept.held for node in usable_nodes(self._launch, nodes))
        self.count = min(held, self._launch.num_client_hosts or held)

    def _with_holders(self, refusal: str, now: Survey) -> str:
        taken = [node.id for node in usable_nodes(self._launch, now.nodes) if node.id in now.taken]
        if not taken or self._launch.share_hosts:
            return refusal
        who = described({now.taken[node_id] for node_id in taken})
        return f"{refusal}, beside the {len(taken):,} that {who} holds"
