"""Checkpoints during training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint import rank as tasks
from raydlio.kinds.checkpoint import warnings
from raydlio.kinds.checkpoint.choice import layout_of
from raydlio.kinds.checkpoint.figures import (
    Overlap,
    TrainingCheckpointFigures,
    cost_figures,
    transfer_figures,
)
from raydlio.kinds.checkpoint.folder import CheckpointFolder
from raydlio.kinds.checkpoint.layout import checkpoint_name
from raydlio.kinds.checkpoint.plan import plan_checkpoint, plan_saves
from raydlio.kinds.training.figures import Figures
from raydlio.kinds.training.plan import Plan
from raydlio.metrics.progress import Progress
from raydlio.metrics.transfers import RankTransfer
from raydlio.results.base import ResultWarning
from raydlio.runner.workspace import Workspace

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.ranks.group import RankGroup


class TrainingCheckpoints:
    def __init__(
        self, workload: Workload, ranks: int, location: Location, workspace: Workspace
    ) -> None:
        """Refuses at once what can be refused without a cluster."""
        self._workload, self._background = workload, workload.checkpoint.background
        self._folder = CheckpointFolder(layout_of(workload, ranks), location, workspace)
        self.location = self._folder.location
        self._plan = plan_checkpoint(workload, [HostPlan("", ranks)], self._folder.layout)
        self._steps = 0
        self._names: list[str] = []
        self._records: list[RankTransfer] = []
        self._overlaps: list[Overlap] = []
        self.between_epochs_s = 0.0
        self._last_wait_s: float | None = None

    def set_up(self, group: RankGroup, plan: Plan) -> None:
        self._steps = plan.steps_per_epoch
        self._plan = plan_checkpoint(self._workload, group.hosts, self._folder.layout)
        for epoch in range(1, plan.epochs + 1):
            steps, last = plan_saves(self._workload, epoch, self._steps)
            self._names += [checkpoint_name(epoch, step) for step in ([last] if last else steps)]
        if self._names:
            self._folder.open(group, self._plan, writing=True, loading=False)
            self._folder.prepare_saves(group, self._plan, self._names)
            group.all(tasks.join_training, self._background)

    def steps(self, epoch: int) -> range:
        return plan_saves(self._workload, epoch, self._steps)[0]

    def after_epoch(self, group: RankGroup, epoch: int) -> None:
        if not self._names:
            return
        step = plan_saves(self._workload, epoch, self._steps)[1]
        stage = Progress(f"checkpoint after epoch {epoch}") if step else None
        self._take(group.all(tasks.after_epoch, epoch, step, stage=stage))

    def after_last_epoch(self, group: RankGroup) -> None:
        if self._names and self._background:
            waiting = Progress("waiting for the last checkpoint")
            self._last_wait_s = self._take(group.all(tasks.finish, stage=waiting))

    def check_saves(self, group: RankGroup) -> None:
        self._folder.check_saves(group)

    def figures(self, steps: pa.Table, train: Figures) -> TrainingCheckpointFigures:
        cost: dict[str, Any] = {}
        if train.au_percent is not None:
            overlaps = self._overlaps if self._background else None
            cost = cost_figures(steps, train.au_percent, self.between_epochs_s, overlaps)
        return TrainingCheckpointFigures(
            bytes=self._plan.checkpoint_bytes,
            scale=self._plan.scale,
            checkpoint_folder=self.location,
            background=self._background,
            copy_bytes=self._plan.copy_bytes,
            copy_bytes_per_s=self._plan.copy_bytes_per_s,
            last_wait_s=self._last_wait_s,
            **transfer_figures(self._records, completed=train.au_percent is not None),
            **cost,
        )

    def warnings(self) -> list[ResultWarning]:
        if not self._names:
            return [warnings.NO_CHECKPOINT]
        return [*warnings.of_plan(self._plan), *self._folder.save_warnings(self._plan)]

    def _take(self, saved: Sequence[tasks.FinishedSaves]) -> float:
        """Keep what the ranks handed over, and return how long they paused for it."""
        self._records += [record for each in saved for record in each.records]
        # A step is as slow as its slowest rank, so a save counts until the last rank ends it.
        for parts in zip(*(each.overlaps for each in saved), strict=True):
            self._overlaps.append(max(parts, key=lambda overlap: overlap.until))
        pause_s = max(each.pause_s for each in saved)
        self.between_epochs_s += pause_s
        return pause_s
