"""`--calibrate`: the same ranks and steps, briefly, on null://."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from raydlio.config.locations import NULL
from raydlio.config.workload import Workload
from raydlio.dataset.names import Names
from raydlio.dataset.shards import PatternFiles
from raydlio.kinds.training import rank as tasks
from raydlio.kinds.training.diagnosis.evidence import Calibration
from raydlio.kinds.training.epochs import figures_of, prepare_epoch, run_epoch
from raydlio.kinds.training.plan import Plan, metric_window
from raydlio.storage.base import StorageOptions

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_SECONDS = 3.0
_MIN_STEPS = 5
_LABEL = "calibrating on null://"


def calibrate(group: RankGroup, workload: Workload, plan: Plan) -> Calibration:
    """Leaves the group's step records as it found them."""
    step_s = max(workload.train.computation_time.mean_s, 1e-4)
    excluded = plan.steps_per_epoch - len(metric_window(workload, plan.steps_per_epoch))
    steps = min(plan.steps_per_epoch, excluded + max(_MIN_STEPS, math.ceil(_SECONDS / step_s)))
    epoch = tasks.Epoch(
        phase="train", number=1, steps=steps, batch_size=plan.batch_size, reading=plan.reading
    )
    # A user's own files may hold more samples than the workload says.
    samples = plan.steps_per_epoch * plan.batch_size * plan.ranks + plan.samples_left_out
    names = Names.of(workload, "train")
    files = PatternFiles(names, names.count, math.ceil(samples / names.count))
    kept = [len(rows) for rows in group.step_rows]
    try:
        group.all(tasks.set_up, workload, NULL, StorageOptions())
        shard = files.deal(steps * plan.batch_size, None)
        prepare_epoch(group, epoch, shard, _LABEL)
        _, table = run_epoch(group, steps, _LABEL)
    finally:
        for rows, length in zip(group.step_rows, kept, strict=True):
            del rows[length:]
    figures = figures_of(workload, table, "train", group.ranks, steps, completed=True)
    return Calibration(
        au_percent=figures.au_percent or 0.0,
        samples_per_s=figures.samples_per_s or 0.0,
        steps=steps,
    )
