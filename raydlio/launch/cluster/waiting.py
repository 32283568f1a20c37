"""The wait for hosts: it calls for nodes, says what it waits for, and has the deadlines."""

from __future__ import annotations

import random
import time

from raydlio.errors import ClusterError, UsageError
from raydlio.launch.cluster.autoscaler import Call, may_grow
from raydlio.launch.cluster.choice import HostRequest
from raydlio.launch.cluster.inventory import Node, some
from raydlio.launch.cluster.keeping import Kept, family
from raydlio.launch.cluster.reservations import Reservation, Survey
from raydlio.launch.options import Launch
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.progress import Observer, Progress
from raydlio.units import counted, format_seconds

_POLL_S = 0.4
_MOST_CPU_SHARE = 0.05  # The driver may be on a host where another's run is being timed.
_UNSAID_S = 2.0  # Ray takes a moment to free the hosts of a driver that has ended.
_DEADLOCK_S = 5.0  # A study with no run for so long is waiting for hosts too.


class HostWait:
    """--queue-timeout bounds the time behind other drivers, and --startup-timeout the rest."""

    def __init__(
        self, request: HostRequest, observer: Observer, call: Call, kept: Kept | None
    ) -> None:
        self._request, self._launch, self._observer = request, request.launch, observer
        self._call, self._kept, self._lines = call, kept, WaitLines()
        self._began = self._queued_at = self._unstuck_at = time.monotonic()
        self._said: set[str] = set()

    def go_on(self, now: Survey, nodes: list[Node], blocked: set[str]) -> None:
        """Of the `nodes` that could serve, too few are free. Raises once the wait is over."""
        request, wanted = self._request, self._request.count or 1
        free = sum(node.id not in blocked for node in nodes)
        if not self._launch.named_hosts:
            if may_grow(now.nodes):
                self._call.ask_for([wanted - free], now)
            elif len(nodes) < wanted:
                raise UsageError(*request.shortage(len(nodes), now.nodes))
        if taken := [node for node in nodes if node.id in blocked and node.id in now.taken]:
            awaited = self._queue(now, taken)
        elif len(nodes) < wanted:
            awaited = self._await_nodes(now, len(nodes))
        else:
            awaited = self._await_cpus([node for node in nodes if node.id in blocked])
        self._observer.progress(
            Progress(f"waiting for {awaited}", min(free, wanted), wanted, "hosts")
        )
        self._lines.tell(self._observer, driver_wait(self._began, awaited))

    def _queue(self, now: Survey, taken: list[Node]) -> str:
        self._queued_at, names = time.monotonic(), some([node.name for node in taken])
        holders = {now.taken[node.id] for node in taken}
        who, timeout_s = described(holders), self._launch.queue_timeout
        if self._queued_at - self._began > timeout_s:
            raise ClusterError(
                f"after {format_seconds(timeout_s)}, a run of {who} still holds {names}",
                "Raise --queue-timeout, choose other hosts, or add --share-hosts to run beside it.",
            )
        if self._queued_at - self._began > _UNSAID_S:
            self._say(
                f"a run of {who} holds {names}. This one waits for hosts of its own, for up to "
                f"{format_seconds(timeout_s)}; with --share-hosts it would start now."
            )
        self._give_way(now, holders)
        return f"hosts that {who} holds"

    def _give_way(self, now: Survey, holders: set[Reservation]) -> None:
        """Studies may each keep what another needs. In any such ring one waits for a family
        whose name sorts before its own; it lets go, and later takes all its hosts at once."""
        running = {each.family for each in now.reservations if each.role == "run"}
        if not any(each.family < family() and each.family not in running for each in holders):
            self._unstuck_at = time.monotonic()
        elif self._kept and self._kept.held and time.monotonic() - self._unstuck_at > _DEADLOCK_S:
            self._kept.release()
            self._say("another study is waiting for hosts too, so this one lets it go first.")

    def _await_nodes(self, now: Survey, found: int) -> str:
        call, is_over = self._call, self._is_over()
        if not call.failure and call.look(now, at_once=is_over) and call.failure:
            self._say(call.failure)
        if is_over:
            message, hint = self._request.shortage(found, now.nodes)
            raise ClusterError(
                f"{message}, after {self._launch.startup_timeout:g} s",
                f"{call.failure} {hint} If nodes are on their way, raise --startup-timeout; "
                "`ray status` shows them.".strip(),
            )
        return self._request.describe()

    def _await_cpus(self, full: list[Node]) -> str:
        if self._is_over():
            raise ClusterError(
                f"for {self._launch.startup_timeout:g} s, other Ray work has left no free CPU on "
                f"{counted(len(full), 'host')}: {some([node.name for node in full])}",
                "See what holds them with `ray status`. Raise --startup-timeout, or add "
                "--share-hosts to run beside it.",
            )
        return "a free CPU on each host"

    def _is_over(self) -> bool:
        return time.monotonic() - self._queued_at > self._launch.startup_timeout

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._observer.note(f"note: {text}")


def described(holders: set[Reservation]) -> str:
    first, *others = sorted({each.detail for each in holders})
    return f"{first} (with {counted(len(others), 'other driver')})" if others else first


def pause(launch: Launch, cpu_s: float) -> None:
    """After a look at the cluster that took so long. Its length varies, to part two rivals."""
    if launch.cancel.wait(max(_POLL_S, cpu_s / _MOST_CPU_SHARE) * random.uniform(0.5, 1.5)):
        raise KeyboardInterrupt
