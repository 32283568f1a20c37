"""`doctor`: checks that the hosts are fit for a run, and says what to do where they are not."""

from __future__ import annotations

import contextlib
import os
import statistics
import textwrap
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from raydlio.commands.doctor.dataset import compare_datasets
from raydlio.config.locations import NULL, data_location, normalize_location, reads_files
from raydlio.config.settings import verb
from raydlio.config.workload import Workload
from raydlio.dataset.settings import DatasetSettings
from raydlio.errors import ClusterError, RaydlioError, RunError, UsageError
from raydlio.launch.options import Launch
from raydlio.launch.ssh.messages import UnfitHostsError
from raydlio.metrics.health import Finding, HostCheck, findings
from raydlio.metrics.progress import Observer, Progress
from raydlio.output.text import table
from raydlio.rank import health
from raydlio.runner.hosts import host_count, with_ranks_per_host
from raydlio.runner.preflight import examine_hosts, require_same_raydlio
from raydlio.runner.session import Session, session
from raydlio.storage.registry import storage_class
from raydlio.units import counted, format_bytes, format_seconds

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_VERSIONS = ("raydlio", "python", "ray", "s3dlio")

_CLOCK_READINGS = 8
_BARRIER_ROUNDS = 100
_ALONE_AT_ONCE = 32
_ALONE_TIMEOUT_S = 15.0  # A host that has just failed a check may well be gone.


@dataclass(frozen=True, kw_only=True)
class HostHealth(HostCheck):
    barrier_s: float | None = None
    """This host's median time in a barrier across all hosts."""
    dataset: str | None = None
    """`same`, `differs` or `unreadable`; None if it was not checked."""


@dataclass(frozen=True, kw_only=True)
class Health:
    status: Literal["passed", "failed"]
    hosts: tuple[HostHealth, ...]
    """Those that answered, which after a failure may be none."""
    data_dir: str | None = None
    forwarded: dict[str, str] = field(default_factory=dict)
    """The variables that ranks are sent, with secrets masked."""
    findings: tuple[Finding, ...] = ()


def health_summary(health: Health) -> str:
    parts = [_table(health)] if health.hosts else []
    variables = [f"  {name}={value}" for name, value in health.forwarded.items()]
    parts.append("\n".join(["Forwarded variables:", *variables]) + ("" if variables else " none"))
    parts += [
        f"{each.level}: {each.message}\n{textwrap.indent(each.hint, '  ')}".rstrip()
        for each in health.findings
    ]
    failures = sum(each.level == "failure" for each in health.findings)
    passed = f"All checks passed on {counted(len(health.hosts), 'host')}."
    parts.append(f"{counted(failures, 'check')} failed." if failures else passed)
    return "\n\n".join(parts)


def _table(health: Health) -> str:
    names = ["host", "address", "interface", *_VERSIONS, "memory", "files", "clock", "barrier"]
    rows = [[name.upper() for name in (*names, "dataset")], *map(_row, health.hosts)]
    return table([row if health.data_dir else row[:-1] for row in rows])


def _row(host: HostHealth) -> list[str]:
    return [
        host.name,
        host.address or "-",
        host.interface or "-",
        *(host.versions[name] or "none" for name in _VERSIONS),
        format_bytes(host.memory_bytes),
        f"{host.open_files_limit:,}",
        f"{round(host.clock_offset_s * 1e3):+,} ±{host.clock_error_s * 1e3:,.0f} ms",
        "-" if host.barrier_s is None else format_seconds(host.barrier_s),
        host.dataset or "-",
    ]


class DoctorSettings(DatasetSettings, Launch):
    """With neither a workload nor `data_dir`, no storage is checked."""


@verb(DoctorSettings)
def doctor(settings: DoctorSettings) -> Health:
    """Check the hosts, their network and the storage. A check that fails is a finding."""
    workload = settings.required_workload() if settings.names_workload or settings.params else None
    launch = with_ranks_per_host(settings, 1)
    examination = _Examination(workload, settings.data_dir)
    with session(launch, workload) as current:
        try:
            with current.start_ranks(host_count(current), checked=False) as group:
                examination.run(group)
        except (ClusterError, RunError) as error:
            examination.found.append(Finding("failure", "hosts", error.message, error.hint))
            if isinstance(error, UnfitHostsError):
                examination.record(error.hosts)
            elif isinstance(error, RunError) and not examination.hosts:
                examination.record(_examine_each_alone(current))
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
            location = data_location(self._workload, data_dir).uri
            self.location = location if reads_files(self._workload, location) else None
        elif data_dir is not None and (location := normalize_location(data_dir)) != NULL:
            self.location = location
        if self.location:
            storage_class(self.location)
        self.hosts: list[HostHealth] = []
        self.found: list[Finding] = []

    def record(self, hosts: Sequence[HostCheck]) -> None:
        self.hosts = [HostHealth(**vars(host)) for host in hosts]
        self.found += findings(hosts)

    def run(self, group: RankGroup) -> None:
        group.observer.progress(Progress("checking the hosts"))
        try:
            self.record(examine_hosts(group, _CLOCK_READINGS))
        finally:  # Another version is the better explanation of a host that could not answer.
            require_same_raydlio(group)
        waits = group.all(health.time_barriers, _BARRIER_ROUNDS)
        self.hosts = [
            replace(host, barrier_s=statistics.median(waits_s))
            for host, waits_s in zip(self.hosts, waits, strict=True)
        ]
        if self.location:
            words, problems = compare_datasets(group, self.location, self._workload)
            self.hosts = [replace(host, dataset=words[host.name]) for host in self.hosts]
            self.found += problems


def _examine_each_alone(current: Session) -> list[HostCheck]:
    """For hosts that cannot connect to each other: one rank alone needs no barrier."""
    from raydlio.launch.ranks.startup import start_ranks

    cancel = threading.Event()
    alone = replace(
        current.launch,
        num_client_hosts=None,
        startup_timeout=min(current.launch.startup_timeout, _ALONE_TIMEOUT_S),
        cancel=cancel,
    )

    def examine(name: str) -> list[HostCheck]:
        with (
            contextlib.suppress(RaydlioError),
            start_ranks(replace(alone, hosts=[name]), 1, current.environment, Observer()) as group,
        ):
            return examine_hosts(group, _CLOCK_READINGS)
        return []

    pool = ThreadPoolExecutor(_ALONE_AT_ONCE, "doctor")
    try:
        examining = [pool.submit(examine, name) for name in _host_names(current.launch)]
        while wait(examining, 0.25).not_done:
            current.observer.progress(Progress("checking each host alone"))
            if current.launch.cancel.is_set():
                raise KeyboardInterrupt
    finally:
        cancel.set()
        pool.shutdown(cancel_futures=True)
    return [host for each in examining for host in each.result()]


def _host_names(launch: Launch) -> list[str]:
    """Of the hosts that are still there. A label stands for several."""
    from raydlio.launch.cluster.placement import match_hosts, usable_nodes

    nodes = usable_nodes(launch)
    names = [] if launch.named_hosts else [node.name for node in nodes]
    for host in launch.named_hosts:
        with contextlib.suppress(UsageError):
            names += (
                [h.name for h, _ in match_hosts([host], nodes)] if host.is_label else [host.name]
            )
    return list(dict.fromkeys(names))[: launch.num_client_hosts]
