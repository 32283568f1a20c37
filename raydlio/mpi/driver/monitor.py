"""Following a job to its end, in rounds: output comes in, and keys and input go out."""

from __future__ import annotations

import contextlib
import math
import signal
import textwrap
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.errors import Interrupted, RaydlioError
from raydlio.mpi.driver.relay import InputFeed, Relay
from raydlio.mpi.driver.request import TIMED_OUT, Execution, ProgramRequest, RankExit
from raydlio.mpi.driver.roster import Roster, rank_list
from raydlio.mpi.host import tasks
from raydlio.mpi.host.messages import Fault, Order
from raydlio.output.text import table
from raydlio.units import KIB, MIB

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_ROUND_S, _QUIET_ROUND_S = 0.1, 0.5  # Rounds take CPU time that a benchmark may need.
_CALLS_PER_S = 1000  # The most calls that the driver makes to idle hosts.
_ROUND_BYTES = 32 * MIB  # For all hosts together.
_ENDING_S = 10.0
_FIRST_NOTE_S = 10.0
_STALL_HINT = (
    "The table above shows what they were doing. If that only takes long, raise --startup-timeout."
)


class Monitor:
    def __init__(
        self,
        group: RankGroup,
        actors: Sequence[int],
        roster: Roster,
        request: ProgramRequest,
        relay: Relay,
    ) -> None:
        """`actors` holds the group's rank for each host of the job."""
        self._group, self._actors, self._roster = group, actors, roster
        self._request, self._relay = request, relay
        self._running = dict(enumerate(actors))
        self._received = dict.fromkeys(actors, 0)
        stdin = request.streams.stdin
        self._feed = None if stdin is None else InputFeed(stdin)
        self._input_host: int | None = None
        self._heard_at = time.monotonic()
        self._late_hosts: set[int] = set()
        self._statuses: list[RankExit] = []
        self._progress, self._moved_at, self._is_noted = roster.progress, time.monotonic(), False

    def follow(self, status_is_wanted: threading.Event) -> Execution:
        fault = None
        try:
            while self._running and not fault:
                self._round()
                if status_is_wanted.is_set():
                    status_is_wanted.clear()
                    self._show_statuses()
                    self._statuses = []
                fault = self._roster.first_fault() or self._timeout() or self._stall()
            self._end()
        except KeyboardInterrupt:
            raise self._interrupted() from None
        except RaydlioError as error:  # A host is lost. The others' ranks end before this returns.
            for host in list(self._running):
                if any(culprit.rank == self._actors[host] for culprit in error.culprits):
                    del self._running[host]
            with contextlib.suppress(RaydlioError):
                self._end()
            raise
        return self._outcome(fault)

    def _round(self, end: bool = False) -> None:
        hosts = dict(self._running)
        typed = self._feed.take() if self._feed and self._input_host in hosts and not end else None
        round_s = min(max(_ROUND_S, (time.monotonic() - self._heard_at) / 10), _QUIET_ROUND_S)
        common = Order(
            wait_s=0 if typed else max(round_s, len(hosts) / _CALLS_PER_S),
            limit_bytes=min(max(_ROUND_BYTES // len(hosts), 64 * KIB), 4 * MIB),
            end=end,
        )
        orders = {
            actor: replace(
                common,
                deliveries=self._roster.keys.take(host),
                input=typed if host == self._input_host else None,
            )
            for host, actor in hosts.items()
        }
        answers = self._group.all(
            tasks.exchange,
            ranks=orders,
            per_rank_args=lambda actor: (orders[actor], self._received[actor]),
        )
        self._input_host = None
        for (host, actor), (report, is_late) in zip(hosts.items(), answers, strict=True):
            self._received[actor] += 1
            if report.events or report.output:
                self._heard_at = time.monotonic()
            if is_late:
                self._late_hosts.add(host)
            if report.wants_input:
                self._input_host = host
            if report.done:
                del self._running[host]
            # The timeout's own signals are not how a rank ended.
            self._roster.hear(host, replace(report, events=()) if is_late else report)
            for output in report.output:
                self._relay.write(*output)

    def _end(self) -> None:
        deadline = math.inf
        while self._running and time.monotonic() < deadline:
            began = time.monotonic()
            self._round(end=True)
            deadline = min(deadline, began + _ENDING_S)

    def _timeout(self) -> Fault | None:
        if not self._late_hosts:
            return None
        self._show_statuses()
        world, ended = self._roster.world, self._roster.ended
        running = [each.rank for each in self._statuses if each.pid] or [
            rank
            for rank, host in enumerate(world.host_of_rank)
            if host in self._late_hosts and rank not in ended
        ]
        absence = self._roster.absence()
        cause = f"still ran after {self._request.timeout_s:g} s"
        hint = f"By then, {absence.message}." if absence else ""
        return Fault(next(iter(running), 0), TIMED_OUT, cause, hint)

    def _stall(self) -> Fault | None:
        """Only the start has a deadline: at the end, one rank may well work long after the rest."""
        now, launch = time.monotonic(), self._group.launch
        if (progress := self._roster.progress) != self._progress:
            self._progress, self._moved_at, self._is_noted = progress, now, False
        waited_s = now - self._moved_at
        if waited_s < min(_FIRST_NOTE_S, launch.startup_timeout, launch.stall_timeout):
            return None
        if not (absence := self._roster.absence()):
            return None
        if absence.is_at_start and waited_s > launch.startup_timeout:
            self._show_statuses()
            cause = f"kept the others waiting for {launch.startup_timeout:g} s: {absence.message}"
            return Fault(absence.ranks[0], 1, cause, _STALL_HINT)
        if not self._is_noted and (absence.is_at_start or waited_s > launch.stall_timeout):
            self._is_noted = True
            self._group.observer.note(f"note: after {waited_s:.0f} s, {absence.message}")
        return None

    def _show_statuses(self) -> None:
        roster, absence = self._roster, self._roster.absence()
        first = set(absence.ranks if absence else ())
        taken = self._group.all(tasks.snapshots, first, ranks=self._actors)
        snapshots = {each.rank: each for on_host in taken for each in on_host}
        self._statuses = []
        for rank, state in enumerate(roster.states()):
            status = RankExit(rank=rank, host=roster.host_of(rank), state=state)
            if seen := snapshots.get(rank):
                process, percent = f"{seen.name}, {seen.state}", round(seen.cpu_percent, 1)
                stack = self._group.environment.redact(seen.stack)
                status = replace(
                    status, pid=seen.pid, process=process, cpu_percent=percent, stack=stack
                )
            self._statuses.append(status)
        self._group.observer.note(_status_listing(self._statuses))

    def _interrupted(self) -> Interrupted:
        absence = self._roster.absence()
        with self._group.uncancelled(), contextlib.suppress(RaydlioError):
            self._show_statuses()
            self._end()
        interrupted = Interrupted(f"interrupted while {absence.message}" if absence else "")
        interrupted.result = replace(
            self._outcome(None),
            status="interrupted",
            exit_status=Interrupted.exit_status,
            message=str(interrupted) or "interrupted",
            rank_statuses=self._statuses,
        )
        return interrupted

    def _outcome(self, fault: Fault | None) -> Execution:
        roster = self._roster
        outcome = Execution(
            status="completed",
            exit_status=0,
            ranks=roster.world.size,
            ranks_by_host=dict(Counter(map(roster.host_of, range(roster.world.size)))),
            mpi=roster.protocol,
        )
        if not fault:
            return outcome
        host = roster.host_of(fault.rank)
        return replace(
            outcome,
            status="failed",
            exit_status=fault.status,
            rank=fault.rank,
            host=host,
            message=f"rank {fault.rank} on {host} {fault.cause}",
            hint=fault.hint,
            rank_statuses=self._statuses,
        )


@contextlib.contextmanager
def status_requests() -> Iterator[threading.Event]:
    """Yields an event that SIGUSR1 sets. Only the main thread may have handlers."""
    arrived = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield arrived
        return
    before = signal.signal(signal.SIGUSR1, lambda *_: arrived.set())
    try:
        yield arrived
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL if before is None else before)


def _status_listing(statuses: Sequence[RankExit]) -> str:
    rows, stacks = [], defaultdict[str, list[int]](list)
    for each in statuses:
        cpu = "" if each.cpu_percent is None else f"{each.cpu_percent:.0f}%"
        rows.append((str(each.rank), each.host, str(each.pid or ""), cpu, each.process, each.state))
        if each.pid:
            stacks[each.stack].append(each.rank)
    lines = [table([("RANK", "HOST", "PID", "CPU", "PROCESS", "STATE"), *rows])]
    for stack, ranks in stacks.items():
        if stack:
            lines += [f"Stack of {rank_list(ranks)}:", textwrap.indent(stack, "  ")]
    if "" in stacks:
        lines.append(
            f"No stack of {rank_list(stacks[''])}: that needs py-spy, eu-stack or gdb on the host, "
            "permission to trace, and time."
        )
    return "\n".join(lines)
