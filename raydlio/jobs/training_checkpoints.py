"""Checkpoints during training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raydlio.config.workload import Workload
from raydlio.jobs.checkpoint_folder import CheckpointFolder
from raydlio.jobs.recording import Folder
from raydlio.metrics import checkpoint_doubts
from raydlio.metrics.checkpoints import (
    Overlap,
    RankTransfer,
    TrainingCheckpointFigures,
    cost_figures,
    transfer_figures,
)
from raydlio.metrics.doubts import Doubt
from raydlio.metrics.figures import Figures
from raydlio.metrics.progress import Progress
from raydlio.plan.checkpoint import checkpoint_name, plan_checkpoint, plan_saves
from raydlio.plan.hosts import HostPlan
from raydlio.plan.training import Plan
from raydlio.rank import checkpoint_saving as tasks

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.crew import Crew


class TrainingCheckpoints:
    def __init__(self, workload: Workload, ranks: int, folder: Folder | None) -> None:
        """Refuses at once what can be refused without a cluster."""
        self._workload, self._background = workload, workload.checkpoint.background
        self._folder = CheckpointFolder(workload, ranks, folder)
        self.location = self._folder.location
        self._plan = plan_checkpoint(workload, [HostPlan("", ranks)])
        self._steps = self._epochs = 0
        self._names: list[str] = []
        self._records: list[RankTransfer] = []
        self._overlaps: list[Overlap] = []
        self._epoch_pause_s = 0.0
        self._last_wait_s: float | None = None

    def set_up(self, crew: Crew, plan: Plan) -> None:
        self._steps, self._epochs = plan.steps_per_epoch, plan.epochs
        self._plan = plan_checkpoint(self._workload, crew.hosts)
        for epoch in range(1, plan.epochs + 1):
            steps, last = plan_saves(self._workload, epoch, self._steps)
            self._names += [checkpoint_name(epoch, step) for step in ([last] if last else steps)]
        if self._names:
            self._folder.open(crew, self._plan, writing=True, loading=False)
            self._folder.prepare_saves(crew, self._plan, self._names)
            crew.all(tasks.join_training, self._background)

    def steps(self, epoch: int) -> range:
        return plan_saves(self._workload, epoch, self._steps)[0]

    def after_epoch(self, crew: Crew, epoch: int) -> None:
        if not self._names:
            return
        step = plan_saves(self._workload, epoch, self._steps)[1]
        stage = Progress(f"checkpoint after epoch {epoch}") if step else None
        self._take(crew.all(tasks.after_epoch, epoch, step, stage=stage))
        if self._background and epoch == self._epochs:
            waiting = Progress("waiting for the last checkpoint")
            self._last_wait_s = self._take(crew.all(tasks.finish, stage=waiting))

    def figures(self, steps: pa.Table, train: Figures) -> TrainingCheckpointFigures:
        cost: dict[str, Any] = {}
        if train.au_percent is not None:
            overlaps = self._overlaps if self._background else None
            cost = cost_figures(steps, train.au_percent, self._epoch_pause_s, overlaps)
        return TrainingCheckpointFigures(
            bytes=self._plan.checkpoint_bytes,
            scale=self._plan.scale,
            checkpoint_folder=self.location,
            background=self._background,
            last_wait_s=self._last_wait_s,
            **transfer_figures(self._records, completed=train.au_percent is not None),
            **cost,
        )

    def doubts(self) -> list[Doubt]:
        if not self._names:
            return [checkpoint_doubts.NO_CHECKPOINT]
        return [*checkpoint_doubts.of_plan(self._plan), *self._folder.save_doubts(self._plan)]

    def _take(self, saved: Sequence[tasks.Saved]) -> float:
        """Keep what the ranks handed over, and return how long they paused for it."""
        self._records += [record for each in saved for record in each.records]
        # A step is as slow as its slowest rank, so a save counts until the last rank ends it.
        for parts in zip(*(each.overlaps for each in saved), strict=True):
            self._overlaps.append(max(parts, key=lambda overlap: overlap.until))
        pause_s = max(each.pause_s for each in saved)
        self._epoch_pause_s += pause_s
        return pause_s
