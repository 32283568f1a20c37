"""Which of the nodes a run takes, when some are not free. This asks Ray nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence

from raydlio.config.host_plan import spread
from raydlio.config.hosts import HostSlots
from raydlio.errors import UsageError
from raydlio.launch.cluster.inventory import Node, match_hosts, some, usable_nodes
from raydlio.launch.options import Launch
from raydlio.launch.selector import describe, matches, parse_selector
from raydlio.units import counted

Pairs = list[tuple[HostSlots, Node]]


class HostRequest:
    def __init__(self, launch: Launch, ranks: int) -> None:
        self.launch, self.ranks = launch, ranks
        self.selector = parse_selector(launch.node_selector)
        self.count = launch.num_client_hosts if launch.named_hosts else launch.hosts_wanted(ranks)
        """None for as many as there are."""
        each = launch.accelerators_per_host
        self.key: Hashable = (ranks, self.count, each, launch.named_hosts, describe(self.selector))

    def candidates(self, nodes: Sequence[Node], here: str | None) -> Pairs:
        launch = self.launch
        if not launch.named_hosts:
            each = launch.accelerators_per_host
            return [(HostSlots(node.name, each), node) for node in usable_nodes(launch, nodes)]
        pairs, names = match_hosts(launch.named_hosts, nodes, here), self._names()
        for host, node in pairs:
            if host.name in names and not matches(self.selector, node.labels):
                raise UsageError(
                    f"{host.name} does not match --node-selector {describe(self.selector)}",
                    "Leave out that host, or the selector.",
                )
        pairs = [(host, node) for host, node in pairs if matches(self.selector, node.labels)]
        if len(pairs) < (self.count or 1):
            raise UsageError(*self.shortage(len(pairs), nodes))
        spread(self.ranks, [host for host, _ in pairs[: self.count]])  # Refuses too few slots.
        return pairs

    def choose(
        self,
        candidates: Pairs,
        blocked: Collection[str] = (),
        turn: Callable[[Node], float] = lambda node: 0,
    ) -> Pairs:
        """Those that get a rank, in their own order; or none, if the run has to wait.

        A host that was given by name has no substitute. Unnamed ones are taken by their `turn`.
        """
        names = self._names()
        pairs = [(h, node) for h, node in candidates if h.name in names or node.id not in blocked]
        if len(pairs) < (self.count or 1):
            return []
        if not self.launch.named_hosts:
            pairs.sort(key=lambda pair: turn(pair[1]))
        try:
            used = {plan.name for plan in spread(self.ranks, [h for h, _ in pairs[: self.count]])}
        except UsageError:  # The free ones have too few slots.
            return []
        chosen = [(host, node) for host, node in candidates if host.name in used]
        return [] if any(node.id in blocked for _, node in chosen) else chosen

    def describe(self) -> str:
        labels = describe(self.selector)
        return counted(self.count or 1, "host") + (f" with {labels}" if labels else "")

    def shortage(self, found: int, nodes: Sequence[Node]) -> tuple[str, str]:
        """An error's message and hint."""
        hint = "Add nodes with CPUs, let the autoscaler have more workers, or ask for fewer hosts."
        for key in self.selector:
            values = sorted({node.labels[key] for node in nodes if key in node.labels})
            hint += f" The nodes' {key} is: {some(values)}." if values else f" No node has a {key}."
        return f"{self.describe()} wanted, but the cluster has {found} to run ranks on", hint

    def _names(self) -> set[str]:
        return {host.name for host in self.launch.named_hosts if not host.is_label}
