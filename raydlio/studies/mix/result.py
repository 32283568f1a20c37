"""What `mix` returns. Each job's runs have ordinary result folders below the mix's own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from raydlio.results.base import Record, below, table_field
from raydlio.results.incidents import Outage, Slowdown


@dataclass(frozen=True, kw_only=True)
class MixedJob:
    name: str
    kind: str
    start_s: float
    alone: dict[str, float]
    """Its figures by itself. Empty if that run did not complete, like `together`."""
    together: dict[str, float]
    """The same figures, over only the time in which another job ran too."""
    lost_percent: dict[str, float]
    """By how much each figure was worse together."""
    overlap_s: float
    alone_path: str | None
    together_path: str | None
    shown: dict[str, tuple[str, str, str]]
    """Each figure's label, and its two values as text."""


@dataclass(frozen=True, kw_only=True)
class Mix(Record):
    kind: Literal["mix"] = "mix"
    file: str
    jobs: tuple[MixedJob, ...]
    timed_from: str | None = None
    """When the jobs began together, by the driver's clock."""
    outages: tuple[Outage, ...] = ()
    slowdowns: tuple[Slowdown, ...] = ()
    """Those of every job, while they ran together."""
    timeline: Any = table_field("job figure label unit start_s duration_s value")
    """Each job's figures while all ran together, in equal intervals since the mix's start."""

    def moved_to(self, folder: str) -> Self:
        jobs = tuple(
            replace(
                job,
                alone_path=below(folder, job.alone_path, self),
                together_path=below(folder, job.together_path, self),
            )
            for job in self.jobs
        )
        return replace(self, results_path=folder, jobs=jobs)
