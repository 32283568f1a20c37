"""What `find-max` and `--sweep` return for training. The fields are the keys of `search.json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from raydlio.kinds.training.plan import FIRST_METHOD
from raydlio.results.search import LimitSearch, Search, Trial

Limit = Literal["storage", "clients", "loader", "dataset", "max_accelerators", "time", "unknown"]


@dataclass(frozen=True, kw_only=True)
class TrainingTrial(Trial):
    """It passes if both AU and `busy_percent` meet the bar. Sleeping too long earns nothing."""

    accelerators: int
    settings: dict[str, Any]
    """The swept keys with this trial's values. Empty for `find-max`."""
    au_percent: float | None
    """None, like the other figures, if the storage failed the trial's requests."""
    sustained_percent: float | None
    """As in the result's `evidence` or `loader`. It is not shown."""
    samples_per_s: float | None
    bytes_per_s: float | None
    """DLIO's figure."""
    read_bytes_per_s: float | None = None
    busy_percent: float | None = None
    """None in a search by a release before 0.3."""


@dataclass(frozen=True, kw_only=True)
class TrainingSearch(Search):
    accelerator_type: str | None
    workload: dict[str, Any]
    data_dir: str
    au_bar_percent: float
    trials: tuple[TrainingTrial, ...]
    method: str = FIRST_METHOD
    """How the trials were measured."""
    loader: str | None = None
    """The user's own, if the trials ran on one."""
    loader_arguments: dict[str, Any] = field(default_factory=dict)
    """With secrets masked."""


@dataclass(frozen=True, kw_only=True)
class MaxSearch(TrainingSearch, LimitSearch):
    kind: Literal["find-max"] = "find-max"
    trials: tuple[TrainingTrial, ...]
    max_accelerators: int | None = None
    """0 if even one is too many. None unless the search completed."""
    accelerators_fed: float | None = None
    """The same, except that in place of 0 it is the share of its need that one accelerator got.
    None in the searches of earlier releases."""
    limited_by: Limit | None = None


@dataclass(frozen=True, kw_only=True)
class Sweep(TrainingSearch):
    kind: Literal["sweep"] = "sweep"
    keys: tuple[str, ...]
    best: int | None = None
    """The index of the cheapest trial that met the bar, or of the fastest if none did. None unless
    the sweep completed."""
    best_flags: str = ""
    """Its swept values, as a command takes them."""
