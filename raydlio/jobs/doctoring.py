"""Checking that the hosts are fit for a run, and saying what to do where they are not."""

from __future__ import annotations

import os
import statistics
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raydlio.config.locations import NULL, data_location, normalize_location
from raydlio.config.workload import Workload
from raydlio.errors import ClusterError, RunError
from raydlio.jobs.dataset_views import compare_views
from raydlio.jobs.host_count import host_count, with_ranks_per_host
from raydlio.jobs.preflight import examine_hosts, require_same_raydlio
from raydlio.jobs.session import session
from raydlio.launch.options import Launch
from raydlio.metrics.checkup import Finding, findings
from raydlio.metrics.progress import Progress
from raydlio.rank import checkup
from raydlio.rank.reader import reads_files
from raydlio.report.doctor import Health, HostHealth
from raydlio.storage.registry import storage_class

if TYPE_CHECKING:
    from raydlio.launch.crew import Crew

_CLOCK_READINGS = 8
_BARRIER_ROUNDS = 100


def doctor(
    workload: Workload | None = None,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Health:
    """A check that fails is a finding, not an exception. `options` are those of `Launch`."""
    launch = with_ranks_per_host(Launch(**options), 1)
    examination = _Examination(workload, data_dir)
    with session(launch, workload) as current:
        try:
            with current.crew(host_count(current), checked=False) as crew:
                examination.carry_out(crew)
        except (ClusterError, RunError) as error:
            examination.found.append(Finding("failure", "hosts", error.message, error.hint))
        found = tuple(examination.found)
        return Health(
            status="failed" if any(each.level == "failure" for each in found) else "passed",
            hosts=tuple(examination.hosts),
            data_dir=examination.location,
            forwarded=current.environment.masked(),
            findings=found,
        )


class _Examination:
    """Keeps what the earlier checks found if a later one loses a host."""

    def __init__(self, workload: Workload | None, data_dir: str | os.PathLike[str] | None) -> None:
        self._workload = workload
        self.location = None
        if workload and not workload.workflow.train:
            self._workload = None  # It has no dataset.
        if self._workload:
            location = data_location(self._workload, data_dir)
            self.location = location if reads_files(self._workload, location) else None
        elif data_dir is not None and (location := normalize_location(data_dir)) != NULL:
            self.location = location
        if self.location:
            storage_class(self.location)
        self.hosts: list[HostHealth] = []
        self.found: list[Finding] = []

    def carry_out(self, crew: Crew) -> None:
        require_same_raydlio(crew)
        crew.observer.progress(Progress("checking the hosts"))
        self.hosts = [HostHealth(**vars(host)) for host in examine_hosts(crew, _CLOCK_READINGS)]
        self.found += findings(self.hosts)
        waits = crew.all(checkup.time_barriers, _BARRIER_ROUNDS)
        self.hosts = [
            replace(host, barrier_s=statistics.median(waits_s))
            for host, waits_s in zip(self.hosts, waits, strict=True)
        ]
        if self.location:
            words, problems = compare_views(crew, self.location, self._workload)
            self.hosts = [replace(host, dataset=words[host.name]) for host in self.hosts]
            self.found += problems
