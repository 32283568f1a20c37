"""Jobs described in a YAML file, as `mix` and `suite` take them.

A job's keys are the keyword arguments of its kind's function, so each is checked against that
function's own signature, before anything starts.
"""

from __future__ import annotations

import difflib
import inspect
import re
import typing
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import raydlio
from raydlio.config.locations import PathLike
from raydlio.config.parsing.values import BadValue, convert
from raydlio.config.textfile import read_text
from raydlio.config.workload import Workload
from raydlio.config.yamltext import LocatedMap, parse_yaml
from raydlio.errors import ConfigError, UsageError
from raydlio.launch.options import Launch
from raydlio.results.base import Record
from raydlio.units import parse_seconds

VERBS = {
    "training": "run",
    "checkpoint": "checkpoint",
    "kvcache": "kvcache",
    "model-load": "model_load",
    "find-max": "find_max",
}
"""Each kind's function in `raydlio`."""
MAX_JOBS = 64
_PLACEMENT = {"hosts": str, "num_client_hosts": int, "accelerators_per_host": int, "bind_to": str}
_WORKLOAD = ("model", "accelerator_type", "config", "params")
_SET_BY_THE_CALLER = ("workload", "results_dir", "options", "return")


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    name: str
    kind: str
    workload: Workload | None
    arguments: Mapping[str, Any]
    extra: Mapping[str, Any]
    """The keys that the file's reader allowed besides, as they were written."""
    where: str = ""
    """The file and line."""

    @property
    def verb(self) -> Callable[..., Record]:
        function: Callable[..., Record] = getattr(raydlio, VERBS[self.kind])
        return function

    @property
    def placement(self) -> Launch:
        return _placement(self.arguments)

    def run(self, **options: Any) -> Record:
        """The job's own keys win over `options`."""
        if "hosts" in self.arguments:
            options = {**options, "hostfile": None}
        return self.verb(*filter(None, [self.workload]), **{**options, **self.arguments})

    def with_arguments(self, **arguments: Any) -> JobSpec:
        return replace(self, arguments={**self.arguments, **arguments})

    def seconds(self, key: str, default: float) -> float:
        try:
            return parse_seconds(self.extra[key]) if self.extra.get(key) is not None else default
        except ValueError as error:
            raise ConfigError(f"{self.where}: {key} {error}") from None


def read_jobs(
    path: PathLike, what: str, kinds: Collection[str], extra: Collection[str]
) -> list[JobSpec]:
    """`what` names the sort of file. `extra` are the keys that its jobs may have besides."""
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
    jobs: dict[str, JobSpec] = {}
    for entry in entries:
        job = _job(_keys_of(entry), kinds, extra)
        if jobs.setdefault(folder_of(job.name), job) is not job:
            raise ConfigError(f"{job.where}: a second job named {job.name}", "Give each a `name`.")
    return list(jobs.values())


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


def _job(
    keys: dict[str, tuple[Any, str]], kinds: Collection[str], extra: Collection[str]
) -> JobSpec:
    where = next(iter(keys.values()))[1]
    spelt, line = keys.pop("kind", (None, where))
    kind = str(spelt).strip().lower().replace("_", "-")
    if (kind := "training" if kind == "run" else kind) not in kinds:
        problem = f"the kind is {str(spelt)[:40]!r}" if spelt else "this job has no kind"
        raise ConfigError(f"{line}: {problem}", f"Write `kind:` with one of {', '.join(kinds)}.")
    name, line = keys.pop("name", (kind, where))
    name = unicodedata.normalize("NFC", name) if isinstance(name, str) else ""
    if not re.fullmatch(r"\w[\w .-]{0,39}", name):
        raise ConfigError(
            f"{line}: the name is not a few words", "Use up to 40 letters, digits, spaces and .-_"
        )
    verb = getattr(raydlio, VERBS[kind])
    hints = typing.get_type_hints(verb)
    takes_workload = "workload" in hints
    types = {k: hint for k, hint in hints.items() if k not in _SET_BY_THE_CALLER} | _PLACEMENT
    allowed = [*types, *extra, *(_WORKLOAD if takes_workload else ())]
    arguments = {}
    for key, (value, line) in keys.items():
        if key not in allowed:
            near = difflib.get_close_matches(key, allowed, 1)
            hint = f"Did you mean {near[0]}?" if near else f"It may have: {', '.join(allowed)}."
            raise ConfigError(f"{line}: a {kind} job has no key {_shown(key)}", hint)
        if key in types and key not in extra and value is not None:
            try:
                arguments[key] = _typed(types[key], value)
            except BadValue as error:
                raise ConfigError(f"{line}: {key} {error}") from None
    try:
        _placement(arguments).named_hosts  # noqa: B018
        workload = _workload({k: v for k, (v, _) in keys.items()}) if takes_workload else None
    except UsageError as error:
        is_placed = error.message.startswith(where.rpartition(", ")[0])
        raise ConfigError(
            error.message if is_placed else f"{where}: {error.message}", error.hint
        ) from None
    others = {key: value for key, (value, _) in keys.items() if key in extra}
    return JobSpec(
        name=name, kind=kind, workload=workload, arguments=arguments, extra=others, where=where
    )


def _placement(arguments: Mapping[str, Any]) -> Launch:
    return Launch(**{key: arguments[key] for key in _PLACEMENT if key in arguments})


def missing_arguments(job: JobSpec) -> list[str]:
    parameters = inspect.signature(job.verb).parameters.values()
    needed = (p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty)
    return [name for name in needed if name not in job.arguments]


def _typed(hint: Any, value: Any) -> Any:
    choices = typing.get_args(hint) or (hint,)
    if typing.get_origin(hint) is typing.Literal:
        return convert(hint, value)
    if str in choices and isinstance(value, list):
        value = ",".join(map(str, value))
    plain = next((each for each in (str, bool, float, int) if each in choices), None)
    return convert(plain or next(c for c in choices if c is not type(None)), value)


def _workload(keys: Mapping[str, Any]) -> Workload:
    model, config = keys.get("model"), keys.get("config")
    if bool(model) == bool(config):
        raise UsageError("this job needs either `model` or `config`", "Name a preset, or a file.")
    accelerator = keys.get("accelerator_type")
    base = (
        Workload.preset(str(model), accelerator and str(accelerator))
        if model
        else Workload.from_file(str(config))
    )
    return base.override(keys.get("params") or {})
