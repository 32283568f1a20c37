"""What `suite` returns. Each run has an ordinary result folder below the suite's own."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from raydlio.metrics.hosts import HostFacts, StorageFacts
from raydlio.results.summary import Summary
from raydlio.studies.repeat import Runs
from raydlio.studies.suite.plan import SuitePlan


@dataclass(frozen=True, kw_only=True)
class Suite(Runs):
    kind: Literal["suite"] = "suite"
    data_dir: str
    work_dir: str
    """The suite's own subfolder of `data_dir`. Empty if every part only read the user's data."""
    made_folders: tuple[str, ...]
    """The folders above `work_dir` that were not there before, the deepest first."""
    part_settings: dict[str, str] = field(default_factory=dict)
    """A digest of all that decides each part's figures. `--resume` keeps a part if it is equal."""
    plan: SuitePlan
    parts: tuple[Summary, ...]
    """One for each part of the plan, in its order."""
    hosts: tuple[HostFacts, ...]
    storage: tuple[StorageFacts, ...]
    elapsed_s: float
    peak_bytes: int
    """The most data that it had on the storage at one time."""
