"""Notices other work on a run's hosts during its timing, from what Ray has given out there."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from raydlio.metrics.health import named
from raydlio.metrics.progress import Observer
from raydlio.results.base import ResultWarning
from raydlio.units import counted, format_bytes

if TYPE_CHECKING:
    from raydlio.launch.cluster.inventory import Node

SHARED_HOSTS = "shared_hosts"
_LOOK_EVERY_S = 1.0
_MOST_TIME_SHARE = 0.02
_LAST_LOOK_S = 5.0

_with_own_tasks: set[OtherWork] = set()
"""Of this process's runs, those whose loaders may start Ray tasks, on any node."""


class OtherWork:
    """One for each attempt at a run."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._before: dict[str, dict[str, float]] = {}
        self._group_ids: set[str] = set()
        self._drivers: dict[str, set[str]] = {}
        """The hosts that each other driver's ranks were seen on."""
        self._held: dict[str, dict[str, float]] = {}
        """The most that was seen, by host and resource."""
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def on(self, nodes: Sequence[Node], uses_cluster: bool) -> Iterator[None]:
        """Ray does not say whose a task is. So beside a loader, only what was there before it
        counts as other work."""
        self._names = {node.id: node.name for node in nodes}
        if nodes and uses_cluster:
            from raydlio.launch.cluster.reservations import held_by_other_work, read_usage

            self._before = {} if _with_own_tasks else held_by_other_work(read_usage() or {})
            _with_own_tasks.add(self)
        try:
            yield
        finally:
            _with_own_tasks.discard(self)

    @contextlib.contextmanager
    def watched(self, observer: Observer) -> Iterator[None]:
        over = threading.Event()

        def watch() -> None:
            pause_s, is_said = 0.0, False
            while not (pause_s and over.wait(pause_s)):
                began = time.monotonic()
                with contextlib.suppress(Exception):  # The run itself reports a broken cluster.
                    self._look()
                if not is_said and not over.is_set() and (found := self._found()):
                    is_said = True
                    observer.note(f"warning: other work is using this run's hosts: {found}.")
                pause_s = max(_LOOK_EVERY_S, min(time.monotonic() - began, 0.2) / _MOST_TIME_SHARE)

        if not self._names:
            yield
            return
        (thread := threading.Thread(target=watch, name="other work", daemon=True)).start()
        try:
            yield
        finally:
            over.set()
        thread.join(_LAST_LOOK_S)  # A run that failed or was stopped has no time for that.

    def warnings(self) -> list[ResultWarning]:
        if not (found := self._found()):
            return []
        text = (
            f"Other work used this run's hosts during the timing: {found}. "
            "On hosts of its own the figures may be higher."
        )
        return [ResultWarning(SHARED_HOSTS, text)]

    def _look(self) -> None:
        from raydlio.launch.cluster import reservations as cluster

        names, usage = self._names, cluster.read_usage()
        held = cluster.held_by_other_work({n: u for n, u in (usage or {}).items() if n in names})
        if _with_own_tasks:
            held = {
                node_id: {key: min(now[key], most) for key, most in before.items() if key in now}
                for node_id, now in held.items()
                if (before := self._before.get(node_id))
            }
        # Ray's table also lists every group that ever was, so it is read only for a new one.
        groups = {each for n in names.keys() & (usage or {}) for each in (usage or {})[n].group_ids}
        is_new = any(not cluster.is_own_group(each) for each in groups - self._group_ids)
        others = cluster.reservations() if is_new or usage is None else []
        self._group_ids |= groups
        with self._lock:
            for other in others:
                hosts = {names[node_id] for node_id in other.node_ids & names.keys()}
                if hosts and other.role in ("run", "guest") and not other.is_ours:
                    self._drivers.setdefault(other.detail, set()).update(hosts)
            for node_id, amounts in held.items():
                for key, amount in amounts.items():
                    most = self._held.setdefault(names[node_id], {})
                    most[key] = max(most.get(key, 0), amount)

    def _found(self) -> str:
        with self._lock:
            found = [f"a run of {who} on {named(sorted(on))}" for who, on in self._drivers.items()]
            if held := [f"{host} ({_amounts(most)})" for host, most in sorted(self._held.items())]:
                found.append(f"Ray tasks, actors or placement groups on {named(held)}")
        return "; ".join(found[:3]) + (
            f"; and {counted(len(found) - 3, 'other')}" * (len(found) > 3)
        )


def _amounts(held: dict[str, float]) -> str:
    return ", ".join(
        f"{format_bytes(amount)} of memory" if key == "memory" else f"{amount:.3g} {key}"
        for key, amount in sorted(held.items())
    )
