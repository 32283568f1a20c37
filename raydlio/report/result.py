"""What a run returns. Its fields, but for the tables, are the keys of `result.json`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from raydlio.metrics.checkpoints import TrainingCheckpointFigures
from raydlio.metrics.diagnosis import Diagnosis
from raydlio.metrics.doubts import Doubt
from raydlio.metrics.evidence import Calibration, Evidence
from raydlio.metrics.figures import Figures
from raydlio.metrics.hosts import HostFacts
from raydlio.plan.rules import Verdict
from raydlio.plan.training import Plan

FORMAT_VERSION = 1
NOT_IN_JSON = {"json": False}

Status = Literal["completed", "failed", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Failure:
    message: str
    hint: str = ""
    ranks: tuple[dict[str, Any], ...] = ()
    """The ranks at fault, each with its host, phase, epoch, step and file."""


class Document:
    """A dataclass whose fields are the keys of a JSON document."""

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = to_plain(self)
        return plain


@dataclass(frozen=True, kw_only=True)
class Record(Document):
    """What every saved job holds, be it one run or a search of many."""

    format_version: int = FORMAT_VERSION
    status: Status
    error: Failure | None
    results_path: str
    """The folder that holds `result.json` or `search.json`."""
    started_at: str
    ended_at: str
    warnings: tuple[Doubt, ...]
    accelerator_type: str | None
    workload: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class BaseResult(Record):
    """What the result of every timed job holds."""

    rules: Verdict
    hosts: tuple[HostFacts, ...]
    versions: dict[str, str]
    environment: dict[str, str]
    """The variables that the ranks were given, with secrets masked."""


@dataclass(frozen=True, kw_only=True)
class Result(BaseResult):
    kind: Literal["training"] = "training"
    data_dir: str
    plan: Plan
    train: Figures
    eval: Figures | None
    checkpoint: TrainingCheckpointFigures | None
    diagnosis: Diagnosis
    retries: int
    """Requests to the storage that had to be repeated while timing."""
    first_step_at: str | None = None
    """The time of day, by the driver's clock, at which the tables' `start_s` is 0."""
    evidence: Evidence | None = None
    """None, like the tables after `steps`, unless a training epoch was finished."""
    calibration: Calibration | None = None
    steps: Any = field(default=None, repr=False, compare=False, metadata=NOT_IN_JSON)
    """A pyarrow Table with a row for each step of each rank. All tables share its clock."""
    reads: Any = field(default=None, repr=False, compare=False, metadata=NOT_IN_JSON)
    """A random sample of the reads (at most 100,000, and 5,000 a rank and epoch), by start:
    rank, lane, start_s, duration_s, bytes, file. A lane's reads never overlap."""
    latencies: Any = field(default=None, repr=False, compare=False, metadata=NOT_IN_JSON)
    """Each host's histogram of all reads, without its empty buckets: host, low_s, high_s, reads.
    All hosts and runs have the same buckets."""
    host_figures: Any = field(default=None, repr=False, compare=False, metadata=NOT_IN_JSON)
    """A row for each host, with the fields of `HostEvidence`, `Latency` and `CpuUse`."""
    timeline: Any = field(default=None, repr=False, compare=False, metadata=NOT_IN_JSON)
    """At most 240 equal intervals, the same for each host: host, start_s, duration_s,
    read_bytes_per_s, cpu_percent, network_in_bytes_per_s, network_out_bytes_per_s,
    memory_available_bytes."""


def to_plain(value: Any) -> Any:
    """Dataclasses and tuples as JSON's objects and lists."""
    if dataclasses.is_dataclass(value):
        fields = (each for each in dataclasses.fields(value) if each.metadata.get("json", True))
        return {each.name: to_plain(getattr(value, each.name)) for each in fields}
    if isinstance(value, dict):
        return {key: to_plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(each) for each in value]
    return value
