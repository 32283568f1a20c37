"""How a kind is tried by a sweep and by a search. The defaults serve any kind."""

from __future__ import annotations

import contextlib
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from raydlio.config.settings import Option, read_value
from raydlio.config.spelling import spelt
from raydlio.config.value_types import HowMany
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import WorkloadSettings
from raydlio.errors import RaydlioError, UsageError
from raydlio.rank.limits import RANK_BYTES
from raydlio.results.base import Diagnosis, Record, RecordFields, ResultWarning
from raydlio.results.figures import quantity_of
from raydlio.results.kinds import view_of
from raydlio.results.search import FigureTrial, LimitSearch, LoadSearch, Search, SettingSweep
from raydlio.runner.cheapest import TIE, cheapest, first_by_name, nearly_best
from raydlio.runner.job import Job, ResultT
from raydlio.runner.session import Session
from raydlio.runner.settings import RunSettings, SearchSettings
from raydlio.units import format_bytes

RunSettingsT = TypeVar("RunSettingsT", bound=RunSettings)
SearchSettingsT = TypeVar("SearchSettingsT", bound=SearchSettings)

CONFIRMING_LENGTH = 3
"""How many times as long as the others a trial is that confirms a search's answer."""
MOST_LOAD = 2**20
_READING_SHARE = 0.75  # Of a trial's time. The rest starts its ranks.
_OF_THE_CLIENTS = ("client_cpu", "barrier", "straggler")


@dataclass(frozen=True, kw_only=True, eq=False)
class Tried(Generic[ResultT]):
    """A trial that has run."""

    result: ResultT
    """It has an `error` if the storage failed its requests."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The swept settings, with this trial's values."""
    load: float = 0
    confirming: bool = False
    passed: bool
    took_s: float

    def common_fields(self) -> dict[str, Any]:
        """Those of a `Trial`."""
        return {
            "passed": self.passed,
            "confirming": self.confirming,
            "diagnosis": self.diagnosis,
            "results_path": self.result.results_path,
        }

    @property
    def diagnosis(self) -> Diagnosis:
        if error := self.result.error:
            summary = "Under this load the storage failed a request until its retries ran out."
            return Diagnosis("storage_errors", (error.message,), summary, error.hint)
        return self.result.diagnosis or Diagnosis("unknown", ())


class Sweeper(Generic[RunSettingsT, ResultT]):
    """By default a trial is a whole run, and the best is that with the best first figure."""

    def __init__(
        self,
        settings: RunSettingsT,
        new_job: Callable[[RunSettingsT], Job[ResultT]],
        trial_seconds: float | None,
    ) -> None:
        """`settings` are the first trial's."""
        self._new_job, self._options = new_job, settings.options()
        if trial_seconds is not None:
            raise UsageError(
                "--trial-seconds does not apply: each trial of this sweep is a whole run",
                "Leave it out.",
            )

    def with_keys(
        self, settings: RunSettingsT, keys: Mapping[str, Any]
    ) -> tuple[RunSettingsT, dict[str, Any]]:
        """Applies the swept keys that are not settings. Returns them too, as they may be shown."""
        if not (keys and isinstance(settings, WorkloadSettings)):
            return settings, {}
        workload, swept = settings.required_workload(), dict[str, Any]()
        for key, value in keys.items():
            swept |= as_understood(workload, key, value)
        return settings.with_workload(workload.override(keys)), swept

    def flags(self, swept: Mapping[str, Any]) -> str:
        """The words that give a run these values."""
        return " ".join(filter(None, (self.flag(key, value) for key, value in swept.items())))

    def flag(self, key: str, value: Any) -> str:
        """Empty for a switch that is to be left out."""
        text = spelt(key, value, self._options)
        if not (option := self._options.get(key)):
            return f"--params {shlex.quote(f'{key}={text}')}"
        if option.scalar is bool:
            return "" if value == option.default else option.label
        return f"{option.label} {shlex.quote(text)}"

    def job(self, settings: RunSettingsT, swept: Mapping[str, Any]) -> Job[ResultT]:
        return self._new_job(settings)

    def passes(self, result: ResultT) -> bool:
        return is_not_poor(result)

    def scores(self, keys: Sequence[str], figure: str) -> bool:
        """Whether this figure may choose the best trial of a sweep over these keys."""
        return True

    def record(
        self, fields: RecordFields, kind: str, keys: Sequence[str], done: Sequence[Tried[ResultT]]
    ) -> Search:
        trials = tuple(map(_figure_trial, done))
        sweep = SettingSweep(
            **fields,
            warnings=first_warnings(done),
            of=kind,
            place=view_of(done[0].result).place if done else "",
            keys=tuple(keys),
            settings={},
            trials=trials,
        )
        if sweep.status != "completed":
            return sweep
        found = (key for trial in trials for key in trial.figures if self.scores(keys, key))
        if not (quantity := next((q for q in map(quantity_of, found) if q.better), None)):
            return replace(sweep, summary="No figure tells which trial is the best.")
        power = 1 if quantity.better == "higher" else -1
        merits = [
            max(trial.figures[quantity.key], 1e-12) ** power
            if quantity.key in trial.figures
            else None
            for trial in trials
        ]
        best = best_trial(done, merits)
        flags = self.flags(trials[best].settings)
        shown = f"{quantity.label} {quantity.show(trials[best].figures[quantity.key])}"
        lead = "The best trial" if trials[best].passed else "Every trial fell short; the best"
        measured = [merit for merit in merits if merit is not None]
        is_tie = len(measured) > 1 and min(measured) >= TIE * max(measured)
        tie = " All trials are within 1% of that." * is_tie
        if not is_tie and TIE * max(measured) <= (merits[best] or 0) < max(measured):
            tie = " It is the cheapest of those within 1% of the best figure."
        return replace(
            sweep,
            summary=f"{lead} has {flags or 'the defaults'}: {shown}.{tie}",
            best_flags=flags,
            settings=dict(view_of(done[best].result).settings),
            best=best,
        )


class Ceiling(NamedTuple):
    """The highest load that a search may try, and why."""

    load: float
    limit: str
    reason: str
    with_more_hosts: float = 0
    """If the hosts set it, the highest load that anything else allows."""


@dataclass(frozen=True, kw_only=True)
class Answer(Generic[ResultT]):
    """What a search that completed has found."""

    best: Tried[ResultT] | None
    failed: Tried[ResultT] | None
    """The smallest trial that fell short."""
    limit: str
    reason: str | None
    """Why the search stopped before it found a limit. None if it found one."""

    def common_fields(self) -> dict[str, Any]:
        """Those of a `LimitSearch`."""
        return {
            "limited_by": self.limit,
            "confirmed": bool(self.best and self.best.confirming),
            "diagnosis": self.failed.diagnosis if self.failed else None,
        }

    @property
    def cause(self) -> str:
        unknown = "it fell short, for no known reason"
        return unknown if self.limit == "unknown" else f"the {self.limit} fell behind"


class LoadAxis(ABC, Generic[SearchSettingsT, ResultT]):
    """What `find-max` raises, and the bar that each trial must meet. One is made for each search.

    A kind gives `model`, `setting`, `bar` and `share_of_bar`. The rest has defaults.
    """

    model: ClassVar[type[SearchSettings]]
    """The settings of the search."""
    setting: ClassVar[str]
    """The setting that is raised."""
    is_count: ClassVar[bool] = True
    """Whether loads are whole numbers. Others are found to within 10%, starting from 1."""
    unit: float = 1
    """A load of 1, as `--max-load` and `--expected-load` count it."""
    too_large: ClassVar[Ceiling | None] = None
    """The limit to name if a later trial's job is refused. By default that fails the search."""

    def __init__(
        self, settings: SearchSettingsT, new_job: Callable[[SearchSettingsT], Job[ResultT]]
    ) -> None:
        self.settings, self.new_job = settings, new_job
        if self.is_count and settings.max_load is not None:
            read_value(HowMany, settings.max_load, "--max-load", "max_load")

    @abstractmethod
    def bar(self) -> str:
        """In words that follow "held", such as "an AU of 90%"."""

    @abstractmethod
    def share_of_bar(self, result: ResultT) -> float:
        """1 at the bar, and 0.5 if half of this load would just have met it."""

    def passes(self, result: ResultT) -> bool:
        return self.share_of_bar(result) >= 1

    def job(self, load: float, length: int) -> Job[ResultT]:
        """`length` is 1, or more for a trial that confirms the answer."""
        raised: Any = {self.setting: load}
        return self.new_job(replace(self.settings, **raised))

    def describe(self, load: float) -> str:
        return f"{self.setting}={load:,.6g}"

    def expected_s(self, load: float, length: int, last: Tried[ResultT]) -> float:
        """At the worst the storage is saturated, and a trial's time grows with its load."""
        longer = 1 if last.confirming else length
        least = 1 if last.passed or load >= last.load else 1 - _READING_SHARE
        return last.took_s * max(least, longer * load / last.load * _READING_SHARE)

    def ceiling(self, current: Session, done: Sequence[Tried[ResultT]]) -> Ceiling:
        """Asked before each trial."""
        most = self.settings.max_load
        ceiling = Ceiling(MOST_LOAD, "max_load", "no search tries a higher load")
        if most is not None:
            load = int(most) if self.is_count else most
            ceiling = Ceiling(load, "max_load", "--max-load allows no more")
        if not self._adds_ranks:
            return ceiling
        return on_these_hosts(current, ceiling, self.rank_bytes(), {}, self._first_ranks)

    def rank_bytes(self) -> int:
        """The memory of one rank."""
        return RANK_BYTES

    def lowers_ceiling(self, load: float, error: RaydlioError) -> bool:
        """Whether a trial's error shows only that `ceiling` must be below its load from now on."""
        return False

    def ranks(self, load: float) -> int:
        return self._first_ranks * (int(load) if self._adds_ranks else 1)

    @cached_property
    def _first_ranks(self) -> int:
        return self.job(1, 1).ranks

    @cached_property
    def _adds_ranks(self) -> bool:
        with contextlib.suppress(UsageError):  # The hosts may have no slot for a second.
            return self.is_count and self.job(2, 1).ranks != self._first_ranks
        return True

    def limit_of(self, diagnosis: Diagnosis) -> str:
        """The storage is blamed only on evidence."""
        if diagnosis.blames_storage:
            return "storage"
        return "clients" if diagnosis.bottleneck in _OF_THE_CLIENTS else "unknown"

    def record(
        self,
        fields: RecordFields,
        kind: str,
        done: Sequence[Tried[ResultT]],
        answer: Answer[ResultT] | None,
    ) -> LimitSearch:
        """`answer` is None unless the search completed."""
        first = view_of(done[0].result) if done else None
        search = LoadSearch(
            **fields,
            warnings=first_warnings(done),
            of=kind,
            place=first.place if first else "",
            setting=self.setting,
            bar=self.bar(),
            settings=dict(first.settings) if first else {},
            trials=tuple(
                _figure_trial(replace(each, settings={self.setting: each.load})) for each in done
            ),
        )
        if not answer:
            return search
        most = answer.best.load if answer.best else 0
        held, ending = f"At least {self.describe(most)} held {self.bar()}", answer.reason
        if answer.failed and not ending:
            held = f"The highest load that held {self.bar()} was {self.describe(most)}"
            ending = f"at {self.describe(answer.failed.load)} {answer.cause}"
        summary = f"{held if most else f'No trial held {self.bar()}'}; {ending}."
        return replace(search, summary=summary, max_load=most, **answer.common_fields())


def is_not_poor(result: Record) -> bool:
    return view_of(result).verdict.tone != "poor"


def on_these_hosts(
    current: Session,
    ceiling: Ceiling,
    rank_bytes: int,
    free_bytes: Mapping[str, int],
    ranks_each: int = 1,
) -> Ceiling:
    """Lowered to what the hosts can hold, where each unit of load takes `ranks_each` ranks."""
    current.connect()
    from raydlio.launch.cluster.capacity import most_ranks

    wanted = int(ceiling.load) * ranks_each
    ranks, obstacle = most_ranks(current.launch, wanted, rank_bytes, free_bytes)
    load, each = max(1, ranks // ranks_each), format_bytes(rank_bytes)
    if obstacle == "memory" and not ranks:
        raise UsageError(
            f"the first host lacks the free memory for one rank of {each}",
            "Free some memory, or keep fewer reads in flight.",
        )
    if obstacle == "memory":
        reason = f"the clients ran out: the hosts' memory holds no more ranks of {each}"
        return Ceiling(load, "clients", reason, ceiling.load)
    if obstacle:
        reason = "the clients ran out: the hosts have no more slots"
        return Ceiling(load, "clients", reason, ceiling.load)
    return ceiling


def best_trial(done: Sequence[Tried[Any]], merits: Sequence[float | None]) -> int:
    """The cheapest with about the highest merit, among those that passed if any did."""
    measured = {index: merit for index, merit in enumerate(merits) if merit is not None}
    among = [index for index in measured if done[index].passed] or list(measured)
    settings = [each.settings for each in done]
    return first_by_name(cheapest(nearly_best(among, measured.__getitem__), settings), settings)


def as_understood(workload: Workload, key: str, value: Any) -> Mapping[str, Any]:
    """Under the key's current spelling, typed, and with a secret masked."""
    if understood := replace(workload, overrides={}).override({key: value}).overrides:
        return understood
    raise UsageError(f"{key} has no effect in raydlio", "Sweep another key.")


def first_warnings(done: Sequence[Tried[Any]]) -> tuple[ResultWarning, ...]:
    """The first of each code, with the number of its trial."""
    warnings: dict[str, ResultWarning] = {}
    for number, trial in enumerate(done, 1):
        for warning in trial.result.warnings:
            warnings.setdefault(warning.code, in_trial(number, warning))
    return tuple(warnings.values())


def in_trial(number: int, warning: ResultWarning) -> ResultWarning:
    return replace(warning, message=f"In trial {number}: {warning.message}")


def describe_settings(settings: Mapping[str, Any], options: Mapping[str, Option]) -> str:
    return " ".join(f"{key}={spelt(key, value, options)}" for key, value in settings.items())


def _figure_trial(tried: Tried[Any]) -> FigureTrial:
    figures = {figure.quantity.key: figure.value for figure in view_of(tried.result).figures}
    return FigureTrial(**tried.common_fields(), settings=dict(tried.settings), figures=figures)
