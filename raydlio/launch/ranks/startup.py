"""Starts a group of ranks: places them, starts their actors, and connects the barrier."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
from raydlio.launch.ranks.calls import answers, send
from raydlio.launch.ranks.group import POLL_S, RankGroup
from raydlio.launch.supply.hosts import supply_hosts
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.health import named
from raydlio.metrics.progress import Observer, Progress
from raydlio.rank.limits import raise_open_files
from raydlio.rank.process import host_facts

_STARTING_PER_HOST = 8  # Starting takes a CPU-second; more at once only trips Ray's own timeouts.
_STARTING_AT_ONCE = 1024
_HOST_WAIT_S = 1.0  # A host's first rank waits this long for the others before it answers.
_UNSEEN_S = 10.0  # A rank that the first has not seen by then is asked itself: it may have died.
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
                set_up(group, with_barrier)
                yield group
        finally:
            tell_ray(lambda: [ray.kill(each) for each in while_connected(group.actors) if each])


def require_open_files(ranks: int, limit: int) -> None:
    """Ray's head keeps connections to each rank, and the driver may need one after a fault.

    Without one, Ray would retry in silence.
    """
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


class _Question(NamedTuple):
    """Which of these ranks, all on the host of `actor`, are running?"""

    actor: int
    ranks: list[int]


class _Starter:
    """Creates the actors in waves. It calls only each host's first, and so connects to no other.

    The driver owns them all, so that they end with it, and none with another rank.
    """

    def __init__(self, group: RankGroup, placement: Placement) -> None:
        self._group, self._name = group, secrets.token_hex(12)
        remote_rank: Any = ray.remote(actor.Rank)
        runtime_envs = supply_hosts(placement.nodes, group.launch, group.observer)
        self._on_host = [
            remote_rank.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement.group, bundle),
                runtime_env=runtime_env,
                num_cpus=0,
                max_restarts=0,  # A restarted rank would falsify the result.
                max_concurrency=3,  # A call that waits for a task must not hold up the next.
                enable_task_events=False,  # The driver and the GCS would record every heartbeat.
            )
            for bundle, runtime_env in zip(placement.bundles, runtime_envs, strict=True)
        ]
        self._unborn = {
            index: range(first, first + host.ranks)
            for index, (first, host) in enumerate(zip(group.leaders, group.hosts, strict=True))
        }
        self.starting: dict[int, dict[int, float]] = {}
        """By host, the ranks that are starting, each with when the driver will ask it directly."""
        self._questions: dict[Any, _Question] = {}
        self.started = 0

    def fill_wave(self) -> None:
        group, due = self._group, list[int]()
        room = _STARTING_AT_ONCE - sum(map(len, self.starting.values()))
        for index, unborn in list(self._unborn.items()):
            count = min(len(unborn), _STARTING_PER_HOST - len(self.starting.get(index, ())))
            if count > room - len(due):
                break
            due += unborn[:count]
            self._unborn[index] = unborn[count:]
            if not self._unborn[index]:
                del self._unborn[index]
        send(due, self._create)
        now = time.monotonic()
        for rank in due:
            self.starting.setdefault(group.host_index[rank], {})[rank] = now + _UNSEEN_S
        asked = {question.actor for question in self._questions.values()}
        questions = []
        for index, ranks in self.starting.items():
            if (leader := group.leaders[index]) in asked:
                continue
            questions.append(_Question(leader, list(ranks)))
            if leader not in ranks:
                unseen = (rank for rank, at in ranks.items() if at < now and rank not in asked)
                questions += [_Question(rank, [rank]) for rank in unseen]
        self._questions |= send(
            questions, lambda q: group.actors[q.actor].started.remote(q.ranks, _HOST_WAIT_S)
        )

    def _create(self, rank: int) -> int:
        group, index = self._group, self._group.host_index[rank]
        group.actors[rank] = self._on_host[index].remote(
            self._name,
            rank=rank,
            ranks=group.ranks,
            local_rank=rank - group.leaders[index],
            local_ranks=group.hosts[index].ranks,
            host=group.hosts[index].name,
            stall_timeout_s=group.launch.stall_timeout,
        )
        return rank

    def receive(self) -> bool:
        """Returns whether any more ranks have started."""
        group, before = self._group, self.started
        for question, answer in answers(self._questions, POLL_S, group.launch.stall_timeout):
            if isinstance(answer, RayError):
                group.raise_for(question.actor, answer)
            index = group.host_index[question.actor]
            ranks = self.starting.pop(index, {})
            if question.actor in ranks and question.actor == group.leaders[index]:
                # Until now, the host as a whole was slow.
                ranks = dict.fromkeys(ranks, time.monotonic() + _UNSEEN_S)
            if left := {rank: at for rank, at in ranks.items() if rank not in answer}:
                self.starting[index] = left
            self.started += len(ranks) - len(left)
        return self.started > before


def _start_actors(group: RankGroup, placement: Placement, meanwhile: Callable[[], object]) -> None:
    starter = _Starter(group, placement)
    starter.fill_wave()
    meanwhile()
    moved_at, lines = time.monotonic(), WaitLines()
    while True:
        group.observer.progress(Progress("starting ranks", starter.started, group.ranks, "ranks"))
        if starter.started == group.ranks:
            return
        starter.fill_wave()
        if starter.receive():
            moved_at = time.monotonic()
        group.check()
        hosts = named([group.hosts[index].name for index in sorted(starter.starting)])
        lines.tell(group.observer, driver_wait(moved_at, f"the next rank to start on {hosts}"))
        if time.monotonic() - moved_at > (timeout_s := group.launch.startup_timeout):
            raise ClusterError(
                f"no further rank has answered on {hosts} for {timeout_s:g} s, "
                f"with {starter.started:,} of {group.ranks:,} started",
                "Ray's logs there tell whether its workers could start (raylet.out), and whether "
                "a runtime_env is still being installed (runtime_env_setup-*.log). This machine "
                "must also reach their ports. If they are only slow, raise --startup-timeout.",
            )


def set_up(group: RankGroup, with_barrier: bool) -> None:
    """The first stages of ranks that have just started."""
    if with_barrier:
        _connect(group)
    else:
        launch = group.launch
        group.all(actor.set_up_without_barrier, group.environment, launch.interface, launch.bind_to)
    group.facts = group.all(host_facts, ranks=group.leaders)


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
