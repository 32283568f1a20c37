"""What searches and sweeps return. The fields are the keys of `search.json`.

That file lies in the search's own folder, and each trial has an ordinary result folder below it.
A kind may keep its own figures in subclasses of `Trial` and `Search`. The last three classes serve
any kind.
"""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from raydlio.results.base import SEARCH_FILE, Diagnosis, Record
from raydlio.results.trials_table import trials_table
from raydlio.storage.base import join_key

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class Trial:
    passed: bool
    confirming: bool
    """Whether this is the longer run that checks the answer."""
    diagnosis: Diagnosis
    results_path: str
    """The trial's folder. Its last part finds it below a search's folder that has been moved."""

    @property
    def outcome(self) -> str:
        return ("passed" if self.passed else "fell short") + ", confirming" * self.confirming


@dataclass(frozen=True, kw_only=True)
class Search(Record):
    file_name: ClassVar[str] = SEARCH_FILE

    summary: str = ""
    """The answer in one sentence. Empty unless the search completed."""
    trials: tuple[Trial, ...]
    """In the order in which they ran."""

    @property
    def trials_table(self) -> pa.Table:
        """A row for each trial: its number, its swept settings, its figures and its outcome."""
        return trials_table(self.to_dict()["trials"])

    def moved_to(self, folder: str) -> Self:
        trials = tuple(
            replace(trial, results_path=join_key(folder, posixpath.basename(trial.results_path)))
            for trial in self.trials
        )
        return replace(self, results_path=folder, trials=trials)


@dataclass(frozen=True, kw_only=True)
class LimitSearch(Search):
    """What `find-max` returns for any kind. A subclass adds the answer, in the kind's own unit."""

    limited_by: str | None = None
    """`storage`, `clients`, `time`, `unknown`, or a limit of the kind. None unless it completed."""
    confirmed: bool = False
    """Whether a confirming trial passed at the answer."""
    diagnosis: Diagnosis | None = None
    """Of the smallest trial that failed, if any did."""

    @property
    def is_lower_bound(self) -> bool:
        """Nothing shows that the storage ended the search."""
        return self.limited_by not in ("storage", None)

    def summary_without_answer(self) -> str:
        """Where no load held, a short trial may still have passed before a longer one failed."""
        if not any(trial.passed for trial in self.trials):
            return self.summary
        lead = "What passed a short trial fell short in a longer one, so no load is shown to hold"
        return f"{lead}; {self.summary.partition('; ')[2]}"


@dataclass(frozen=True, kw_only=True)
class FigureTrial(Trial):
    settings: dict[str, Any]
    """The settings that differ between the trials, with this one's values."""
    figures: dict[str, float]
    """Under the keys of the CSV. Empty if the storage failed the trial's requests."""


@dataclass(frozen=True, kw_only=True)
class LoadSearch(LimitSearch):
    kind: Literal["find-max-load"] = "find-max-load"
    of: str
    """The kind of the trials."""
    place: str
    setting: str
    """The one that was raised."""
    bar: str
    settings: dict[str, Any]
    """Those of the first trial."""
    trials: tuple[FigureTrial, ...]
    max_load: float | None = None
    """0 if no trial passed. None unless the search completed."""


@dataclass(frozen=True, kw_only=True)
class SettingSweep(Search):
    kind: Literal["setting-sweep"] = "setting-sweep"
    of: str
    """The kind of the trials."""
    place: str
    keys: tuple[str, ...]
    settings: dict[str, Any]
    """Those of the best trial."""
    trials: tuple[FigureTrial, ...]
    best: int | None = None
    """The index of the best trial. None unless the sweep completed, and has a figure to go by."""
    best_flags: str = ""
    """Its swept values, as a command takes them."""
