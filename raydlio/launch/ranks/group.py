"""Runs tasks on all ranks and waits for them, under the watchdog."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from raydlio.config.environment import Environment
from raydlio.errors import BarrierError, ClusterError, RaydlioError
from raydlio.launch.cluster.monitor import HINT, Service, head_fault
from raydlio.launch.cluster.placement import Placement
from raydlio.launch.options import Launch
from raydlio.launch.ranks import failures
from raydlio.launch.ranks.calls import answers, send
from raydlio.launch.ranks.courier import Courier, News
from raydlio.launch.ranks.tasks import pack_arguments, pack_task, unpack_reply
from raydlio.launch.ranks.watchdog import HOST_SILENCE_S, Stall, Watchdog
from raydlio.launch.waits import WaitLines
from raydlio.metrics.hosts import HostFacts
from raydlio.metrics.operations import OperationRecord
from raydlio.metrics.progress import Observer, Progress
from raydlio.rank.activity import Heartbeat

Value = TypeVar("Value")

POLL_S = 0.25
_HOSTS_PER_S = 1250  # The most hosts that the driver asks for their heartbeats.
_PATIENCE_S = 2.0  # With a host's first rank, before the driver asks the others itself.
_HUNG_S = 1.0  # A rank that is this late is not asked for stacks.
_CAUSE_WAIT_S = 3.0  # After a barrier error, wait this long for the error that caused it.
_DRIVER_PAUSE_S = 5.0


def beat_interval_s(hosts: int, stall_timeout_s: float) -> float:
    return max(min(1.0, stall_timeout_s / 4), hosts / _HOSTS_PER_S)


class RankGroup:
    def __init__(
        self, launch: Launch, placement: Placement, environment: Environment, observer: Observer
    ) -> None:
        self.launch, self.environment, self.observer = launch, environment, observer
        self.hosts, self.nodes = placement.hosts, placement.nodes
        self.host_index = [i for i, host in enumerate(self.hosts) for _ in range(host.ranks)]
        self.ranks = len(self.host_index)
        self.leaders = [
            r for r, i in enumerate(self.host_index) if not r or i != self.host_index[r - 1]
        ]
        """The first rank of each host."""
        self.facts: list[HostFacts] = []
        self.actors: list[Any] = [None] * self.ranks
        self.pids: list[int] = []
        self.step_rows = [bytearray() for _ in range(self.ranks)]
        host_of_rank = [self.hosts[i].name for i in self.host_index]
        self.operations = OperationRecord(host_of_rank)
        self.watchdog = Watchdog(host_of_rank, launch.stall_timeout)
        leader_of = [self.leaders[index] for index in self.host_index]
        self._courier = Courier(self.actors, leader_of, self.watchdog.statuses)
        self._beat_interval_s = beat_interval_s(len(self.hosts), launch.stall_timeout)
        self._next_beat_at = 0.0
        self._has_news = False
        self.raylets = [
            Service(f"Ray's raylet on {host.name}", node.ip, node.port)
            for host, node in zip(self.hosts, self.nodes, strict=False)
        ]

    def all(
        self,
        task: Callable[..., Value],
        *arguments: Any,
        ranks: Iterable[int] | None = None,
        per_rank_args: Callable[[int], Sequence[Any]] = lambda rank: (),
        stage: Progress | None = None,
        in_step: bool = False,
    ) -> list[Value]:
        """Run `task(context, *arguments, *per_rank_args(rank))` on these ranks, by default on all.

        `stage` is shown with the sum of what the ranks have done, or, if they move `in_step`, with
        what the slowest has. A rank that raises, dies or stalls raises here.
        """
        ranks = list(range(self.ranks) if ranks is None else ranks)
        courier, values, lines = self._courier, dict[int, Value](), WaitLines()
        own_arguments = {rank: pack_arguments(per_rank_args(rank)) for rank in ranks}
        courier.order(pack_task(task, arguments), own_arguments)
        self.watchdog.restart(time.monotonic())
        self._ask(time.monotonic() + self._beat_interval_s)
        for rank in ranks:
            status = self.watchdog.statuses[rank]
            status.beat = _without_counts(status.beat)
        polled_at, shown = time.monotonic(), None
        while True:
            if stage:
                if self._has_news or not shown:
                    shown, self._has_news = self._progress(stage, ranks, in_step), False
                self.observer.progress(shown)
            if not courier.awaited:
                return [values[rank] for rank in ranks]
            self.check()
            if errors := self._receive(values, POLL_S):
                self._raise_root_cause(errors)
            now = time.monotonic()
            if now - polled_at > _DRIVER_PAUSE_S:
                self.watchdog.discount_pause(now - polled_at - POLL_S, now)
            polled_at = now
            if now >= self._next_beat_at:
                working, interval_s = sorted(courier.awaited), self._beat_interval_s
                if stall := self.watchdog.stall(working, now):
                    self._raise_stall(stall)
                lines.tell(self.observer, self._waiting(working))
                self._next_beat_at = max(self._next_beat_at + interval_s, now + POLL_S)
                courier.include_idle(since=now - interval_s / 2)
            self._ask(self._next_beat_at)

    def host_of(self, rank: int) -> str:
        return self.hosts[self.host_index[rank]].name

    @contextlib.contextmanager
    def uncancelled(self) -> Iterator[None]:
        """For cleaning up after a job that was cancelled."""
        launch, self.launch = self.launch, replace(self.launch, cancel=threading.Event())
        try:
            yield
        finally:
            self.launch = launch

    def check(self) -> None:
        """Raises if the job was cancelled, or a raylet under its ranks is gone."""
        if self.launch.cancel.is_set():
            raise KeyboardInterrupt
        for leader, raylet in zip(self.leaders, self.raylets, strict=False):
            if raylet.fault:
                self._raise(failures.LostError(raylet.fault, HINT), [leader])

    def first(self, task: Callable[..., Value], *arguments: Any, stage: str = "") -> Value:
        """Run the task on rank 0 alone."""
        return self.all(task, *arguments, ranks=[0], stage=Progress(stage) if stage else None)[0]

    def collect(self, timeout_s: float | None = None) -> None:
        """Fetch the step records that the ranks still hold.

        With a timeout, take what comes in that time. Without, a rank that gives none is an error.
        """
        if timeout_s and head_fault():
            return
        courier, lines = self._courier, WaitLines()
        courier.roll_call()
        deadline = time.monotonic() + (timeout_s or self.launch.stall_timeout)
        patience_s = timeout_s / 4 if timeout_s else _PATIENCE_S
        while courier.awaited and (left_s := deadline - time.monotonic()) > 0:
            self._ask(0.0, patience_s)
            errors = self._receive({}, min(left_s, POLL_S, patience_s / 2))
            if errors and not timeout_s:
                self._raise_root_cause(errors)
            lines.tell(self.observer, self._waiting(()))
        if courier.awaited and not timeout_s:
            causes = dict.fromkeys(sorted(courier.awaited), "did not send its records")
            self._raise_stall(Stall(causes, "Check that the host is up and reachable."))

    def _waiting(self, working: Sequence[int]) -> str:
        waits = self.watchdog.waits(working, time.monotonic())
        return self.environment.redact(failures.waiting(waits, self.watchdog.statuses))

    def _ask(self, until: float, patience_s: float = _PATIENCE_S) -> None:
        self._courier.ask(until, min(patience_s, self.watchdog.most_silence_s / 2))

    def _receive(self, values: dict[int, Any], timeout_s: float) -> dict[int, Exception]:
        errors: dict[int, Exception] = {}
        for news in self._courier.receive(timeout_s, self.launch.stall_timeout):
            if not isinstance(news, News):
                errors.setdefault(*news)
                continue
            rank, beat, parcels, packed = news
            for _, rows, operations in parcels:
                self.step_rows[rank] += rows
                if operations:
                    self.operations.enter(rank, operations)
            if beat:
                self.watchdog.hear(rank, beat, time.monotonic())
                self._has_news = True
            if packed is not None:
                values[rank], error = unpack_reply(packed)
                if error:
                    errors[rank] = error
        return errors

    def _progress(self, stage: Progress, ranks: Sequence[int], in_step: bool) -> Progress:
        beats = [self.watchdog.statuses[rank].beat for rank in ranks]
        done = [beat.done for beat in beats]
        shares = [beat.compute_s / beat.steps_s for beat in beats if beat.steps_s]
        return replace(
            stage,
            done=min(done) if in_step else sum(done),
            moved_bytes=sum(beat.moved_bytes for beat in beats),
            au_percent=100 * sum(shares) / len(shares) if shares else None,
            silent_s=max(beat.silent_s for beat in beats),
        )

    def _raise_root_cause(self, errors: dict[int, Exception]) -> NoReturn:
        def is_consequence(rank: int) -> bool:
            return isinstance(errors[rank], BarrierError)

        def is_cut_off(error: Exception) -> bool:
            peer = error.peer if isinstance(error, BarrierError) else None
            silent_s = (
                0 if peer is None else self.watchdog.statuses[peer].silent_s(time.monotonic())
            )
            return silent_s > HOST_SILENCE_S / 2

        deadline = time.monotonic() + _CAUSE_WAIT_S
        while self._courier.awaited and all(map(is_consequence, errors)):
            # A peer that is unreachable will report nothing.
            if time.monotonic() > deadline or any(map(is_cut_off, errors.values())):
                break
            self._ask(time.monotonic() + self._beat_interval_s)
            errors |= self._receive({}, POLL_S)
        # Among barrier errors, prefer the highest rank: a child that cannot reach its parent
        # has a more exact error than the parent that waits for it.
        rank = min(
            errors, key=lambda rank: (is_consequence(rank), -rank if is_consequence(rank) else rank)
        )
        self.raise_for(rank, errors[rank])

    def raise_for(self, rank: int, error: Exception) -> NoReturn:
        status = self.watchdog.statuses[rank]
        if isinstance(error, RaydlioError):
            peer = error.peer if isinstance(error, BarrierError) else None
            ranks = [rank] if peer is None else [peer, rank]
            self._raise(failures.raised(rank, status, error), ranks)
        self._raise(failures.died(rank, status, error), [rank])

    def _raise_stall(self, stall: Stall) -> NoReturn:
        ranks = list(stall.causes)[: failures.MAX_STACKS]
        helpers = {r: near for r in ranks if (near := self._nearest_to_answer(r)) is not None}

        def ask_for_stacks(rank: int) -> Any:
            pid = None if helpers[rank] == rank else self.pids[rank]
            return self.actors[helpers[rank]].stacks.remote(pid)

        calls = send(list(helpers), ask_for_stacks)
        stacks = dict.fromkeys(ranks, "none: its process does not answer")
        for rank, text in answers(calls, 4, self.launch.stall_timeout):
            stacks[rank] = text if text and isinstance(text, str) else stacks[rank]
        self._raise(failures.stalled(stall, self.watchdog.statuses, stacks), list(stall.causes))

    def _nearest_to_answer(self, rank: int) -> int | None:
        """The rank itself, or if it hangs, one on its host that can look at its process."""
        index, now = self.host_index[rank], time.monotonic()
        first = self.leaders[index]
        others = range(first, first + self.hosts[index].ranks) if self.pids else ()
        statuses = self.watchdog.statuses
        return next((r for r in (rank, *others) if statuses[r].silent_s(now) < _HUNG_S), None)

    def _raise(self, error: RaydlioError, ranks: Sequence[int]) -> NoReturn:
        stacks = error.stacks
        if isinstance(error, failures.LostError):
            error = self._prefer_ray_failure(error, ranks)
        redact = self.environment.redact
        error = type(error)(redact(error.message), redact(error.hint))
        error.stacks = redact(stacks)
        error.culprits = tuple(
            failures.culprit(rank, self.watchdog.statuses[rank]) for rank in ranks
        )
        if isinstance(error, failures.LostError):
            error.node_ids = frozenset(self.nodes[self.host_index[rank]].id for rank in ranks)
        raise error from None

    def _prefer_ray_failure(self, error: RaydlioError, ranks: Sequence[int]) -> RaydlioError:
        """Ranks die soon after their raylet, which is then the better explanation."""
        if fault := head_fault():
            return ClusterError(fault, HINT)
        for raylet in self.raylets[self.host_index[ranks[0]] :][:1]:
            if not raylet.fault and raylet.probe():
                return type(error)(f"{error.message}\n{raylet.name} does not answer either", HINT)
        return error


def _without_counts(beat: Heartbeat) -> Heartbeat:
    """A new stage must not show what the last one has done."""
    if not (
        beat.done
        or beat.moved_bytes
        or beat.steps_s
        or beat.file
        or beat.file_age_s
        or beat.silent_s
    ):
        return beat
    return replace(beat, done=0, moved_bytes=0, steps_s=0.0, file="", file_age_s=0.0, silent_s=0.0)
