"""What `size` returns. The fields are the keys of its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from raydlio.results.base import Document

Basis = Literal["measured", "extrapolated"]
Bound = Literal["", "at most", "at least"]
Range = tuple[float | None, float | None]
"""An end is None where it is open."""

ASSUMPTION = (
    "What is extrapolated assumes linear scaling: each accelerator asks for the same, and each "
    "further system or host adds as much as the first."
)


@dataclass(frozen=True, kw_only=True)
class WorkloadSize:
    name: str
    """Of the suite's part, or else of the result's folder."""
    workload: str
    results_path: str
    required_bytes_per_s: float | None
    """To keep all accelerators always busy, as in a plan. None if unknown, like the next."""
    required_operations_per_s: float | None
    """Reads, opens and requests for an object's size, with samples of the full size."""
    au_bar_percent: float
    measured_bytes_per_s: float | None
    """The rate at which the tested system delivered samples. None if it was not measured."""
    measured_operations_per_s: float | None
    accelerators_fed: float | None
    """By the tested system, at the bar."""
    accelerators_fed_bound: Bound
    bottleneck: str | None
    systems: int | None
    """The required rate over the measured one, rounded up. None if the result gives no size."""
    systems_bound: Bound = ""
    systems_range: Range = (None, None)
    client_hosts: int | None
    client_hosts_bound: Bound = ""
    accelerators_per_host: int | None
    basis: dict[str, Basis]
    """For each figure that is known, under its key."""
    doubts: tuple[str, ...]
    """Why `systems` is None, or cannot be relied on."""


@dataclass(frozen=True, kw_only=True)
class TransferTime:
    bytes: int
    measured_bytes_per_s: float
    one_system_s: float
    duration_s: float
    """On the `systems` of the checkpoint's size."""
    duration_range_s: Range
    bound: Bound


@dataclass(frozen=True, kw_only=True)
class CheckpointSize:
    name: str
    model: str
    results_path: str
    checkpoint_bytes: int
    systems: int
    """How many share the work: as many as training needs, or else 1."""
    save: TransferTime | None
    restart: TransferTime | None
    basis: Basis
    """Whether the times were measured or extrapolated."""
    notes: tuple[str, ...]
    doubts: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Size(Document):
    """From `workload` to `client_hosts_bound`, these are of the workload that needs the most
    systems. They are None if no result is of training."""

    num_accelerators: int
    workload: str | None
    required_bytes_per_s: float | None
    required_operations_per_s: float | None
    measured_bytes_per_s: float | None
    systems: int | None
    systems_bound: Bound
    systems_range: Range
    client_hosts: int | None
    client_hosts_bound: Bound
    confident: bool
    """Whether there is a number of systems, and no doubt about any workload."""
    doubts: tuple[str, ...]
    """Those that concern no single workload, such as a part that failed."""
    workloads: tuple[WorkloadSize, ...]
    checkpoints: tuple[CheckpointSize, ...]
    ceiling_bytes_per_s: float | None
    """The most that one system can read, if `io` found it."""
    assumption: str = ASSUMPTION
    notes: tuple[str, ...]
    """What was left out, and why."""
    text: str = field(default="", repr=False, metadata={"json": False})
