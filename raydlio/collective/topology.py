"""The shape of the barrier: who talks to whom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Links:
    """One rank's neighbours. Only rank 0 has no parent."""

    parent: int | None
    children: tuple[int, ...]


def tree_links(ranks_per_host: Sequence[int], fan_out: int = 8) -> list[Links]:
    """The links of every rank, with ranks numbered host by host.

    Each host has a tree of its own, and another tree joins the hosts' first ranks, so only one
    link a host crosses the network. A host's first rank is in both trees and has at most
    `2 * fan_out` children; any other has at most `fan_out`.
    """
    if fan_out < 2:
        raise ValueError(f"fan_out must be at least 2, not {fan_out}")
    if any(count < 0 for count in ranks_per_host):
        raise ValueError(f"a host cannot have {min(ranks_per_host)} ranks")

    world_size = sum(ranks_per_host)
    parents: list[int | None] = [None] * world_size
    children: list[list[int]] = [[] for _ in range(world_size)]

    def join(ranks: Sequence[int]) -> None:
        for index in range(1, len(ranks)):
            parent = ranks[(index - 1) // fan_out]
            parents[ranks[index]] = parent
            children[parent].append(ranks[index])

    first_ranks = []
    first = 0
    for count in filter(None, ranks_per_host):
        join(range(first, first + count))
        first_ranks.append(first)
        first += count
    join(first_ranks)
    return [Links(parent, tuple(own)) for parent, own in zip(parents, children, strict=True)]
