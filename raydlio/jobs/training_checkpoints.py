"""Checkpoints during training."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raydlio.config.workload import Workload
from raydlio.jobs.recording import Folder
from raydlio.metrics.checkpoints import TrainingCheckpointFigures
from raydlio.metrics.doubts import Doubt
from raydlio.metrics.figures import Figures
from raydlio.plan.training import Plan

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.crew import Crew


class TrainingCheckpoints:
    def __init__(self, workload: Workload, ranks: int, folder: Folder | None) -> None:
        raise NotImplementedError

    def set_up(self, crew: Crew, plan: Plan) -> None:
        raise NotImplementedError

    def steps(self, epoch: int) -> range:
        raise NotImplementedError

    def after_epoch(self, crew: Crew, epoch: int) -> None:
        raise NotImplementedError

    def figures(self, steps: pa.Table, train: Figures) -> TrainingCheckpointFigures:
        raise NotImplementedError

    def doubts(self) -> list[Doubt]:
        raise NotImplementedError
