"""Runs tasks on all ranks and waits for them, under the watchdog."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import ray
from ray.exceptions import RayError

from raydlio.config.environment import Environment
from raydlio.errors import BarrierError, ClusterError, RaydlioError
from raydlio.launch.cluster.monitor import (
    CALL_TIMEOUT_S,
    HINT,
    Service,
    ask_ray,
    head_fault,
    while_connected,
)
from raydlio.launch.cluster.placement import Placement
from raydlio.launch.options import Launch
from raydlio.launch.ranks import failures
from raydlio.launch.ranks.actor import PickledTask, Reply
from raydlio.launch.ranks.watchdog import HOST_SILENCE_S, Stall, Watchdog
from raydlio.launch.waits import WaitLines
from raydlio.metrics.hosts import HostFacts
from raydlio.metrics.operations import OperationRecord
from raydlio.metrics.progress import Observer, Progress

Value = TypeVar("Value")

_POLL_S = 0.25
# Each poll looks at every rank, so a large group is polled less often.
_SCANNED_RANKS_PER_S = 10_000
_MAX_POLL_S = 2.0
_BEATS_PER_S = 1000  # The most heartbeats that the driver requests from all ranks together.
_SLOWEST_SEND_S = 0.01
_CAUSE_WAIT_S = 3.0  # After a barrier error, wait this long for the error that caused it.
_DRIVER_PAUSE_S = 5.0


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
        self._beat_interval_s = max(min(1.0, launch.stall_timeout / 4), self.ranks / _BEATS_PER_S)
        self._poll_s = min(max(_POLL_S, self.ranks / _SCANNED_RANKS_PER_S), _MAX_POLL_S)
        self._heartbeat_calls: dict[Any, int] = {}
        self._next_heartbeats_at = 0.0
        self._calls = 0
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
        self._calls += 1
        packed = PickledTask(task, arguments)
        calls = self.send(
            ranks, lambda r: self.actors[r].call.remote(self._calls, packed, *per_rank_args(r))
        )
        for rank in ranks:
            status = self.watchdog.statuses[rank]
            status.beat = replace(
                status.beat,
                done=0,
                moved_bytes=0,
                steps_s=0.0,
                file="",
                file_age_s=0.0,
                silent_s=0.0,
            )
        values: dict[int, Value] = {}
        polled_at, lines = time.monotonic(), WaitLines()
        self.watchdog.restart(polled_at)
        while True:
            if stage:
                self._report_progress(stage, ranks, in_step)
            if not calls:
                return [values[rank] for rank in ranks]
            self.check()
            if errors := self._receive(calls, values, self._poll_s):
                self._raise_root_cause(errors, calls)
            now = time.monotonic()
            if now - polled_at > _DRIVER_PAUSE_S:
                self.watchdog.discount_pause(now - polled_at - self._poll_s, now)
            polled_at = now
            if self._heartbeat_calls and (
                errors := self._receive_heartbeats(0, set(calls.values()))
            ):
                self._raise_root_cause(errors, calls)
            if now >= self._next_heartbeats_at:
                working = sorted(calls.values())
                if stall := self.watchdog.stall(working, now):
                    self._raise_stall(stall)
                lines.tell(self.observer, self._waiting(working))
                self._request_heartbeats()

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

    @staticmethod
    def send(ranks: Sequence[int], call: Callable[[int], Any]) -> dict[Any, int]:
        """Make a call on each of these ranks' actors. Returns each call's rank."""
        timeout_s = CALL_TIMEOUT_S + len(ranks) * _SLOWEST_SEND_S
        return ask_ray(lambda: {call(rank): rank for rank in while_connected(ranks)}, timeout_s)

    def answers(self, calls: dict[Any, int], timeout_s: float) -> list[tuple[int, Any]]:
        """Pop the calls that end within the timeout. Returns ranks with values or Ray's errors."""

        def fetch() -> list[tuple[Any, Any]]:
            ended, _ = ray.wait(asked, num_returns=len(asked), timeout=timeout_s)
            found = []
            for call in while_connected(ended):
                try:
                    found.append((call, ray.get(call, timeout=self.launch.stall_timeout)))
                except RayError as error:
                    found.append((call, error))
            return found

        asked = list(calls)
        done = ask_ray(fetch, timeout_s + 2 * self.launch.stall_timeout + 60) if asked else ()
        return [(calls.pop(call), value) for call, value in done]

    def first(self, task: Callable[..., Value], *arguments: Any, stage: str = "") -> Value:
        """Run the task on rank 0 alone."""
        return self.all(task, *arguments, ranks=[0], stage=Progress(stage) if stage else None)[0]

    def collect(self, timeout_s: float | None = None) -> None:
        """Fetch the step records that the ranks still hold.

        With a timeout, take what comes in that time. Without, a rank that gives none is an error.
        """
        if timeout_s and head_fault():
            return
        lines = WaitLines()
        for _ in range(2):  # An answer that is on its way may be older than the last records.
            self._request_heartbeats()
            deadline = time.monotonic() + (timeout_s or self.launch.stall_timeout) / 2
            while self._heartbeat_calls and (left_s := deadline - time.monotonic()) > 0:
                errors = self._receive_heartbeats(min(left_s, self._poll_s))
                if errors and not timeout_s:
                    self._raise_root_cause(errors, {})
                lines.tell(self.observer, self._waiting(()))
        if self._heartbeat_calls and not timeout_s:
            causes = dict.fromkeys(
                sorted(self._heartbeat_calls.values()), "did not send its records"
            )
            self._raise_stall(Stall(causes, "Check that the host is up and reachable."))

    def _waiting(self, working: Sequence[int]) -> str:
        waits = self.watchdog.waits(working, time.monotonic())
        return self.environment.redact(failures.waiting(waits, self.watchdog.statuses))

    def _receive(
        self, calls: dict[Any, int], values: dict[int, Any], timeout_s: float
    ) -> dict[int, Exception]:
        errors: dict[int, Exception] = {}
        for rank, reply in self.answers(calls, timeout_s):
            if isinstance(reply, RayError):
                errors[rank] = reply
                continue
            self.watchdog.hear(rank, reply.beat, time.monotonic())
            values[rank] = reply.value
            if reply.error:
                errors[rank] = reply.error
        return errors

    def _request_heartbeats(self) -> None:
        now = time.monotonic()
        self._next_heartbeats_at = now + self._beat_interval_s
        statuses = self.watchdog.statuses
        due = [rank for rank, status in enumerate(statuses) if status.asked_at is None]
        self._heartbeat_calls |= self.send(due, lambda rank: self.actors[rank].heartbeat.remote())
        for rank in due:
            statuses[rank].asked_at = now

    def _receive_heartbeats(
        self, timeout_s: float, working: set[int] | None = None
    ) -> dict[int, Exception]:
        errors: dict[int, Exception] = {}
        for rank, answer in self.answers(self._heartbeat_calls, timeout_s):
            self.watchdog.statuses[rank].asked_at = None
            if isinstance(answer, RayError):
                errors[rank] = answer
                continue
            call, beat, rows, operations = answer
            self.step_rows[rank] += rows
            if operations:
                self.operations.enter(rank, operations)
            if working and rank in working and call == self._calls:
                self.watchdog.hear(rank, beat, time.monotonic())
        return errors

    def _report_progress(self, stage: Progress, ranks: Sequence[int], in_step: bool) -> None:
        beats = [self.watchdog.statuses[rank].beat for rank in ranks]
        done = [beat.done for beat in beats]
        moved_bytes = sum(beat.moved_bytes for beat in beats)
        shares = [beat.compute_s / beat.steps_s for beat in beats if beat.steps_s]
        self.observer.progress(
            replace(
                stage,
                done=min(done) if in_step else sum(done),
                moved_bytes=moved_bytes,
                au_percent=100 * sum(shares) / len(shares) if shares else None,
                silent_s=max(beat.silent_s for beat in beats),
            )
        )

    def _raise_root_cause(self, errors: dict[int, Exception], calls: dict[Any, int]) -> NoReturn:
        def is_consequence(rank: int) -> bool:
            return isinstance(errors[rank], BarrierError)

        def is_cut_off(error: Exception) -> bool:
            peer = error.peer if isinstance(error, BarrierError) else None
            asked_at = None if peer is None else self.watchdog.statuses[peer].asked_at
            return asked_at is not None and time.monotonic() - asked_at > HOST_SILENCE_S / 2

        deadline = time.monotonic() + _CAUSE_WAIT_S
        while calls and all(map(is_consequence, errors)) and time.monotonic() < deadline:
            if any(map(is_cut_off, errors.values())):
                break  # That peer is unreachable, and will report nothing.
            errors |= self._receive(calls, {}, _POLL_S)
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
        calls = {
            call: rank for call, rank in self.send(ranks, self._request_stacks).items() if call
        }
        stacks = dict.fromkeys(ranks, "none: its process does not answer")
        for rank, answer in self.answers(calls, 4):
            text = answer.value if isinstance(answer, Reply) else answer
            stacks[rank] = text if text and isinstance(text, str) else stacks[rank]
        self._raise(failures.stalled(stall, self.watchdog.statuses, stacks), list(stall.causes))

    def _request_stacks(self, rank: int) -> Any:
        statuses, index = self.watchdog.statuses, self.host_index[rank]
        if statuses[rank].asked_at is None:
            return self.actors[rank].stacks.remote()
        for other in range(self.leaders[index], self.leaders[index] + self.hosts[index].ranks):
            if statuses[other].asked_at is None and self.pids:
                return self.actors[other].call.remote(
                    0, failures.stacks_of_neighbour, self.pids[rank]
                )
        return None

    def _raise(self, error: RaydlioError, ranks: Sequence[int]) -> NoReturn:
        if isinstance(error, failures.LostError):
            error = self._prefer_ray_failure(error, ranks)
        redact = self.environment.redact
        error = type(error)(redact(error.message), redact(error.hint))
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
