"""What `find-max` and `--sweep` return. The fields are the keys of `search.json`.

That file lies in the search's own folder, and each trial has an ordinary result folder below it.
"""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from raydlio.kinds.training.plan import FIRST_METHOD
from raydlio.results.base import SEARCH_FILE, Diagnosis, Record
from raydlio.storage.base import join_key

ACCELERATORS = "num_accelerators"
"""The one key of a sweep that is not the workload's."""

Limit = Literal["storage", "clients", "dataset", "max_accelerators", "time", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Trial:
    accelerators: int
    settings: dict[str, Any]
    """The swept keys with this trial's values. Empty for `find-max`."""
    au_percent: float | None
    """None, like the other figures, if the storage failed the trial's requests."""
    sustained_percent: float | None
    """See `Evidence.sustained_percent`."""
    passed: bool
    """Whether both of those meet the bar, with no credit for sleeping too long."""
    confirming: bool
    """Whether this is the longer run that checks the answer."""
    samples_per_s: float | None
    bytes_per_s: float | None
    """DLIO's figure."""
    diagnosis: Diagnosis
    results_path: str
    """The trial's folder. Its last part finds it below a search's folder that has been moved."""
    read_bytes_per_s: float | None = None

    @property
    def busy_percent(self) -> float | None:
        """The AU, with no credit for what was read ahead before a short trial's first step."""
        return self.au_percent and min(self.au_percent, self.sustained_percent or 100)


@dataclass(frozen=True, kw_only=True)
class Search(Record):
    file_name: ClassVar[str] = SEARCH_FILE

    accelerator_type: str | None
    workload: dict[str, Any]
    data_dir: str
    au_bar_percent: float
    summary: str
    """The answer in one sentence. Empty unless the search completed."""
    trials: tuple[Trial, ...]
    """In the order in which they ran."""
    method: str = FIRST_METHOD
    """How the trials were measured."""

    def moved_to(self, folder: str) -> Self:
        trials = tuple(
            replace(trial, results_path=join_key(folder, posixpath.basename(trial.results_path)))
            for trial in self.trials
        )
        return replace(self, results_path=folder, trials=trials)


@dataclass(frozen=True, kw_only=True)
class MaxSearch(Search):
    kind: Literal["find-max"] = "find-max"
    max_accelerators: int | None
    """0 if even one is too many. None unless the search completed, like `limited_by`."""
    limited_by: Limit | None
    confirmed: bool
    """Whether a longer run at `max_accelerators` passed."""
    diagnosis: Diagnosis | None
    """Of the smallest trial that failed, if any did."""

    @property
    def is_lower_bound(self) -> bool:
        """Nothing shows that the storage ended the search."""
        return self.limited_by not in ("storage", None)


@dataclass(frozen=True, kw_only=True)
class Sweep(Search):
    kind: Literal["sweep"] = "sweep"
    keys: tuple[str, ...]
    best: int | None
    """The index of the best trial. None unless the sweep completed."""
