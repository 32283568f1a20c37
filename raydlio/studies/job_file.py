"""Jobs described in a YAML file, as `mix` and `suite` take them.

A job's keys are the settings of its kind, so a file accepts what the command does.
"""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from raydlio.config.locations import PathLike
from raydlio.config.settings import Settings, nearest, option
from raydlio.config.textfile import read_text
from raydlio.config.yamltext import LocatedMap, parse_yaml
from raydlio.errors import ConfigError, SettingError, UsageError
from raydlio.launch.jobs.needed import JobNeeded
from raydlio.launch.options import Launch, overridden
from raydlio.runner.benchmark import (
    Benchmark,
    benchmarks,
    choose_benchmark,
    find_benchmark,
    settings_for,
)
from raydlio.runner.settings import RunSettings

MAX_JOBS = 64
SEARCH = "find-max"


class JobKeys(Settings):
    """What a file says of a job, besides the settings of its kind."""

    kind: str = option("the job's kind, such as training", flags="")
    name: str | None = option("its name in the result (default: the kind)", default=None, flags="")


KeysT = TypeVar("KeysT", bound=JobKeys, covariant=True)


@dataclass(frozen=True, kw_only=True)
class JobSpec(Generic[KeysT]):
    name: str
    benchmark: Benchmark[Any, Any]
    is_search: bool
    keys: KeysT
    given: Mapping[str, Any]
    """The settings of its kind, as they were written."""
    where: str
    """The file and line."""
    lines: Mapping[str, str]
    """Likewise for each key."""

    @property
    def kind(self) -> str:
        return SEARCH if self.is_search else self.benchmark.name

    def settings(self, study: Launch, **own: Any) -> Any:
        """The job's keys win over the cluster settings of its study."""
        general = Launch.among(study.as_keywords()).as_keywords()
        with self.located():
            given = overridden(general, {**self.given, **own})
            return settings_for(self.benchmark, given, searching=self.is_search)

    def located(self) -> contextlib.AbstractContextManager[None]:
        """A refusal in this block gets the job's name and line."""
        return _located(self.where, self.lines, f"the job {self.name}: ")


def read_jobs(path: PathLike, what: str, keys: type[KeysT]) -> list[JobSpec[KeysT]]:
    """`what` names the sort of file. If its `keys` have `of`, a job may be a search."""
    document = parse_yaml(read_text(path, what), str(path))
    hint = (
        f"A {what} has `jobs:`, with a list of jobs such as `- {{name: a, kind: training, ...}}`."
    )
    top = _keys_of(document) if isinstance(document, LocatedMap) else {}
    if unknown := next((key for key in top if key != "jobs"), None):
        raise ConfigError(f"{top[unknown][1]}: unknown key {_shown(unknown)}", hint)
    entries, where = top.get("jobs", (None, str(path)))
    if (
        not entries
        or not isinstance(entries, list)
        or not all(isinstance(e, LocatedMap) and e for e in entries)
    ):
        raise ConfigError(f"{where}: no list of jobs", hint)
    if len(entries) > MAX_JOBS:
        raise ConfigError(f"{where}: {len(entries):,} jobs", f"Keep it to {MAX_JOBS}.")
    jobs: dict[str, JobSpec[KeysT]] = {}
    for entry in entries:
        job = _job(_keys_of(entry), keys)
        if jobs.setdefault(folder_of(job.name), job) is not job:
            raise ConfigError(f"{job.where}: a second job named {job.name}", "Give each a `name`.")
    return list(jobs.values())


def completed_settings(
    jobs: Sequence[JobSpec[KeysT]],
    study: RunSettings,
    stack: contextlib.ExitStack,
    check: Callable[[dict[str, Any]], object],
) -> dict[str, Any]:
    """Each job's, by its name. A cluster that looks at a job's data goes on the stack.

    If that takes a Ray job, `check` first gets the others, so that their files go with it.
    """
    written = [(job, job.settings(study, results_dir=study.results_dir)) for job in jobs]
    completed, needed = {}, None
    for job, settings in written:
        try:
            with job.located():
                completed[job.name] = job.benchmark.completed(settings, stack)
        except JobNeeded as raised:
            needed = raised
    if needed:
        check(completed)
        raise needed
    return completed


def folder_of(name: str) -> str:
    return re.sub(r"[ .]", "-", name.lower())


def _keys_of(entry: LocatedMap) -> dict[str, tuple[Any, str]]:
    """Each value and its line, under the key as a Python keyword."""
    keys: dict[str, tuple[Any, str]] = {}
    for key, value in entry.items():
        name = re.sub(r"[-\s]", "_", key.strip().lower()).lstrip("_")
        if name in keys:
            raise ConfigError(f"{entry.where[key]}: {_shown(name)} is given twice", "Keep one.")
        keys[name] = value, entry.where[key]
    return keys


def _shown(key: str) -> str:
    """What follows a slip such as `key=value` may be a secret."""
    return re.split(r"[=:]", key)[0][:60]


def _job(written: Mapping[str, tuple[Any, str]], model: type[KeysT]) -> JobSpec[KeysT]:
    lines = {key: line for key, (_, line) in written.items()}
    values = {key: value for key, (value, _) in written.items()}
    where = next(iter(lines.values()))
    given = {k: v for k, v in values.items() if k not in model.options() and v is not None}
    with _located(where, lines):
        benchmark, is_search = _kind_of(values, given, may_search="of" in model.options())
        keys, options = model.among(values), benchmark.model(is_search).options()
        kind = SEARCH if is_search else benchmark.name
        name = unicodedata.normalize("NFC", keys.name or kind)
        if not re.fullmatch(r"\w[\w .-]{0,39}", name):
            hint = "Use up to 40 letters, digits, spaces and .-_"
            raise SettingError("name", "the name is not a few words", hint)
        allowed = [key for key, each in options.items() if each.flags and not each.is_shared]
        for key in (key for key in values if key not in (*allowed, *model.options())):
            if key in options and options[key].flags:
                hint = f"Give {options[key].label} on the command line."
                raise SettingError(key, f"{key} is the same for all jobs", hint)
            hint = benchmark.model(is_search).left_out.get(key)
            hint = hint or nearest(key, [*model.options(), *allowed])
            raise SettingError(key, f"a {kind} job has no key {_shown(key)}", hint)
    return JobSpec(
        name=name,
        benchmark=benchmark,
        is_search=is_search,
        keys=keys,
        given=given,
        where=where,
        lines=lines,
    )


def _kind_of(
    values: Mapping[str, Any], given: Mapping[str, Any], may_search: bool
) -> tuple[Benchmark[Any, Any], bool]:
    """And whether the job is a search of that kind."""
    spelt = str(values.get("kind") or "")
    if may_search and spelt.strip().lower().replace("_", "-") == SEARCH:
        return choose_benchmark(given, values.get("of"), searching=True), True
    if values.get("of") is not None and may_search:
        raise SettingError("of", f"`of` goes with `kind: {SEARCH}`", "Leave it out.")
    if benchmark := find_benchmark(spelt):
        return benchmark, False
    choices = [*(each.name for each in benchmarks()), *[SEARCH] * may_search]
    problem = f"the kind is {spelt[:40]!r}" if spelt else "this job has no kind"
    raise SettingError("kind", problem, f"Write `kind:` with one of {', '.join(choices)}.")


@contextlib.contextmanager
def _located(where: str, lines: Mapping[str, str], lead: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        message, name = error.message, error.name if isinstance(error, SettingError) else ""
        if name:  # A file has keys where a command has flags.
            message = re.sub(rf"^--(no-)?{name.replace('_', '-')}\b", name, message)
        if not message.startswith(where.rpartition(", ")[0]):  # A workload's key knows its line.
            message = f"{lines.get(name, where)}: {lead}{message}"
        raise ConfigError(message, error.hint) from None
