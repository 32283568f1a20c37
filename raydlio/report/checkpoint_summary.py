"""What is printed of checkpointing."""

from raydlio.config.workload import Workload
from raydlio.metrics.checkpoints import TrainingCheckpointFigures
from raydlio.plan.checkpoint import CheckpointPlan


def training_rows(figures: TrainingCheckpointFigures) -> list[tuple[str, str]]:
    raise NotImplementedError


def checkpoint_plan_summary(workload: Workload, plan: CheckpointPlan) -> str:
    raise NotImplementedError
