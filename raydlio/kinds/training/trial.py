"""A training run cut down to a few seconds, as `find-max` and `--sweep` make them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location
from raydlio.config.value_types import LARGEST
from raydlio.config.workload import Workload
from raydlio.dataset.shards import Files, Shard
from raydlio.kinds.training.dealing import deal
from raydlio.kinds.training.driver import Training
from raydlio.kinds.training.plan import Plan

_MIN_STEPS = 12
_LEAST_MEASURED_STEPS = 4
_TRAINING_ONLY = {"workflow.evaluation": False, "workflow.checkpoint": False}


@dataclass
class Cursor:
    """Shared by the trials of one search."""

    position: int = 0
    """The first sample, in one order of the dataset, that no trial has read yet."""
    epoch: int = 0
    """For a user's loader, the first that no trial has asked it for."""


def excluded_steps(workload: Workload) -> int:
    return workload.output.metric.exclude_start_steps + workload.output.metric.exclude_end_steps


def least_steps(workload: Workload) -> int:
    """The shortest epoch that is worth judging."""
    return excluded_steps(workload) + _LEAST_MEASURED_STEPS


def steps_for(workload: Workload, seconds: float) -> int:
    """The measured steps of a trial. The workload must have some compute time."""
    step_s = workload.train.computation_time.mean_s
    return max(_MIN_STEPS, math.ceil(min(seconds / step_s, LARGEST // 4)))


class TrialRun(Training):
    """The workload's training, cut down to about `seconds` of compute and never made longer."""

    is_trial = True

    def __init__(
        self,
        workload: Workload,
        hosts: Sequence[HostPlan],
        data: Location,
        seconds: float,
        cursor: Cursor,
        host_memory_gib: float | None = None,
        *,
        calibrates: bool = False,
        probes: bool = True,
    ) -> None:
        self._most_steps = workload.train.total_training_steps
        self._whole = workload.override({**_TRAINING_ONLY, "train.total_training_steps": -1})
        self._seconds, self._cursor = seconds, cursor
        super().__init__(
            self._whole, hosts, data, host_memory_gib, calibrates=calibrates, probes=probes
        )

    def _plan(
        self, hosts: Sequence[HostPlan], real_memory_bytes: int | None = None, **samples: int | None
    ) -> Plan:
        self.workload = whole = self._whole
        plan = super()._plan(hosts, real_memory_bytes, **samples)
        wanted = steps = plan.steps_per_epoch
        if whole.train.computation_time.mean_s:
            wanted = steps_for(whole, self._seconds)
            # Readers that are far ahead take a while to settle.
            ahead = plan.reading.read_ahead_samples // plan.batch_size
            wanted = max(wanted, 2 * min(ahead, wanted)) + excluded_steps(whole)
        steps = min(steps, wanted, self._most_steps if self._most_steps > 0 else steps)
        epochs = min(plan.epochs, round(wanted / steps))
        self.workload = whole.override(
            {"train.total_training_steps": steps, "train.epochs": epochs}
        )
        return super()._plan(hosts, real_memory_bytes, **samples)

    def _deal(self, files: Files, samples_per_rank: int, epoch: int) -> Callable[[int], Shard]:
        """Eviction clears only the clients' cache. To miss the storage's own as well, go on from
        where the last trial stopped, and start again only at the dataset's end."""
        first = -(-self._cursor.position // samples_per_rank)
        if (first + self.ranks) * samples_per_rank > files.samples:
            first = 0
        self._cursor.position = (first + self.ranks) * samples_per_rank
        shard = deal(self.workload, files, samples_per_rank, 1)
        return lambda rank: shard(first + rank)
