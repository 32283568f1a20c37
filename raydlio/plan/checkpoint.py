"""Which bytes each rank saves in a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

from raydlio.config.workload import Workload
from raydlio.plan.hosts import HostPlan


@dataclass(frozen=True, kw_only=True)
class CheckpointPlan:
    ranks: int
    hosts: tuple[HostPlan, ...]
    checkpoint_bytes: int


def full_ranks(workload: Workload) -> int | None:
    raise NotImplementedError


def plan_checkpoint(workload: Workload, hosts: Sequence[HostPlan]) -> CheckpointPlan:
    raise NotImplementedError
