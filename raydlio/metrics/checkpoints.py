"""The figures of checkpointing."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TrainingCheckpointFigures:
    bytes: int
