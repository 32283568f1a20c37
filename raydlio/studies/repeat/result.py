"""What `repeat` returns. Each run has an ordinary result folder below its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, Self

from raydlio.results.base import Record, Status, below
from raydlio.results.summary import Summary


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str = ""
    """Of the suite's part that it belongs to."""
    kind: str
    status: Status
    results_path: str


@dataclass(frozen=True, kw_only=True)
class Runs(Record):
    runs: tuple[Run, ...]

    def moved_to(self, folder: str) -> Self:
        runs = (
            replace(run, results_path=below(folder, run.results_path, self) or "")
            for run in self.runs
        )
        return replace(self, results_path=folder, runs=tuple(runs))


@dataclass(frozen=True, kw_only=True)
class Repeated(Runs):
    kind: Literal["repeat"] = "repeat"
    place: str
    """The storage that was measured."""
    summary: Summary | None
    """Each figure's values, mean and interval. None if no run began."""
