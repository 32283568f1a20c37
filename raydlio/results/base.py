"""What all results share. A result's fields, except its tables, are the keys of its JSON file."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar, Literal, Self, TypedDict, TypeVar

from raydlio.metrics.hosts import HostFacts, StorageFacts
from raydlio.results.incidents import FailedRequests, Outage, Slowdown
from raydlio.results.rules import RulesVerdict

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
SEARCH_FILE = "search.json"
Status = Literal["completed", "failed", "interrupted"]


@dataclass(frozen=True)
class ResultWarning:
    """A reason not to take a figure at face value. The code is stable across releases."""

    code: str
    message: str
    flatters: bool = False
    """Whether it makes the storage look better than it is. A page then marks its figures."""


@dataclass(frozen=True)
class Diagnosis:
    bottleneck: str
    """Such as none, storage_bandwidth, storage_latency, straggler, client_cpu or unknown."""
    evidence: tuple[str, ...]
    summary: str = ""
    """The finding, in one sentence."""
    next_step: str = ""
    """What to try next."""
    host: str | None = None
    """The host at fault, where there is one."""
    also: tuple[str, ...] = ()
    """Further bottlenecks, each of which would hold the run back by itself."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Where `next_step` is a setting: its keywords for the kind's Python function."""

    @property
    def blames_storage(self) -> bool:
        return self.bottleneck.startswith("storage_")


@dataclass(frozen=True, kw_only=True)
class Failure:
    message: str
    hint: str = ""
    ranks: tuple[dict[str, Any], ...] = ()
    """The ranks at fault, each with its host, phase, epoch, step and file."""
    stacks: str = ""
    """Of the threads of ranks that stalled."""


class Document:
    """A dataclass whose fields are the keys of a JSON document."""

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = to_plain(self)
        return plain


class Outcome(Document):
    """A result of any kind, raydlio's or another tool's. These are the fields that all have."""

    kind: str
    status: Status
    error: Failure | None
    results_path: str
    started_at: str
    warnings: tuple[ResultWarning, ...]

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Notebooks and IPython call this to show a result."""
        bundle: dict[str, str] = import_module("raydlio.output.notebook").mime_bundle(self)
        return bundle


@dataclass(frozen=True, kw_only=True)
class Record(Outcome):
    """What raydlio saves of every job, be it one run or a search of many."""

    file_name: ClassVar[str] = RESULT_FILE

    format_version: int = FORMAT_VERSION
    status: Status
    error: Failure | None
    results_path: str
    """The folder that holds `result.json` or `search.json`."""
    started_at: str
    ended_at: str
    warnings: tuple[ResultWarning, ...] = ()
    label: str | None = None
    """The user's name for the system under test."""
    meta: dict[str, str] = field(default_factory=dict)
    """The user's description of it."""
    command: str = ""
    """The shell command that repeats it, or the study that it is part of. Empty if none can."""

    def with_steps(self, steps: Any) -> Self:
        """An unfinished result, brought up to date with the step records that were found."""
        return self

    def moved_to(self, folder: str) -> Self:
        """The same result, as found in another folder than the one it was saved in."""
        return dataclasses.replace(self, results_path=folder)


RecordT = TypeVar("RecordT", bound=Record)


@dataclass(frozen=True, kw_only=True)
class RunResult(Record):
    """The base class of every kind's result."""

    hosts: tuple[HostFacts, ...]
    versions: dict[str, str]
    environment: dict[str, str]
    """The variables that the ranks were given, with secrets masked."""
    diagnosis: Diagnosis | None = None
    storage: tuple[StorageFacts, ...] = ()
    timed_from: str | None = None
    """When the timing began, by the driver's clock."""
    outages: tuple[Outage, ...] = ()
    slowdowns: tuple[Slowdown, ...] = ()
    failed_requests: FailedRequests | None = None


@dataclass(frozen=True, kw_only=True)
class WorkloadResult(RunResult):
    """The result of a kind that runs a DLIO workload."""

    accelerator_type: str | None
    workload: dict[str, Any]
    rules: RulesVerdict


class RecordFields(TypedDict):
    """The fields of a `Record` that follow from how and when the job ended."""

    status: Status
    error: Failure | None
    results_path: str
    started_at: str
    ended_at: str
    label: str | None
    meta: dict[str, str]
    command: str


class Common(RecordFields):
    """The fields of a `RunResult` that the runner fills in."""

    hosts: tuple[HostFacts, ...]
    versions: dict[str, str]
    environment: dict[str, str]


def table_field(columns: str = "") -> Any:
    """Declares a pyarrow Table, which is saved beside the JSON file as `<field>.parquet`.

    A file that lacks one of `columns` (separated by spaces) is refused as damaged.
    """
    metadata = {"json": False, "columns": columns.split()}
    return field(default=None, repr=False, compare=False, metadata=metadata)


def without_tables(result: RecordT) -> RecordT:
    tables: Any = {f.name: None for f in dataclasses.fields(result) if "columns" in f.metadata}
    return dataclasses.replace(result, **tables)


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


def below(folder: str, part: str | None, owner: Record) -> str | None:
    """The path of a part of a result, once that result has moved to `folder`."""
    inside = part and part.startswith(f"{owner.results_path}/")
    return folder + part[len(owner.results_path) :] if part and inside else part
