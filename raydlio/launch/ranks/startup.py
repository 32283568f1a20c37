"""Starts a group of ranks: places them, starts their actors, and connects the barrier."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raydlio.collective.topology import tree_links
from raydlio.collective.tree import Membership, Peer
from raydlio.config.environment import Environment
from raydlio.errors import ClusterError, UsageError
from raydlio.launch.cluster.discovery import is_ray_client
from raydlio.launch.cluster.monitor import tell_ray, watching_raylets, while_connected
from raydlio.launch.cluster.placement import Placement, placed
from raydlio.launch.options import Launch
from raydlio.launch.ranks import actor
from raydlio.launch.ranks.group import RankGroup
from raydlio.launch.supply.hosts import supply_hosts
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.health import named
from raydlio.metrics.progress import Observer, Progress
from raydlio.rank.limits import raise_open_files
from raydlio.rank.process import host_facts

_STARTING_PER_HOST = 8  # Starting takes a CPU-second; more at once only trips Ray's own timeouts.
_STARTING_AT_ONCE = 512
_FILES_A_RANK, _OTHER_FILES = 2, 128
_CONNECT_TIMEOUT_S = 15.0
_CALLS_PER_S = 200  # The last rank is told to connect this much later than the first, at worst.


@contextlib.contextmanager
def start_ranks(
    launch: Launch,
    ranks: int,
    environment: Environment,
    observer: Observer,
    with_barrier: bool = True,
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[RankGroup]:
    """Needs a Ray connection. The actors and the reservation end with the block.

    `meanwhile` is the driver's own work, which it does while the first actors start.
    """
    if not is_ray_client():
        require_open_files(ranks, raise_open_files())
    with placed(launch, ranks, observer) as placement:
        group = RankGroup(launch, placement, environment, observer)
        try:
            # A ray:// driver need not reach the nodes.
            with watching_raylets(() if is_ray_client() else group.raylets):
                _start_actors(group, placement, meanwhile)
                if with_barrier:
                    _connect(group)
                else:
                    group.all(
                        actor.set_up_without_barrier, environment, launch.interface, launch.bind_to
                    )
                group.facts = group.all(host_facts, ranks=group.leaders)
                yield group
        finally:
            tell_ray(lambda: [ray.kill(each) for each in while_connected(group.actors) if each])


def require_open_files(ranks: int, limit: int) -> None:
    """The driver keeps a connection to each rank. Without one, Ray would retry in silence."""
    if (needed := _FILES_A_RANK * ranks + _OTHER_FILES) > limit:
        raise UsageError(
            f"{ranks:,} ranks need about {needed:,} open files on this machine, "
            f"and its hard limit is {limit:,}",
            "Raise `ulimit -Hn` here and on Ray's head (nofile in /etc/security/limits.conf, "
            "or the container's --ulimit).",
        )


def wave_size(hosts: int) -> int:
    """How many ranks may be starting at one time."""
    return min(_STARTING_PER_HOST * hosts, _STARTING_AT_ONCE)


def _start_actors(group: RankGroup, placement: Placement, meanwhile: Callable[[], object]) -> None:
    # A restarted rank would falsify the result. One thread works, and the others answer the driver.
    remote_rank: Any = ray.remote(actor.Rank)
    settings = {"num_cpus": 0, "max_restarts": 0, "max_concurrency": 3}
    runtime_envs = supply_hosts(placement.nodes, group.launch, group.observer)
    on_host = [
        remote_rank.options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement.group, bundle),
            runtime_env=runtime_env,
            **settings,
        )
        for bundle, runtime_env in zip(placement.bundles, runtime_envs, strict=True)
    ]

    def start(rank: int) -> Any:
        index = group.host_index[rank]
        group.actors[rank] = on_host[index].remote(
            rank=rank,
            ranks=group.ranks,
            local_rank=rank - group.leaders[index],
            local_ranks=group.hosts[index].ranks,
            host=group.hosts[index].name,
            stall_timeout_s=group.launch.stall_timeout,
        )
        return group.actors[rank].heartbeat.remote()

    # Every host's first rank, then every host's second, and so on.
    queue = deque(sorted(range(group.ranks), key=lambda r: r - group.leaders[group.host_index[r]]))
    wave = wave_size(len(group.hosts))
    starting: dict[Any, int] = {}

    def fill_wave() -> None:
        due = [queue.popleft() for _ in range(min(len(queue), wave - len(starting)))]
        starting.update(group.send(due, start))

    fill_wave()
    meanwhile()
    moved_at, lines = time.monotonic(), WaitLines()
    while True:
        started = group.ranks - len(queue) - len(starting)
        group.observer.progress(Progress("starting ranks", started, group.ranks, "ranks"))
        if started == group.ranks:
            return
        fill_wave()
        for rank, answer in group.answers(starting, 0.25):
            moved_at = time.monotonic()
            if isinstance(answer, RayError):
                group.raise_for(rank, answer)
        group.check()
        hosts = list(dict.fromkeys(group.host_of(r) for r in starting.values()))
        awaited = f"the next rank to start on {named(hosts)}"
        lines.tell(group.observer, driver_wait(moved_at, awaited))
        if time.monotonic() - moved_at > group.launch.startup_timeout:
            raise ClusterError(
                f"no rank has started on {named(hosts)} for {group.launch.startup_timeout:g} s",
                "Check the memory and Ray's logs there, and that this machine reaches their "
                "ports; or raise --startup-timeout.",
            )


def _connect(group: RankGroup) -> None:
    launch = group.launch
    listening = group.all(actor.set_up_process, group.environment, launch.interface, launch.bind_to)
    group.pids = [pid for _, pid in listening]
    peers = [
        Peer(rank, group.host_of(rank), endpoint) for rank, (endpoint, _) in enumerate(listening)
    ]
    links = tree_links([host.ranks for host in group.hosts])
    timeout_s = _CONNECT_TIMEOUT_S + group.ranks / _CALLS_PER_S
    token = secrets.token_bytes(32)

    def membership(rank: int) -> tuple[Membership, float]:
        parent, children = links[rank].parent, tuple(peers[c] for c in links[rank].children)
        parent_peer = None if parent is None else peers[parent]
        return Membership(peers[rank], parent_peer, children, token), timeout_s

    group.all(actor.join, f"raydlio-{secrets.token_hex(4)}", per_rank_args=membership)
