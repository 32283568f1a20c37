"""`--sweep`: a trial of any kind for each value of a setting, or each combination of several."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from raydlio.config.command_line import command_line
from raydlio.config.masking import Hidden
from raydlio.config.overrides import parse_params
from raydlio.config.parsing.keys import declared_keys
from raydlio.config.settings import nearest
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import WorkloadSettings
from raydlio.errors import RunError, UsageError
from raydlio.launch.options import overridden
from raydlio.output.text import table
from raydlio.results.base import RecordFields, without_tables
from raydlio.results.outside import DataRead
from raydlio.results.search import Search
from raydlio.runner.benchmark import Benchmark, Planned, settings_for
from raydlio.runner.run import Run
from raydlio.runner.settings import RunSettings, SearchSettings
from raydlio.runner.trials import Tried, describe_settings
from raydlio.studies.commands import sweep_word, swept_values
from raydlio.studies.runner import Study, StudyRunner
from raydlio.studies.search.trials import run_trial
from raydlio.units import counted, spell_seconds

_MAX_TRIALS = 1000
_HINT = "Write --sweep key=a,b,c, such as --sweep num_client_hosts=1,2,4."


class Sweeping(Study[Search]):
    """Every combination is checked before the first runs."""

    def __init__(
        self,
        kind: Benchmark[Any, Any],
        given: Mapping[str, Any],
        values: Mapping[str, Iterable[Any]],
        trial_seconds: float | str | None,
        stack: ExitStack,
    ) -> None:
        """`given` are the keywords that all trials share, and `values` the lists of the others."""
        self._kind, self._given, self._stack = kind, given, stack
        self._completed: dict[Any, dict[str, Any]] = {}
        lists = {_setting_named(kind, given, key): each for key, each in values.items()}
        shorthands = (each for name, each in kind.settings.options().items() if name in lists)
        if len(lists) < len(values) or any(e.key.partition("=")[0] in lists for e in shorthands):
            raise UsageError(
                "one setting is swept under two spellings", "Give all its values once."
            )
        combinations = _combinations(listed := _listed(lists))
        seconds = SearchSettings(trial_seconds=trial_seconds).trial_seconds
        self._sweeper = kind.sweeper(self._settings(combinations[0]), kind.job, seconds)
        self._trials = [self._trial(each) for each in combinations]
        """Each run, with the values that it differs by."""
        first = self._trials[0][0]
        super().__init__(RunSettings.among(given), f"{first.name[:50]}-sweep", first.workload)
        self._done: list[Tried[Any]] = []
        self.command = self._command_line(listed, seconds)

    def planned(self) -> Planned:
        listed = [{"settings": swept, "ranks": run.job.ranks} for run, swept in self._trials]
        rows = [
            (str(number), f"{run.job.ranks:,}", self._described(swept))
            for number, (run, swept) in enumerate(self._trials, 1)
        ]
        first = self._kind.planned(self._trials[0][0].settings)
        text = f"{table([('TRIAL', 'RANKS', ''), *rows])}\n\nTrial 1, as a whole run:\n{first.text}"
        return Planned({"trials": listed}, text, first.notes)

    def data_read(self) -> Iterable[DataRead]:
        return {data.location: data for run, _ in self._trials for data in run.data_read()}.values()

    def direct(self, runner: StudyRunner) -> None:
        done, passes = self._done, self._sweeper.passes
        for run, swept in self._trials:
            tried = run_trial(runner, run, self._described(swept), passes, done, settings=swept)
            done.append(replace(tried, result=without_tables(tried.result)))
            del run.job  # With its records, of which a thousand trials have many.
        if all(each.result.error for each in done):
            cause = done[-1].diagnosis
            raise RunError(f"no trial completed: {cause.evidence[0]}", cause.next_step)

    def conclude(self, fields: RecordFields) -> Search:
        return self._sweeper.record(fields, self._kind.name, list(self._trials[0][1]), self._done)

    def _command_line(self, lists: Mapping[str, Sequence[Any]], seconds: float | None) -> str:
        options = self._kind.settings.options()
        own = {key: values[0] for key, values in lists.items() if key in options}
        words: list[str | Hidden] = ["--sweep"]
        for key, values in lists.items():
            shown = [swept.get(key, "") for _, swept in self._trials]
            if not (word := sweep_word(key, values, shown, options)):
                return ""
            words.append(word)
        words += ["--trial-seconds", spell_seconds(seconds)] if seconds else []
        asked = settings_for(self._kind, overridden(self._given, own))
        return command_line(self._kind.command, asked, *words, without=own)

    def _described(self, swept: Mapping[str, Any]) -> str:
        return describe_settings(swept, self._kind.settings.options())

    def _settings(self, values: Mapping[str, Any]) -> Any:
        """With those of the values that are settings. Each place is looked at only once."""
        kind = self._kind
        own = {key: value for key, value in values.items() if key in kind.settings.options()}
        settings = settings_for(kind, overridden(self._given, own))
        if (place := getattr(settings, kind.place)) not in self._completed:
            before, after = settings.as_keywords(), kind.completed(settings, self._stack)
            found = after.as_keywords().items()
            self._completed[place] = {k: v for k, v in found if v is not before[k]}
        filled_in = {k: v for k, v in self._completed[place].items() if k not in own}
        return replace(settings, **filled_in)

    def _trial(self, values: Mapping[str, Any]) -> tuple[Run[Any], dict[str, Any]]:
        settings, swept = self._settings(values), dict[str, Any]()
        for key, value in values.items():
            if key in settings.options():
                swept[key] = _as_shown(getattr(settings, key))
            else:
                swept |= self._sweeper.with_keys(settings, {key: value})[1]
        keys = {key: value for key, value in values.items() if key not in settings.options()}
        settings = self._sweeper.with_keys(settings, keys)[0]
        run = Run(settings, partial(self._sweeper.job, settings, swept))
        if (hosts := swept.get("num_client_hosts") or 0) > run.job.ranks:
            raise UsageError(
                f"the trial with {hosts:,} hosts has only {counted(run.job.ranks, 'rank')}",
                "Give the job enough ranks for every host to get one.",
            )
        return run, swept


def parse_sweeps(words: Sequence[str]) -> dict[str, list[str]]:
    """The words after `--sweep`."""
    lists: dict[str, list[str]] = {}
    for word in words:
        spelt, _, text = word.partition("=")
        if not (values := swept_values(text)):
            raise UsageError("--sweep needs a key and its values", _HINT)
        (key,) = parse_params([f"{spelt.strip().lstrip('-')}=0"])
        lists.setdefault(key, []).extend(values)
    return lists


def _setting_named(kind: Benchmark[Any, Any], given: Mapping[str, Any], key: str) -> str:
    """The name of one of the kind's settings, or else of a workload key."""
    options = {name: each for name, each in kind.settings.options().items() if each.flags}
    name = key.lower().replace("-", "_")
    name = f"num_{name}" if f"num_{name}" in options else name
    if name in options and (options[name].is_shared or name == "params"):
        raise UsageError(
            f"{name} is the same for all trials of a sweep", "Leave it out of --sweep."
        )
    if name in options:
        return name
    if issubclass(kind.settings, WorkloadSettings) and ("." in key or key == "framework"):
        return key
    known = [name for name, each in options.items() if not each.is_shared]
    if issubclass(kind.settings, WorkloadSettings):
        known = [each for each, _ in declared_keys(Workload) if each.endswith(f".{name}")] or known
    hint = nearest(name, known)
    if given.get("loader"):
        hint = f"For an argument of the loader, write --sweep loader.{name}=A,B."
    raise UsageError(f"{kind.name} has no setting {key} to sweep", hint)


def _listed(values: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    if not values:
        raise UsageError("there is nothing to sweep", _HINT)
    lists = {}
    for key, each in values.items():
        lists[key] = list(each) if isinstance(each, Iterable) and not isinstance(each, str) else []
        if not lists[key]:
            raise UsageError(f"the sweep of {key} has no list of values", _HINT)
    return lists


def _combinations(lists: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    if (count := math.prod(map(len, lists.values()))) > _MAX_TRIALS:
        raise UsageError(f"this sweep has {count:,} trials", f"Keep it to {_MAX_TRIALS:,}.")
    return [dict(zip(lists, each, strict=True)) for each in itertools.product(*lists.values())]


def _as_shown(value: Any) -> Any:
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
