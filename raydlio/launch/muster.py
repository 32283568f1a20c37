"""From a number of ranks to a crew: place them, start their actors, and connect the barrier."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raydlio.collective.topology import tree_links
from raydlio.collective.tree import Membership, Peer
from raydlio.config.environment import Environment
from raydlio.errors import ClusterError
from raydlio.launch import actor
from raydlio.launch.crew import Crew
from raydlio.launch.options import Launch
from raydlio.launch.placement import Placement, placed
from raydlio.metrics.progress import Observer, Progress
from raydlio.rank.process import host_facts

_STARTING_PER_HOST = 8  # Starting takes a CPU-second; more at once only trips Ray's own timeouts.
_STARTING_AT_ONCE = 512
_CONNECT_TIMEOUT_S = 15.0
_CALLS_PER_S = 200  # The last rank is told to connect this much later than the first, at worst.


@contextlib.contextmanager
def muster(
    launch: Launch, ranks: int, environment: Environment, observer: Observer
) -> Iterator[Crew]:
    """Needs a Ray connection. The actors and the reservation end with the block."""
    with placed(launch, ranks, observer) as placement:
        crew = Crew(launch, placement, environment, observer)
        try:
            _start_actors(crew, placement)
            _connect(crew)
            crew.facts = crew.all(host_facts, ranks=crew.leaders)
            yield crew
        finally:
            for each in filter(None, crew.actors):
                ray.kill(each)


def wave_size(hosts: int) -> int:
    """How many ranks may be starting at one time."""
    return min(_STARTING_PER_HOST * hosts, _STARTING_AT_ONCE)


def _start_actors(crew: Crew, placement: Placement) -> None:
    # A restarted rank would falsify the result. One thread works, and the others answer the driver.
    remote_rank: Any = ray.remote(actor.Rank)
    settings = {"num_cpus": 0, "max_restarts": 0, "max_concurrency": 3}
    on_host = [
        remote_rank.options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement.group, bundle),
            **settings,
        )
        for bundle in placement.bundles
    ]

    def start(rank: int) -> Any:
        index = crew.host_index[rank]
        crew.actors[rank] = on_host[index].remote(
            rank=rank,
            ranks=crew.ranks,
            local_rank=rank - crew.leaders[index],
            local_ranks=crew.hosts[index].ranks,
            host=crew.hosts[index].name,
            stall_timeout_s=crew.launch.stall_timeout,
        )
        return crew.actors[rank].heartbeat.remote()

    # Every host's first rank, then every host's second, and so on.
    queue = deque(sorted(range(crew.ranks), key=lambda r: r - crew.leaders[crew.host_index[r]]))
    wave = wave_size(len(crew.hosts))
    starting: dict[Any, int] = {}
    moved_at = time.monotonic()
    while True:
        started = crew.ranks - len(queue) - len(starting)
        crew.observer.progress(Progress("starting ranks", started, crew.ranks, "ranks"))
        if started == crew.ranks:
            return
        while queue and len(starting) < wave:
            rank = queue.popleft()
            starting[start(rank)] = rank
        for answer in ray.wait(list(starting), num_returns=len(starting), timeout=0.25)[0]:
            rank, moved_at = starting.pop(answer), time.monotonic()
            try:
                ray.get(answer)
            except RayError as error:
                crew.raise_for(rank, error)
        if crew.launch.cancel.is_set():
            raise KeyboardInterrupt
        if time.monotonic() - moved_at > crew.launch.startup_timeout:
            hosts = dict.fromkeys(crew.hosts[crew.host_index[r]].name for r in starting.values())
            raise ClusterError(
                f"no rank has started on {', '.join(hosts)} for {crew.launch.startup_timeout:g} s",
                "Check the memory and Ray's logs there, and that this machine reaches their "
                "ports; or raise --startup-timeout.",
            )


def _connect(crew: Crew) -> None:
    launch = crew.launch
    settled = crew.all(actor.settle, crew.environment, launch.interface, launch.bind_to)
    crew.pids = [pid for _, pid in settled]
    peers = [
        Peer(rank, crew.hosts[crew.host_index[rank]].name, endpoint)
        for rank, (endpoint, _) in enumerate(settled)
    ]
    links = tree_links([host.ranks for host in crew.hosts])
    timeout_s = _CONNECT_TIMEOUT_S + crew.ranks / _CALLS_PER_S
    token = secrets.token_bytes(32)

    def membership(rank: int) -> tuple[Membership, float]:
        parent, children = links[rank].parent, tuple(peers[c] for c in links[rank].children)
        parent_peer = None if parent is None else peers[parent]
        return Membership(peers[rank], parent_peer, children, token), timeout_s

    crew.all(actor.join, f"raydlio-{secrets.token_hex(4)}", own=membership)
