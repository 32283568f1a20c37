"""The life of a job of `mpirun` or `exec`: one actor a host, a layout, checks, start, follow."""

from __future__ import annotations

import ipaddress
import os
import re
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.config import origin
from raydlio.config.environment import Environment, collect_environment
from raydlio.errors import ClusterError, RaydlioError, UsageError
from raydlio.launch.cluster.keeping import FAMILY_VARIABLE, family
from raydlio.launch.jobs.needed import require_cluster_here
from raydlio.launch.options import Launch
from raydlio.metrics.health import named
from raydlio.metrics.progress import Observer
from raydlio.mpi.driver import carried
from raydlio.mpi.driver.hosts import HostChoice, RankLayout
from raydlio.mpi.driver.mapping import overloaded_hosts
from raydlio.mpi.driver.monitor import Monitor, status_requests
from raydlio.mpi.driver.relay import NotesOnly, Relay
from raydlio.mpi.driver.request import Execution, ProgramRequest
from raydlio.mpi.driver.roster import Roster, number_ranges
from raydlio.mpi.host import tasks
from raydlio.mpi.host.messages import HostJob, ProgramCommand, World
from raydlio.mpi.host.variables import is_private
from raydlio.mpi.pmi.network import ConnectionAttempt, peers_of, usable_interfaces
from raydlio.output.text import table
from raydlio.rank.place import master_variables
from raydlio.runner.session import session

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

# MPI's own settings, which mpirun or Hydra would pass on, and the sizes of thread pools.
_MPI_PREFIXES = ("OMPI_", "PMIX_MCA_", "MPICH_", "MPIR_CVAR_", "I_MPI_", "MV2_", "MVP_", "FI_")
_MORE_PREFIXES = ("UCX_", "PSM2_", "PSM3_", "MPI4PY_", "OMP_")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


def run_job(request: ProgramRequest, launch: Launch) -> Execution:
    notes = launch.progress if isinstance(launch.progress, Observer) else NotesOnly()
    carried.note_use(request)
    require_cluster_here(launch)
    for text in request.placement.notes:
        notes.note(text)
    exports = resolved_exports(launch.env, launch.env_file, notes.note)
    choice = HostChoice(request, replace(launch, env=exports))
    with status_requests() as status_is_wanted, session(choice.launch) as current:
        try:
            actors = current.start_ranks(choice.count(current), with_barrier=False)
            with actors as group, carried.on_hosts(group):
                return _Job(request, choice, group).start().follow(status_is_wanted)
        except RaydlioError as error:
            raise _reworded_for_hosts(error) from None


class _Job:
    def __init__(self, request: ProgramRequest, choice: HostChoice, group: RankGroup) -> None:
        self._request, self._group = request, group
        surveys = group.all(tasks.survey, choice.levels)
        names = [host.name for host in group.hosts]
        self._layout = layout = choice.layout(names, [survey.topology for survey in surveys])
        used = {place.host for place in layout.placed}
        self._actors = [actor for actor, name in enumerate(names) if name in used]
        self._names = [names[actor] for actor in self._actors]
        self._surveys = [surveys[actor] for actor in self._actors]
        index = {name: number for number, name in enumerate(self._names)}
        self._world = World(
            name=f"raydlio-{secrets.token_hex(8)}",
            hostnames=_unique_short_names([survey.hostname for survey in self._surveys]),
            host_of_rank=[index[place.host] for place in layout.placed],
            program_of_rank=layout.program_of_rank,
        )
        self._ranks = self._world.ranks_by_host()

    def start(self) -> Monitor:
        request, group, streams = self._request, self._group, self._request.streams
        if not 0 <= streams.input_rank < self._world.size:
            raise UsageError(f"--stdin is {streams.input_rank}, which is no rank", "Use 0 or none.")
        _note_overload(self._layout, request, group.observer)
        readiness = self._prepare()
        interfaces = self._interfaces(readiness)
        if request.verbose:
            by_name = dict(zip(self._names, readiness, strict=True))
            group.observer.note(_layout_listing(self._layout, by_name))
        relay = Relay(streams, self._world.size)
        on_machine = Counter(self._surveys[host].machine for host in self._world.host_of_rank)
        arguments = {}
        for host, (actor, ready) in enumerate(zip(self._actors, readiness, strict=True)):
            placed = {rank: self._layout.placed[rank] for rank in self._ranks[host]}
            job = HostJob(
                world=self._world,
                host=host,
                commands=(),
                cpus={rank: place.cpus for rank, place in placed.items() if place.cpus},
                input_rank=None if streams.stdin is None else streams.input_rank,
                pmi=ready.pmi,
                libpmix=ready.libpmix,
                whole_lines=not request.mpi or bool(streams.tag),
            )
            survey = self._surveys[host]
            defaults = dict(ready.defaults)
            if ready.libpmix and on_machine[survey.machine] > survey.cpus:
                # Or ranks that wait would spin on the CPUs that the others need.
                defaults["OMPI_MCA_mpi_oversubscribe"] = "1"
                defaults["OMPI_MCA_mpi_yield_when_idle"] = "1"  # Open MPI 5 heeds only this one.
            arguments[actor] = (job, interfaces.get(self._names[host], ()), defaults)
        group.all(
            tasks.start, request.timeout_s, ranks=arguments, per_rank_args=arguments.__getitem__
        )
        roster = Roster(self._world, self._names, bool(request.mpi))
        return Monitor(group, self._actors, roster, request, relay)

    def _prepare(self) -> list[tasks.Readiness]:
        request, first = self._request, self._surveys[self._world.host_of_rank[0]]
        sent = {
            **master_variables(first.address, first.free_port),
            FAMILY_VARIABLE: family(),
            **(_mpi_settings() if request.mpi else {}),
            **self._group.environment.for_every_host(),  # A host's actor has settled the others.
            **request.variables,
        }
        setup = tasks.Setup(
            commands=[
                ProgramCommand(
                    words=program.words,
                    variables=sent | {name: str(value) for name, value in program.env.items()},
                    folder=origin.at_origin(program.working_dir) if program.working_dir else "",
                )
                for program in request.programs
            ],
            folder=_working_directory(),
            search_paths=_search_paths() if request.mpi else {},
            prefix=origin.at_origin(request.prefix) if request.prefix else None,
            mpi=request.mpi,
            interface=self._group.launch.interface,
            checks_network=len({survey.network for survey in self._surveys}) > 1,
        )
        programs = {
            actor: ({self._world.program_of_rank[rank] for rank in ranks},)
            for actor, ranks in zip(self._actors, self._ranks, strict=True)
        }
        return self._group.all(
            tasks.prepare, setup, ranks=programs, per_rank_args=programs.__getitem__
        )

    def _interfaces(self, readiness: Sequence[tasks.Readiness]) -> dict[str, list[str]]:
        """The interfaces to restrict each host's MPI to. Hosts that need no limit are absent."""
        group = self._group
        choices = {name: each.choice for name, each in zip(self._names, readiness, strict=True)}
        chosen = {}
        if group.launch.interface:
            chosen = {k: [each.name for each in v.interfaces] for k, v in choices.items()}
        elif all(ipaddress.ip_address(survey.address).is_loopback for survey in self._surveys):
            # A cluster that listens on loopback alone keeps its MPI there too.
            chosen = {k: ["lo"] for k, v in choices.items() if v.interfaces and not v.setting}
        tried = {
            actor: [
                (self._names[peer], target)
                for peer in peers_of(host, len(self._actors))
                for target in readiness[peer].targets
                if readiness[host].targets
            ]
            for host, actor in enumerate(self._actors)
        }
        if not any(tried.values()):
            return chosen
        failures = group.all(
            tasks.try_targets,
            ranks=tried,
            per_rank_args=lambda actor: [[t for _, t in tried[actor]]],
        )
        attempts = [
            ConnectionAttempt(source, host, target.interface, failure)
            for source, pairs, own in zip(self._names, tried.values(), failures, strict=True)
            for (host, target), failure in zip(pairs, own, strict=True)
        ]
        try:
            return chosen | usable_interfaces(choices, attempts, group.observer.note)
        except ClusterError as error:
            if any(each.library and not each.library.is_guess for each in readiness):
                raise
            # It may be `hostname`, which people run to find out why an MPI program hangs.
            group.observer.note(f"note: an MPI program would hang, since {error}")
            return chosen


def _note_overload(layout: RankLayout, request: ProgramRequest, observer: Observer) -> None:
    policy = request.placement.policy
    if not policy.binding or policy.may_overload:
        return
    level = "hwthread" if "hwthread" in policy.levels else policy.cpu_level
    if hosts := overloaded_hosts(layout.placed, layout.hosts, level):
        observer.note(f"note: on {named(hosts)}, ranks are bound to CPUs that they must share")


def _reworded_for_hosts(error: RaydlioError) -> RaydlioError:
    """A group's messages number its actors as ranks, and here each stands for a whole host."""
    message = re.sub(r"\brank \d+ on (?=\S)", "host ", error.message) if error.culprits else None
    if not message:
        return error
    message = re.sub(r",? (last seen )?in phase [\w-]+|, nor has any other rank there", "", message)
    return type(error)(message, error.hint)


def _unique_short_names(hostnames: Sequence[str]) -> list[str]:
    short = [name.partition(".")[0] for name in hostnames]
    repeats = Counter(short)
    return [f"{name}-{i}" if repeats[name] > 1 else name for i, name in enumerate(short)]


def _working_directory() -> str:
    try:
        return os.getcwd() if origin.mirror and origin.mirror.programs else origin.at_origin(".")
    except FileNotFoundError:
        return ""


def _mpi_settings() -> dict[str, str]:
    """The driver's variables that MPI ranks get, besides those that every job forwards."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _THREADS
        or (name.startswith(_MPI_PREFIXES + _MORE_PREFIXES) and not is_private(name))
    }


def _search_paths() -> dict[str, list[str]]:
    """So that `python` is the one of the environment in which the user typed the command."""
    names = () if origin.mirror else _SEARCH_PATHS  # That environment is on another machine.
    return {name: os.environ[name].split(":") for name in names if name in os.environ}


def resolved_exports(
    exports: Sequence[str] | Mapping[str, str],
    env_file: str | os.PathLike[str] | None,
    note: Callable[[str], None],
) -> Sequence[str] | Mapping[str, str]:
    """As in mpirun, `NAME*` matches by prefix, and a variable that is not set is skipped."""
    if isinstance(exports, Mapping) or not exports:
        return exports
    known = {**os.environ, **collect_environment(env_file=env_file).values}
    resolved = []
    for word in [exports] if isinstance(exports, str) else exports:
        if not word.removesuffix("*").isidentifier() or word in known:
            resolved.append(word)
        elif word.endswith("*") and (names := [n for n in known if n.startswith(word[:-1])]):
            resolved += filter(str.isidentifier, names)
        else:
            # `-x $SECRET` in place of `-x SECRET` puts the value where the name should be.
            shown = Environment({k: v for k, v in known.items() if v == word}).redact(word)
            note(f"note: -x {shown}: no such variable is set, so the ranks get none")
    return resolved


def _layout_listing(layout: RankLayout, readiness: dict[str, tasks.Readiness]) -> str:
    rows = [
        (str(rank), place.host, number_ranges(place.cpus) if place.cpus else "all")
        for rank, place in enumerate(layout.placed)
    ]
    lines = [table([("RANK", "HOST", "CPUS"), *rows])]
    for host, ready in readiness.items():
        offers = ["PMI-1"] * ready.pmi + [f"PMIx from {ready.libpmix}"] * bool(ready.libpmix)
        if library := ready.library:
            guess = "perhaps " if library.is_guess else ""
            lines.append(f"{host}: {' and '.join(offers)}, for {guess}{library.path}")
        elif offers:
            lines.append(f"{host}: {' and '.join(offers)}; no MPI library was found")
    return "\n".join(lines)
