"""One epoch, from the driver's side."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from raydlio.config.workload import Workload
from raydlio.metrics.figures import Figures, phase_figures
from raydlio.metrics.progress import Progress
from raydlio.metrics.records import EpochTally, Phase, steps_table
from raydlio.plan.shards import Shard
from raydlio.plan.training import au_bar_percent, metric_window
from raydlio.rank import training as tasks

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.crew import Crew


def run_epoch(
    crew: Crew,
    epoch: tasks.Epoch,
    shard: Callable[[int], Shard],
    label: str,
    before_timing: Callable[[], None] = lambda: None,
) -> tuple[list[EpochTally], pa.Table]:
    """The ranks' tallies, and this epoch's steps."""
    preparing = Progress(f"{label}: preparing", unit="files evicted")
    crew.all(tasks.prepare_epoch, epoch, own=lambda rank: [shard(rank)], stage=preparing)
    before_timing()
    before = [len(rows) for rows in crew.step_rows]
    stage = Progress(label, total=epoch.steps, unit="steps")
    tallies = crew.all(tasks.run_epoch, stage=stage, in_step=True)
    crew.collect()
    rows = [rows[start:] for rows, start in zip(crew.step_rows, before, strict=True)]
    return tallies, steps_table(rows)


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
