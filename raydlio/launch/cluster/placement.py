"""Giving a run its hosts: nodes that no other driver's run is using, reserved with one group."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydlio.config.host_plan import HostPlan, spread
from raydlio.launch.cluster.autoscaler import Call
from raydlio.launch.cluster.choice import HostRequest, Pairs
from raydlio.launch.cluster.inventory import (
    Node,
    live_nodes,
    match_hosts,
    own_node_id,
    some,
    usable_nodes,
)
from raydlio.launch.cluster.keeping import Kept, is_work, kept_hosts
from raydlio.launch.cluster.monitor import ask_ray, while_connected
from raydlio.launch.cluster.node_spec import FALLBACK_LABEL
from raydlio.launch.cluster.reservations import Role, Survey, reserve, survey
from raydlio.launch.cluster.waiting import HostWait, described, pause
from raydlio.launch.options import Launch
from raydlio.launch.ranks.failures import LostError
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.progress import Observer
from raydlio.units import counted

__all__ = [
    "Node",
    "Placement",
    "live_nodes",
    "match_hosts",
    "own_node_id",
    "placed",
    "usable_nodes",
]

_POLL_S = 0.25
_SETTLING_S = 3.0  # Before a run makes do with fewer hosts: the others may be just coming free.


@dataclass(frozen=True)
class Placement:
    hosts: tuple[HostPlan, ...]
    nodes: tuple[Node, ...]
    group: PlacementGroup
    bundles: tuple[int, ...]
    """Each host's index in the group."""


@contextlib.contextmanager
def placed(launch: Launch, ranks: int, observer: Observer) -> Iterator[Placement]:
    """Waits, and has the autoscaler add nodes, until there are enough for these ranks."""
    request, kept, groups = HostRequest(launch, ranks), kept_hosts(), list[PlacementGroup]()
    role: Role = ("guest" if launch.share_hosts else "run") if is_work() else "aside"
    with contextlib.ExitStack() as stack:

        def take(nodes: Sequence[Node], now: Survey | None) -> bool:
            ours = now.ours if now else ()
            group = reserve(role, nodes, ours, launch, observer, stack, is_contested=bool(now))
            groups.extend([group] if group else [])
            return bool(group)

        if kept and is_work():
            pairs = keep_hosts(kept, request, observer)
            if not take([node for _, node in pairs], None):
                raise _lost([node for _, node in pairs], live_nodes())
        else:
            with kept.waiting() if kept else contextlib.nullcontext():
                pairs = _acquire(request, observer, take, kept, is_alone=role == "run")
        nodes = tuple(node for _, node in pairs)
        if slow := [node.name for node in nodes if FALLBACK_LABEL in node.labels]:
            observer.note(
                f"note: raydlio does not know the private parts of Ray {ray.__version__}, so it "
                f"used `ray start` on {some(slow)}. Ranks start more slowly, and take more memory."
            )
        hosts = spread(ranks, [host for host, _ in pairs])
        yield Placement(hosts, nodes, groups[0], tuple(range(len(nodes))))


def keep_hosts(kept: Kept, request: HostRequest, observer: Observer) -> Pairs:
    """The hosts for this request, which the study keeps from now on."""
    pairs: Pairs = kept.choices.get(request.key, [])
    if pairs and {node.id for _, node in pairs} <= kept.held & {n.id for n in live_nodes()}:
        return pairs
    launch = request.launch
    with kept.waiting():
        take = partial(add_to_kept, kept, launch, observer)
        pairs = _acquire(request, observer, take, kept, is_alone=not launch.share_hosts)
    kept.choices[request.key] = pairs
    return pairs


def add_to_kept(
    kept: Kept, launch: Launch, observer: Observer, nodes: Sequence[Node], now: Survey
) -> bool:
    """With any that the study has let go. False if another driver came first."""
    ids = dict.fromkeys([*kept.node_ids, *(node.id for node in nodes)])
    if new := [node for node in now.nodes if node.id in ids and node.id not in kept.held]:
        role: Role = "aside" if launch.share_hosts else "study"
        if not reserve(role, new, now.ours, launch, observer, kept.groups):
            return False
        kept.held.update(node.id for node in new)
    kept.node_ids = list(ids)
    return True


def wait_for_dead_nodes(node_ids: Collection[str], launch: Launch, observer: Observer) -> None:
    """Wait until each of these nodes answers or Ray gives it up, which may take it a minute."""
    ping: Any = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    pings = ask_ray(
        lambda: [
            ping.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(each, soft=False)
            ).remote()
            for each in while_connected(node_ids)
        ]
    )
    began, lines = time.monotonic(), WaitLines()
    while pings and time.monotonic() - began < launch.startup_timeout:
        lines.tell(observer, driver_wait(began, "Ray to find out which nodes are left"))
        pings = ask_ray(partial(ray.wait, pings, num_returns=len(pings), timeout=_POLL_S))[1]
        if launch.cancel.is_set():
            raise KeyboardInterrupt


def _acquire(
    request: HostRequest,
    observer: Observer,
    take: Callable[[Sequence[Node], Survey], bool],
    kept: Kept | None = None,
    *,
    is_alone: bool,
) -> Pairs:
    """Nothing is taken until all can be, so no two runs wait for each other."""
    launch, candidates, offered_at = request.launch, Pairs(), None
    places = {node_id: place for place, node_id in enumerate(kept.node_ids if kept else ())}
    with Call(launch) as call:
        wait = HostWait(request, observer, call, kept)
        while True:
            cpu_s, now = time.process_time(), survey()
            alive = {node.id for node in now.nodes}
            if launch.names_each_host and any(node.id not in alive for _, node in candidates):
                raise _lost([node for _, node in candidates], now.nodes)
            candidates = request.candidates(
                now.nodes, own_node_id() if launch.named_hosts else None
            )
            blocked = {*now.taken, *now.full - places.keys()} if is_alone else set()
            blocked -= kept.held if kept else set()
            pairs = request.choose(candidates, blocked, partial(_turn, places, now))
            whole = request.choose(candidates)
            if not pairs or blocked & places.keys():
                offered_at, needed = None, _awaited(request, candidates, whole, now, places)
                wait.go_on(now, needed, blocked)
            else:
                offered_at = offered_at or time.monotonic()
                is_settled = len(pairs) >= len(whole) or time.monotonic() - offered_at > _SETTLING_S
                if is_settled and take([node for _, node in pairs], now):
                    _note_unused(request, candidates, pairs, blocked, now, observer)
                    return pairs
            pause(launch, min(time.process_time() - cpu_s, 0.5))


def _turn(places: dict[str, int], now: Survey, node: Node) -> float:
    """A study's own hosts come first, and those that others use come last."""
    return places.get(node.id, len(places) + (node.id in now.in_use) + (node.id in now.taken))


def _awaited(
    request: HostRequest, candidates: Pairs, whole: Pairs, now: Survey, kept_ids: Collection[str]
) -> list[Node]:
    """The nodes that could serve, and any that a study has let go and needs back."""
    ids = {node.id for _, node in (whole if request.launch.names_each_host else candidates)}
    ids |= now.taken.keys() & set(kept_ids)
    return [node for node in now.nodes if node.id in ids]


def _note_unused(
    request: HostRequest,
    candidates: Pairs,
    pairs: Pairs,
    blocked: set[str],
    now: Survey,
    observer: Observer,
) -> None:
    if len(pairs) < (whole := len(request.choose(candidates))):
        left = [node for _, node in candidates if node.id in blocked]
        holders = {now.taken[node.id] for node in left if node.id in now.taken}
        who = f"a run of {described(holders)}" if holders else "other Ray work"
        observer.note(
            f"note: this run gets {len(pairs):,} of {counted(whole, 'host')}, since {who} holds "
            f"{some([node.name for node in left])}. With --num-client-hosts {whole} it would wait "
            "for them."
        )
    elif request.launch.has_labels and len(pairs) < (count := len(candidates[: request.count])):
        observer.note(
            f"note: --hosts stands for {count:,} nodes, and only {len(pairs):,} of them "
            f"will run the {counted(request.ranks, 'rank')}. Ask for more ranks to use them all."
        )


def _lost(nodes: Sequence[Node], alive: Sequence[Node]) -> LostError:
    ids = {node.id for node in alive}
    gone = some([node.name for node in nodes if node.id not in ids])
    return LostError(f"the Ray node of {gone} is gone", "See `ray status`.")
