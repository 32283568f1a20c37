"""The tasks of a host's one actor: survey the host, start its supervisor, and pass on orders."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from raydlio.errors import RunError, UsageError
from raydlio.mpi.host.messages import Channel, Ended, HostJob, HostReport, Order, ProgramCommand
from raydlio.mpi.host.snapshot import Snapshot, take_snapshots
from raydlio.mpi.host.variables import host_variables, with_folders_first
from raydlio.mpi.pmi import network
from raydlio.mpi.pmi.library import (
    MPICH,
    MpiLibrary,
    find_library,
    find_program,
    system_libpmix,
)
from raydlio.rank.context import RankContext
from raydlio.rank.place import reserve_port
from raydlio.rank.topology import cpu_groups


@dataclass(frozen=True, kw_only=True)
class HostSurvey:
    hostname: str
    machine: str
    network: str
    address: str
    free_port: int
    cpus: int
    topology: Mapping[str, Sequence[frozenset[int]]]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the driver asks of every host."""

    commands: Sequence[ProgramCommand]
    """With only the forwarded variables. An empty working directory means `folder`."""
    folder: str
    """The driver's working directory, which a host may lack."""
    search_paths: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Folders to put before the host's own in PATH and the like."""
    prefix: str | None = None
    """Where MPI is installed."""
    mpi: str | None = None
    """`auto`, `pmi` or `pmix`."""
    interface: str | None = None
    checks_network: bool = False


@dataclass(frozen=True, kw_only=True)
class Readiness:
    library: MpiLibrary | None = None
    pmi: bool = False
    libpmix: str | None = None
    defaults: Mapping[str, str] = field(default_factory=dict)
    choice: network.InterfaceChoice = field(default_factory=lambda: network.InterfaceChoice(()))
    targets: Sequence[network.Target] = ()


class Host:
    """The actor's handle on the supervisor, which starts at once so as to be ready in time."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "raydlio.mpi.host.supervisor"],
                stdin=theirs.fileno(),
                stdout=self._errors,
                stderr=self._errors,
                start_new_session=True,
            )
        self._channel, self._turn = Channel(ours), threading.Lock()
        self._pid, self._pids = 0, dict[int, int]()
        self._last = (0, HostReport())
        self.commands: Sequence[ProgramCommand] = ()
        self.at_timeout: list[Snapshot] | None = None
        self.is_late = False

    def start(self, job: HostJob) -> None:
        self._pid = self._ask(job)
        self._pids = self._ask()

    def exchange(self, order: Order, received: int) -> HostReport:
        """`received` counts the driver's reports. One that Ctrl-C made it miss is sent again."""
        with self._turn:
            if received == self._last[0]:
                report: HostReport = self._ask(order)
                self._last = (received + 1, report)
                for event in report.events:
                    if isinstance(event, Ended):
                        self._pids.pop(event.rank, None)
            return self._last[1]

    def snapshots(self, first: Collection[int] = ()) -> list[Snapshot]:
        pids = sorted(self._pids.copy().items(), key=lambda entry: entry[0] not in first)
        return take_snapshots({rank: pid for rank, pid in pids if pid})

    def end_after(self, timeout_s: float) -> None:
        """End the job at the timeout. The host does this, since the driver may block on output."""

        def expire() -> None:
            # The driver may not have fetched the news of ranks that ended in time.
            self.is_late = any(pid and psutil.pid_exists(pid) for pid in self._pids.copy().values())
            if not self.is_late:
                return
            try:
                self.at_timeout = self.snapshots()
            finally:
                if self._process.poll() is None:
                    os.kill(self._pid, signal.SIGTERM)

        self.timer = threading.Timer(min(timeout_s, threading.TIMEOUT_MAX), expire)
        self.timer.daemon = True
        self.timer.start()

    def close(self) -> None:
        """Returns once the supervisor has removed its files."""
        self._channel.socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)

    def _ask(self, *messages: object) -> Any:
        try:
            for message in messages:
                self._channel.send(message)
            return self._channel.receive()
        except (EOFError, ConnectionError):
            self.close()
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace")[-2000:].strip()
            hint = said or "Look for an out-of-memory kill in that host's kernel log (`dmesg`)."
            raise RunError("the supervisor of its ranks was killed or crashed", hint) from None


def survey(context: RankContext, levels: Collection[str]) -> HostSurvey:
    context.activity.begin("exec")
    context.state[Host] = Host()
    with reserve_port(context.address) as probe:
        return HostSurvey(
            hostname=socket.gethostname(),
            machine=network.machine_identity(),
            network=network.network_identity(),
            address=context.address,
            free_port=probe.getsockname()[1],
            cpus=len(os.sched_getaffinity(0)),
            topology={level: cpu_groups(level) for level in levels},
        )


def prepare(context: RankContext, setup: Setup, programs: Collection[int]) -> Readiness:
    """Completes the commands of the `programs` that run here, and finds their MPI library."""
    host: Host = context.state[Host]
    inherited = with_folders_first(host_variables(), setup.search_paths)
    host.commands = [
        _completed(command, setup, inherited) if number in programs else command
        for number, command in enumerate(setup.commands)
    ]
    if not setup.mpi:
        return Readiness()
    context.activity.rest(context.stall_timeout_s)
    commands = [host.commands[number] for number in sorted(programs)]
    found = filter(None, map(find_library, commands))
    library = min(found, key=lambda each: each.is_guess, default=None)
    ready = _protocols(setup.mpi, library, commands[0])
    ready = replace(ready, defaults=library.own_files() if library else {})
    try:
        choice = network.chosen_interfaces(setup.interface, library, commands[0].variables)
    except UsageError:
        if setup.checks_network:
            raise
        return ready  # One host needs no network.
    if setup.checks_network:
        context.state[network.TokenServer] = token_server = network.TokenServer(choice.interfaces)
        ready = replace(ready, targets=token_server.targets)
    return replace(ready, choice=choice)


def try_targets(context: RankContext, targets: Sequence[network.Target]) -> list[str | None]:
    context.activity.rest(context.stall_timeout_s)
    return network.try_targets(targets)


def start(
    context: RankContext,
    timeout_s: float | None,
    job: HostJob,
    interfaces: Sequence[str],
    defaults: Mapping[str, str],
) -> None:
    host: Host = context.state[Host]
    if token_server := context.state.pop(network.TokenServer, None):
        token_server.close()
    commands = [
        replace(each, variables=network.on_interfaces({**defaults, **each.variables}, interfaces))
        for each in host.commands
    ]
    context.activity.rest(context.stall_timeout_s)
    host.start(replace(job, commands=commands))
    if timeout_s:
        host.end_after(timeout_s)


def exchange(context: RankContext, order: Order, received: int) -> tuple[HostReport, bool]:
    """Returns the host's report, and whether the job's timeout has passed."""
    host: Host = context.state[Host]
    context.activity.rest(10)  # The last round waits for stubborn processes.
    report = host.exchange(order, received)
    if report.done:
        host.close()
    return report, host.is_late


def snapshots(context: RankContext, first: Collection[int]) -> list[Snapshot]:
    """The ranks' snapshots: now, or as they were at the timeout if that has passed."""
    host: Host = context.state[Host]
    context.activity.rest(15)
    if host.is_late:
        host.timer.join()
    return host.snapshots(first) if host.at_timeout is None else host.at_timeout


def _completed(
    command: ProgramCommand, setup: Setup, inherited: Mapping[str, str]
) -> ProgramCommand:
    usable = (each for each in (setup.folder, os.path.expanduser("~")) if os.access(each, os.X_OK))
    folder = command.folder or next(usable, "/")
    if not os.path.isdir(folder):
        raise UsageError(f"-wdir is {folder}, which this host lacks", "Create it on every host.")
    variables = {**inherited, **command.variables}
    if prefix := setup.prefix:
        libraries = [f"{prefix}/lib", f"{prefix}/lib64"]
        first = {"PATH": [f"{prefix}/bin"], "LD_LIBRARY_PATH": libraries}
        variables = with_folders_first(variables, first)
    command = replace(command, folder=folder, variables=variables)
    name, *arguments = command.words
    # mpirun, unlike a shell, also looks for the program in the working directory.
    if setup.mpi and not find_program(name, command) and find_program(f"./{name}", command):
        return replace(command, words=[f"./{name}", *arguments])
    return command


def _protocols(asked: str, library: MpiLibrary | None, command: ProgramCommand) -> Readiness:
    """Where the command does not show its library, both are offered, and the library picks."""
    is_known = library is not None and not library.is_guess
    if asked == "auto" and library and (is_known or (library.family == MPICH and library.libpmix)):
        asked = "pmix" if library.needs_pmix else "pmi"
    if asked == "pmi":
        return Readiness(library=library, pmi=True)
    libpmix = (library and library.libpmix) or system_libpmix(command)
    if asked == "pmix" and not libpmix:
        raise UsageError(
            f"this host has no libpmix{f' for {library.path}' if library else ''}",
            "Install it (libpmix2 on Debian, pmix on Red Hat), or give its place with --prefix.",
        )
    return Readiness(library=library, pmi=asked == "auto", libpmix=libpmix)
