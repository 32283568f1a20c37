"""The hosts of a search: when more of them would help, and how many to ask for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raydlio.runner.settings import SearchSettings
from raydlio.runner.trials import Ceiling, LoadAxis, Tried
from raydlio.studies.runner import StudyRunner

if TYPE_CHECKING:
    from raydlio.launch.cluster.capacity import Clients

_OF_CROWDING = ("client_cpu", "loader_cpu", "barrier")  # A straggler stays slow on more hosts.


class SearchHosts:
    """Hosts that the user named are all that there will be."""

    def __init__(self, settings: SearchSettings, axis: LoadAxis[Any, Any]) -> None:
        self._settings, self._axis = settings, axis
        self._clients: Clients | None = None
        self._most_ranks = 0

    @property
    def refusal(self) -> str:
        """Why the cluster gave no more, if it was asked."""
        return self._clients.refusal if self._clients else ""

    def settings(self) -> SearchSettings:
        """For a trial on the hosts that the search has now."""
        if not self._clients:
            return self._settings
        return replace(self._settings, num_client_hosts=self._clients.count)

    def hold(self, runner: StudyRunner, ceiling: Callable[[], Ceiling]) -> None:
        """Before each trial, since a node may have been lost."""
        if self._settings.named_hosts:
            return
        if not self._most_ranks:
            runner.session.connect()
            from raydlio.launch.cluster.capacity import Clients

            first = ceiling()
            self._most_ranks = self._axis.ranks(max(first.load, first.with_more_hosts))
            self._clients = Clients(runner.kept, runner.session.launch, runner.session.observer)
        if self._clients:
            self._clients.hold(self._axis.ranks(1), self._most_ranks)

    def grow(self, load: float, ceiling: Ceiling, failed: Tried[Any] | None) -> bool:
        """Whether there are now more hosts, for the next `load` or for the smallest that failed."""
        if not (clients := self._clients):
            return False
        wanted, doubled = 0, 2 * clients.count
        if load and (self._settings.accelerators_per_host or self._settings.num_client_hosts):
            wanted = clients.hosts_for(self._axis.ranks(load))
        elif load > ceiling.load:  # Their memory is full.
            wanted = min(doubled, self._axis.ranks(load))
        if failed and self.lacked_hosts(failed):
            wanted = max(wanted, min(doubled, clients.hosts_for(self._axis.ranks(failed.load))))
        return clients.grow(wanted)

    def lacked_hosts(self, trial: Tried[Any]) -> bool:
        """Whether it fell short on crowded hosts, and more would each have had fewer ranks."""
        if trial.passed or trial.diagnosis.bottleneck not in _OF_CROWDING:
            return False
        is_spread = not self._settings.accelerators_per_host
        return is_spread and len(trial.result.hosts) < self._axis.ranks(trial.load)

    def has_outgrown(self, trial: Tried[Any]) -> bool:
        hosts = self._clients.count if self._clients else 0
        return self.lacked_hosts(trial) and len(trial.result.hosts) < hosts
