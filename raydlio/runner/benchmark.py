"""A kind of benchmark, as it describes itself. Verbs, plans and studies know nothing else of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from raydlio.config.command_line import command_line
from raydlio.config.host_plan import HostPlan
from raydlio.config.settings import Settings, flags_of, verb
from raydlio.errors import SettingError, TooFewSlotsError, UsageError
from raydlio.launch.jobs.needed import JobNeeded
from raydlio.output.text import host_list, table
from raydlio.results.base import Document
from raydlio.results.figures import Figure
from raydlio.results.kinds import Kind, all_kinds, find_kind
from raydlio.runner.fitting import Part
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.job import Job, ResultT
from raydlio.runner.run import Run, results_root
from raydlio.runner.session import expect_results_in
from raydlio.runner.settings import RunSettings
from raydlio.runner.trials import LoadAxis, RunSettingsT, Sweeper, is_not_poor
from raydlio.workspace.recipe import Recipe

if TYPE_CHECKING:
    from raydlio.metrics.intervals import Intervals

RESERVED = frozenset(
    {"json", "help", "kind", "what_if", "repeat", "strict", "sweep", "name", "start", "share", "of"}
)
"""The flags of every kind's command, and the keys of every job in a file."""


class Planned(NamedTuple):
    plan: Any
    """A dataclass, whose fields `--json` prints."""
    text: str
    notes: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class JobPlan(Document):
    """The plan of a kind that has none of its own."""

    kind: str
    ranks: int
    hosts: tuple[HostPlan, ...]
    locations: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Benchmark(Kind[ResultT], Generic[RunSettingsT, ResultT]):
    """The first four fields are required, besides those of `Kind`."""

    summary: str
    """Its line in `raydlio --help`."""
    settings: type[RunSettingsT]
    job: Callable[[RunSettingsT], Job[ResultT]]
    place: str
    """The setting that names the storage under test. A suite sets it."""

    verb: str = ""
    """Its command, if that is not its name."""
    plan: Callable[[RunSettingsT], Planned] | None = None
    load: type[LoadAxis[Any, ResultT]] | None = None
    """What `find-max` raises."""
    sweeper: type[Sweeper[RunSettingsT, ResultT]] = Sweeper
    part: type[Part[RunSettingsT]] = Part
    """Fits it to a suite's budgets."""
    recipes: Sequence[type[Recipe]] = ()
    """Of the files that it writes, for `clean`."""
    during: Callable[[ResultT, Intervals], list[Figure]] | None = None
    """For `mix`: the figures of only some of the time, in seconds since `timed_from`. By default
    the rate of the operations in its view's timeline."""
    meets_bar: Callable[[ResultT], bool] = is_not_poor
    """For `--strict`."""
    gate: str = ""
    """A setting that states the user's own bar. With it, a `poor` verdict exits with 3."""
    recognises: Callable[[Mapping[str, Any]], bool] | None = None
    """Whether `plan` or `find-max` means this kind by these keywords. By default, if they have
    its `place`."""
    is_default: bool = False
    """Whether it is meant where nothing tells the kinds apart."""
    complete: Callable[[RunSettingsT, ExitStack], RunSettingsT] | None = None
    """Fills in what only the storage can tell. A cluster that it starts goes on the stack."""

    def __post_init__(self) -> None:
        general = RunSettings.__dataclass_fields__
        for model in (self.settings, self.model(searching=True)) if self.load else (self.settings,):
            owners = {f"--{name.replace('_', '-')}": "" for name in RESERVED} | {
                "-h": "",
                "--help-all": "",
            }
            for name, field in model.__dataclass_fields__.items():
                if name in RESERVED or general.get(name, field) is not field:
                    raise TypeError(f"all kinds have `{name}`: rename it in {model.__name__}")
                for flag in flags_of(field):
                    if owners.setdefault(flag, name) != name:
                        raise TypeError(f"{flag} is taken: give {model.__name__}.{name} another")

    @property
    def is_of_plug_in(self) -> bool:
        return not self.settings.__module__.startswith("raydlio.")

    @property
    def command(self) -> str:
        return self.verb or self.name

    def model(self, searching: bool = False) -> type[RunSettingsT]:
        """The settings of a run, or of a search."""
        if not searching:
            return self.settings
        if not self.load:
            choices = ", ".join(kind.name for kind in benchmarks() if kind.load)
            raise UsageError(f"{self.name} has no load to search for", f"These have: {choices}.")
        return self.load.model  # type: ignore[return-value]

    def completed(self, settings: RunSettingsT, stack: ExitStack) -> RunSettingsT:
        try:
            return self.complete(settings, stack) if self.complete else settings
        except JobNeeded as needed:  # The session that would have named the folder never opens.
            expect_results_in(results_root(settings, needed.workload))
            raise

    def new_run(self, settings: RunSettingsT) -> Run[ResultT]:
        """Of completed settings."""
        return Run(settings, functools.partial(self.job, settings))

    def command_line(self, asked: RunSettingsT, *, searching: bool = False) -> str:
        """Of the user's own settings, before they are completed."""
        return command_line(f"find-max --kind {self.name}" if searching else self.command, asked)

    def run(self, settings: RunSettingsT, command: str = "") -> ResultT:
        with ExitStack() as stack:
            run = self.new_run(self.completed(settings, stack))
            return run.repeated_by(command or self.command_line(settings)).run()

    def function(self) -> Callable[..., ResultT]:
        """Its verb for scripts, with a keyword for each setting."""

        def run(settings: RunSettingsT) -> ResultT:
            return self.run(settings)

        run.__name__, run.__doc__ = self.command.replace("-", "_"), self.summary
        return verb(self.settings)(run)

    def planned(self, settings: RunSettingsT) -> Planned:
        """Where the hosts have too few slots, it plans for more hosts like them."""
        with ExitStack() as stack:
            settings = self.completed(settings, stack)
        try:
            return self._planned(settings)
        except TooFewSlotsError as error:
            each, why = error.most_on_a_host, error.message
        unnamed: dict[str, Any] = dict.fromkeys(("hosts", "hostfile", "num_client_hosts"))
        planned = self._planned(replace(settings, **unnamed, accelerators_per_host=each))
        note = f"This could not run, since {why}. The plan is for enough hosts of {each:,} each."
        return planned._replace(notes=[*planned.notes, note])

    def _planned(self, settings: RunSettingsT) -> Planned:
        if self.plan:
            return self.plan(settings)
        job = self.job(settings)
        hosts, locations = planned_hosts(settings, job.ranks), tuple(job.locations())
        plan = JobPlan(kind=self.name, ranks=job.ranks, hosts=hosts, locations=locations)
        rows = [("Hosts", host_list(hosts)), *(("Storage", each) for each in locations)]
        return Planned(plan, f"{self.name}: {self.summary}\n{table(rows, '  ')}")


def benchmarks() -> list[Benchmark[Any, Any]]:
    """The default, raydlio's other kinds, and then plug-ins. In a clash, the earlier wins."""

    def turn(kind: Benchmark[Any, Any]) -> tuple[bool, bool]:
        return not kind.is_default, kind.is_of_plug_in

    return sorted((kind for kind in all_kinds() if isinstance(kind, Benchmark)), key=turn)


def find_benchmark(name: str) -> Benchmark[Any, Any] | None:
    """By its name or its verb, in any letter case."""
    word = name.strip().lower().replace("_", "-")
    kind = find_kind(word) or next((each for each in benchmarks() if each.command == word), None)
    return kind if isinstance(kind, Benchmark) else None


def choose_benchmark(
    given: Mapping[str, Any], named: str | None = None, *, searching: bool = False
) -> Benchmark[Any, Any]:
    """The kind that is named, or else the one that these keywords describe best."""
    if named is not None:
        if kind := find_benchmark(str(named)):
            return kind
        choices = ", ".join(each.name for each in benchmarks())
        raise SettingError("kind", f"no kind is named {str(named)[:40]!r}", f"Use {choices}.")
    given = {name: value for name, value in given.items() if value is not None}

    def misfit(kind: Benchmark[Any, Any]) -> tuple[bool, int]:
        is_meant = kind.recognises(given) if kind.recognises else kind.place in given
        foreign = given.keys() - kind.model(searching).options().keys()
        return not is_meant, len(foreign)

    return min((kind for kind in benchmarks() if kind.load or not searching), key=misfit)


def settings_for(
    kind: Benchmark[RunSettingsT, Any], given: Mapping[str, Any], *, searching: bool = False
) -> RunSettingsT:
    """A setting that only other kinds have is refused as theirs."""
    model, owner = kind.model(searching), f"a search of {kind.name}" if searching else kind.name
    given = {name: value for name, value in given.items() if value is not None}
    for name in (name for name in given if name not in model.__dataclass_fields__):
        others: dict[str, type[Settings]] = {
            other.name: other.model(searching)
            for other in benchmarks()
            if (other.load or not searching) and name in other.model(searching).options()
        }
        if others:
            label = next(iter(others.values())).options()[name].label
            raise SettingError(
                name,
                f"{label} does not apply to {owner}, only to {' and '.join(others)}",
                f"Leave it out. `raydlio {kind.command} --help` lists the settings of {kind.name}.",
            )
    return model.from_user(given, owner)
