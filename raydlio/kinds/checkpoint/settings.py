"""The settings of `checkpoint`."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import PathLike
from raydlio.config.settings import option
from raydlio.config.value_types import HowMany, Range
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import WorkloadSettings
from raydlio.kinds.checkpoint.plan import full_ranks
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.settings import RunSettings, probe_option

_WRITES, _READS = "checkpoint.num_checkpoints_write", "checkpoint.num_checkpoints_read"

Transfers = Annotated[int, Range(ge=-1, le=10**9)]
"""As in DLIO, -1 means none."""


class CheckpointSettings(WorkloadSettings, RunSettings, group="checkpoints"):
    num_processes: HowMany | None = option(
        "ranks (default: the full job's)", default=None, flags="--* -np"
    )
    checkpoint_folder: PathLike | None = option(
        "a folder, s3://bucket/prefix or null:// (default: the workload's)",
        default=None,
        flags="--* -cf",
        metavar="D",
    )
    num_checkpoints_write: Transfers | None = option(
        "saves; 0 only loads those of an earlier run", default=None, flags="--* -ncw", key=_WRITES
    )
    num_checkpoints_read: Transfers | None = option(
        "loads; 0 only saves", default=None, flags="--* -ncr", key=_READS
    )
    subset: bool = option(
        "act as the first ranks of the full job (the default with fewer ranks than it has)",
        default=False,
        key="checkpoint.mode=subset",
    )
    probe: bool = probe_option()

    @cached_property
    def chosen(self) -> Workload:
        workload = super().chosen
        writes, reads = (
            workload.checkpoint.num_checkpoints_write,
            workload.checkpoint.num_checkpoints_read,
        )
        # Whoever asks only for fewer saves does not mean to load more than there are.
        only_writes = _WRITES in workload.overrides and _READS not in workload.overrides
        return (
            workload.override({_READS: writes}) if only_writes and 0 < writes < reads else workload
        )

    def planned_hosts(self) -> tuple[HostPlan, ...]:
        default = full_ranks(self.required_workload())
        return planned_hosts(self, self.ranks(self.num_processes, "--num-processes", default))
