"""One epoch, from the driver's side."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from raydlio.config.workload import Workload
from raydlio.dataset.shards import Shard
from raydlio.kinds.training import rank as tasks
from raydlio.kinds.training.figures import Figures, phase_figures
from raydlio.kinds.training.plan import au_bar_percent, metric_window
from raydlio.metrics.progress import Progress
from raydlio.metrics.records import EpochCounters, Phase, steps_table

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.ranks.group import RankGroup

Value = TypeVar("Value")


def prepare_epoch(
    group: RankGroup, epoch: tasks.Epoch, shard: Callable[[int], Shard], label: str
) -> None:
    preparing = Progress(f"{label}: preparing")
    group.all(tasks.prepare_epoch, epoch, per_rank_args=lambda rank: [shard(rank)], stage=preparing)


def run_epoch(group: RankGroup, steps: int, label: str) -> tuple[list[EpochCounters], pa.Table]:
    """Run the epoch that was prepared. Returns the ranks' counters, and its step records."""
    return run_steps(group, tasks.run_epoch, steps, label)


def run_steps(
    group: RankGroup, task: Callable[..., Value], steps: int, label: str
) -> tuple[list[Value], pa.Table]:
    before = [len(rows) for rows in group.step_rows]
    stage = Progress(label, total=steps, unit="steps")
    counters = group.all(task, stage=stage, in_step=True)
    group.collect()
    return counters, steps_table(group.step_rows, since=before)


def figures_of(
    workload: Workload, table: pa.Table, phase: Phase, ranks: int, steps: int, *, completed: bool
) -> Figures:
    return phase_figures(
        table,
        phase,
        ranks=ranks,
        steps_per_epoch=steps,
        window=metric_window(workload, steps),
        sample_bytes=workload.dataset.sample_bytes,
        au_bar_percent=au_bar_percent(workload),
        completed=completed,
    )
