"""Reserving nodes with placement groups, and reading what other drivers have reserved.

Each node has 1.0 of a resource that is named after its address. A driver takes over half of it on
all its nodes with one group, so of two that ask at once Ray serves one, and wholly. Further groups
of the same family take only a little, and may outlast the first. So a node is taken while any
group that names an exclusive role is on it, and a driver looks again once its own group is there.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from raydlio.errors import ClusterError
from raydlio.launch.cluster.discovery import is_ray_client
from raydlio.launch.cluster.inventory import Node, live_nodes, some
from raydlio.launch.cluster.keeping import family
from raydlio.launch.cluster.monitor import ask_ray, tell_ray, while_connected
from raydlio.launch.jobs.outbox import submission_id
from raydlio.launch.options import Launch
from raydlio.launch.ray_private.usage import Usage, held_for_driver, usage_by_node
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.progress import Observer

Role = Literal["run", "study", "guest", "aside", "call"]
"""The ranks of a run; a study's hosts; ranks with --share-hosts; a chore, or hosts that are only
kept from the idle timeout; and a call for more nodes."""
EXCLUSIVE = ("run", "study")
CALL_CPUS = 0.0002
"""On each node, for a call. No other reservation takes any CPU from a job's own Ray tasks."""
_LEAST_HELD = 0.0095  # More than any calls add up to.
_MOST, _LITTLE = 0.501, 0.001

_own_group_ids: set[str] = set()


class Reservation(NamedTuple):
    role: str
    """Empty for a group that is not raydlio's."""
    node_ids: frozenset[str]
    """Empty while it is pending."""
    family: str = ""
    is_ours: bool = False
    detail: str = ""
    """Who made it; for a call, its selector."""


@dataclass(frozen=True)
class Survey:
    """The cluster at one moment."""

    nodes: Sequence[Node]
    reservations: Sequence[Reservation]
    usage: Mapping[str, Usage]

    @cached_property
    def ours(self) -> set[str]:
        own = (r for r in self.reservations if r.is_ours and r.role in EXCLUSIVE)
        return {node_id for each in own for node_id in each.node_ids}

    @cached_property
    def taken(self) -> dict[str, Reservation]:
        return of_others(self.reservations, EXCLUSIVE)

    @cached_property
    def other_work(self) -> dict[str, dict[str, float]]:
        return held_by_other_work(self.usage)

    @cached_property
    def full(self) -> set[str]:
        """Other Ray work holds all their CPUs."""
        cpus = {node.id: node.cpus for node in self.nodes if node.cpus and node.id not in self.ours}
        held = self.other_work
        return {n for n in held if n in cpus and cpus[n] - held[n].get("CPU", 0) < _LEAST_HELD}

    @cached_property
    def in_use(self) -> set[str]:
        """By anyone else, however lightly."""
        return {*self.taken, *self.other_work, *of_others(self.reservations, ("guest",))}

    def can_answer_call(self, node: Node) -> bool:
        held = self.usage[node.id].held.get("CPU", 0) if node.id in self.usage else 0
        return node.cpus - held > CALL_CPUS / 2


def survey() -> Survey:
    """A fixed number of requests, for any number of nodes."""
    return Survey(live_nodes(), reservations(), read_usage() or {})


def reservations() -> list[Reservation]:
    def read() -> list[Reservation]:
        job, found = ray.get_runtime_context().get_job_id(), []
        for group in ray.util.placement_group_table().values():
            if group["state"] == "REMOVED":
                continue
            placed = group["bundles_to_node_id"].values() if group["state"] != "PENDING" else ()
            node_ids = frozenset(filter(None, placed))
            match group["name"].split(" ", 5):
                case ["raydlio", role, its_family, its_job, _, detail]:
                    is_ours = its_family == family() or its_job == job
                    found.append(Reservation(role, node_ids, its_family, is_ours, detail))
                case _:
                    found.append(Reservation("", node_ids))
        return found

    return ask_ray(lambda: next(read() for _ in while_connected([None])))


def of_others(found: Sequence[Reservation], roles: Collection[str]) -> dict[str, Reservation]:
    """By node."""
    others = (each for each in found if each.role in roles and not each.is_ours)
    return {node_id: each for each in others for node_id in each.node_ids}


def read_usage() -> dict[str, Usage] | None:
    return None if is_ray_client() else ask_ray(usage_by_node)


def held_by_other_work(usage: Mapping[str, Usage]) -> dict[str, dict[str, float]]:
    """By node and resource, without what this driver's job holds for the driver itself."""
    is_any_held = any(any(each.held.values()) for each in usage.values())
    found, for_driver = {}, ask_ray(held_for_driver) if is_any_held else {}
    for node_id, (held, _) in usage.items():
        own = for_driver.get(node_id, {})
        rest = {name: amount - own.get(name, 0) for name, amount in held.items()}
        if rest := {name: amount for name, amount in rest.items() if amount > _LEAST_HELD}:
            found[node_id] = rest
    return found


def is_own_group(group_id: str) -> bool:
    return group_id in _own_group_ids


def new_group(
    role: Role,
    bundles: list[dict[str, float]],
    selectors: list[dict[str, str]],
    detail: str,
    stack: contextlib.ExitStack,
) -> PlacementGroup:
    """One bundle a node. It ends with `stack`, or with this driver."""

    def create() -> Any:
        job = ray.get_runtime_context().get_job_id()
        return ray.util.placement_group(
            bundles,
            strategy="STRICT_SPREAD",
            name=f"raydlio {role} {family()} {job} {secrets.token_hex(4)} {detail}",
            bundle_label_selector=selectors if any(selectors) else None,
        )

    group: PlacementGroup = ask_ray(create)
    stack.callback(tell_ray, lambda: ray.util.remove_placement_group(group))
    _own_group_ids.add(group.id.hex())
    return group


def reserve(
    role: Role,
    nodes: Sequence[Node],
    ours: Collection[str],
    launch: Launch,
    observer: Observer,
    stack: contextlib.ExitStack,
    *,
    is_contested: bool = True,
) -> PlacementGroup | None:
    """A bundle on each node, in order. None if another driver came first, or a node is gone.

    `ours` are the nodes that this family has already. A study's own are not contested.
    """
    ids, is_contested = {node.id for node in nodes}, is_contested and role in EXCLUSIVE
    new = ids.difference(ours) if is_contested else set()
    bundles = [{f"node:{node.ip}": _MOST if node.id in new else _LITTLE} for node in nodes]
    selectors = [{"ray.io/node-id": node.id} for node in nodes]
    began, lines = time.monotonic(), WaitLines()
    with contextlib.ExitStack() as attempt:
        group = new_group(role, bundles, selectors, _this_driver(), attempt)
        while not ask_ray(lambda: group.wait(1)):
            if launch.cancel.is_set():
                raise KeyboardInterrupt
            now = Survey(live_nodes(), reservations(), {})
            is_overtaken = is_contested and (ids & now.taken.keys() or new & now.ours)
            if is_overtaken or ids - {node.id for node in now.nodes}:
                return None
            names = some([node.name for node in nodes])
            lines.tell(observer, driver_wait(began, f"Ray to reserve {names}"))
            if time.monotonic() - began > launch.startup_timeout:
                raise ClusterError(
                    f"Ray has not reserved {names} in {launch.startup_timeout:g} s",
                    "A node may have stopped answering, or other work may hold its node:ADDRESS "
                    "resource. See `ray status -v`, or raise --startup-timeout.",
                )
        if is_contested and ids & of_others(reservations(), EXCLUSIVE).keys():
            return None
        stack.push(attempt.pop_all())
    return group


def _this_driver() -> str:
    if job := submission_id():
        return f"the Ray job {job}"
    return f"process {os.getpid()} on {socket.gethostname()}"
