"""How far each rank has come with MPI, and which of them the others are waiting for."""

from __future__ import annotations

import contextlib
import itertools
import signal
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from raydlio.metrics.health import named
from raydlio.mpi.host.messages import (
    Ended,
    Fault,
    Fence,
    Finalized,
    HostReport,
    Joined,
    Lookup,
    World,
)
from raydlio.units import counted

_Key = tuple[str, tuple[int, ...] | None]


class KeyExchange:
    """The driver's part in PMI and PMIx: it joins the hosts' keys, once for each fence."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._arrived: dict[_Key, dict[int, deque[bytes]]] = {}
        self._outboxes: dict[int, list[Fence | Lookup]] = defaultdict(list)
        self.completed = 0
        """How many fences have completed."""

    def add(self, host: int, message: Fence | Lookup) -> None:
        if isinstance(message, Lookup):
            owner = self._world.host_of_rank[message.rank]
            self._outboxes[owner if message.data is None else message.asking_host].append(message)
            return
        key = (message.protocol, message.ranks)
        if key not in self._arrived:
            hosts = {self._world.host_of_rank[rank] for rank in self._ranks(key)}
            self._arrived[key] = {each: deque() for each in sorted(hosts)}
        queues = self._arrived[key]
        queues[host].append(message.data)
        if all(queues.values()):
            joined = Fence(*key, b"".join(queue.popleft() for queue in queues.values()))
            for each in queues:
                self._outboxes[each].append(joined)
            self.completed += 1
            if not any(queues.values()):
                del self._arrived[key]

    def take(self, host: int) -> list[Fence | Lookup]:
        return self._outboxes.pop(host, [])

    def ranks_in_open_fences(self) -> Iterator[tuple[int, bool]]:
        """Each rank of an unfinished fence, and whether its host has arrived."""
        for key, queues in self._arrived.items():
            for rank in self._ranks(key):
                yield rank, bool(queues[self._world.host_of_rank[rank]])

    def _ranks(self, key: _Key) -> tuple[int, ...] | range:
        return key[1] or range(self._world.size)


@dataclass(frozen=True)
class Absence:
    ranks: Sequence[int]
    message: str
    is_at_start: bool


class Roster:
    def __init__(self, world: World, host_names: Sequence[str], has_mpi: bool) -> None:
        self.world, self._names, self._has_mpi = world, host_names, has_mpi
        self.keys = KeyExchange(world)
        self.joined: set[int] = set()
        self.protocol: str | None = None
        self.ended: dict[int, Ended] = {}
        self._not_finalized: set[int] = set()
        self._at_barrier: dict[int, Sequence[int]] = {}
        self._faults: dict[int, Fault] = {}

    def host_of(self, rank: int) -> str:
        return self._names[self.world.host_of_rank[rank]]

    def hear(self, host: int, report: HostReport) -> None:
        self._at_barrier[host] = report.at_barrier
        for event in report.events:
            match event:
                case Joined():
                    self.joined.add(event.rank)
                    self._not_finalized.add(event.rank)
                    self.protocol = event.protocol
                case Finalized():
                    self._not_finalized.discard(event.rank)
                case Fence() | Lookup():
                    self.keys.add(host, event)
                case Fault():
                    self._faults.setdefault(event.rank, event)
                case Ended():
                    self.ended[event.rank] = event
                    if fault := self._fault_of(event):
                        self._faults.setdefault(event.rank, fault)

    def first_fault(self) -> Fault | None:
        if self._faults:
            # A rank's peers abort when it is killed, and their hosts' clocks may be ahead.
            def is_consequence(fault: Fault) -> bool:
                return self._has_mpi and not fault.cause.endswith(("(SIGKILL)", "(SIGSEGV)"))

            return min(self._faults.values(), key=lambda each: (is_consequence(each), each.at))
        if self.joined and (gone := self.ended.keys() - self.joined):
            cause = f"ended without calling MPI_Init, which {counted(len(self.joined), 'rank')} did"
            return Fault(min(gone), 1, cause, "Every rank of a job must call it, or none.")
        return None

    @property
    def progress(self) -> tuple[int, ...]:
        """Changes whenever a rank joins the job or enters a fence, or a fence completes."""
        return len(self.joined), self.keys.completed, len(self._in_fence())

    def absence(self) -> Absence | None:
        """The ranks that others are waiting for, if any."""
        everyone = range(self.world.size)
        if self.joined and (missing := [rank for rank in everyone if rank not in self.joined]):
            message = f"{_ranks_wait(len(self.joined))} in MPI_Init for {self.located(missing)}"
            return Absence(missing, message, is_at_start=True)
        if not (inside := self._in_fence()):
            return None
        expected = {rank for rank, _ in self.keys.ranks_in_open_fences()} or set(everyone)
        if not (missing := sorted(expected - inside)):
            return None
        # A PMIx server does not tell which of its ranks it still waits for.
        some = "one or more of " if self.protocol == "pmix" and len(missing) > 1 else ""
        message = f"{_ranks_wait(len(inside))} in a fence for {some}{self.located(missing)}"
        return Absence(missing, message, not self.keys.completed)

    def states(self) -> list[str]:
        in_fence, is_starting = self._in_fence(), len(self.joined) < self.world.size

        def state(rank: int) -> str:
            if rank in self.ended:
                return _ending(self.ended[rank].status)
            if rank not in self.joined:
                return "has not called MPI_Init" if self._has_mpi else "running"
            if rank not in self._not_finalized:
                return "past MPI_Finalize"
            if is_starting:
                return "waits in MPI_Init"
            return "waits in a fence" if rank in in_fence else "has joined the job"

        return list(map(state, range(self.world.size)))

    def located(self, ranks: Iterable[int]) -> str:
        """`ranks 2-5 on a, rank 7 on b`."""
        by_host = defaultdict[str, list[int]](list)
        for rank in ranks:
            by_host[self.host_of(rank)].append(rank)
        return named([f"{rank_list(own)} on {host}" for host, own in by_host.items()])

    def _in_fence(self) -> set[int]:
        arrived = {rank for rank, has_arrived in self.keys.ranks_in_open_fences() if has_arrived}
        return arrived.union(*self._at_barrier.values())

    def _fault_of(self, end: Ended) -> Fault | None:
        if end.status:
            return Fault(end.rank, end.status, _ending(end.status), at=end.at)
        if end.rank in self._not_finalized:
            hint = "The other ranks could wait for it for ever."
            return Fault(end.rank, 1, "ended without calling MPI_Finalize", hint, end.at)
        return None


def rank_list(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {number_ranges(ranks)}"


def number_ranges(numbers: Iterable[int]) -> str:
    """`0-3,8`."""
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in run] for _, run in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _ranks_wait(count: int) -> str:
    return f"{counted(count, 'rank')} {'was' if count == 1 else 'were'} waiting"


def _ending(status: int) -> str:
    text = f"ended with status {status}"
    with contextlib.suppress(ValueError):
        text += f" ({signal.Signals(status - 128).name})"
    return text
