"""A run on the user's loader, cut down to a few seconds that stand for a long epoch."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.kinds.training.busy import TimeSpent
from raydlio.kinds.training.epochs import run_steps
from raydlio.kinds.training.figures import Figures
from raydlio.kinds.training.steps import Epoch
from raydlio.kinds.training.trial import Cursor, excluded_steps, least_steps, steps_for
from raydlio.kinds.training.user_loader import rank as feeding
from raydlio.kinds.training.user_loader.batches import WINDOW_SHARE
from raydlio.kinds.training.user_loader.driver import LoaderTraining, Reads
from raydlio.kinds.training.user_loader.figures import LoaderFigures, OwnReaders
from raydlio.kinds.training.user_loader.sources import LoaderFunction
from raydlio.metrics.progress import Progress
from raydlio.metrics.records import steps_table
from raydlio.units import counted

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.ranks.group import RankGroup

_STEPS_SHARE = 2 / 3  # Of a short epoch. The rest is for the loader's start, and for emptying it.
_MOSTLY = 0.5
_LEAST_ROUND_S = 0.25  # The pauses between rounds count against the loader.


class TooFewBatchesError(UsageError):
    """A rank's share of the data is too small for a trial."""


class LoaderTrial(LoaderTraining):
    is_trial = True

    def __init__(
        self,
        loader: str | LoaderFunction,
        arguments: Mapping[str, Any],
        workload: Workload,
        hosts: Sequence[HostPlan],
        data: Location | None,
        seconds: float,
        cursor: Cursor,
        *,
        probes: bool = True,
    ) -> None:
        if not workload.train.computation_time.mean_s:
            raise UsageError(
                "the trials of a --loader need a --step-time above 0",
                "Give the seconds of one training step.",
            )
        most = workload.train.total_training_steps
        steps = steps_for(workload, seconds) + excluded_steps(workload)
        cut = {"train.total_training_steps": min(steps, most) if most > 0 else steps}
        workload = workload.override({**cut, "train.epochs": 1})
        super().__init__(loader, arguments, workload, hosts, data, probes=probes)
        self._cursor, self._facts = cursor, list[feeding.TrialFacts]()
        self._spare = max(1, self.plan.steps_per_epoch // 4)
        self._length: int | None = None

    def _begin(self, group: RankGroup) -> None:
        """A loader that shuffles by the epoch reads other files in each trial, and so misses the
        storage's own cache as far as the data allows."""
        lengths, steps = self._open(group, self._cursor.epoch), self.plan.steps_per_epoch
        self._cursor.epoch += 1
        self._length = length = min((each for each in lengths if each is not None), default=None)
        if length is not None:
            least = min(steps, least_steps(self.workload))
            self._require_batches(length, min(least, max(steps - 1, self._fewest_steps)))
            steps = min(steps, length - 1, max(least, int(_STEPS_SHARE * length)))
            self._spare = min(self._spare, length - steps)
        self.plan = self._plan(group.hosts, steps)

    def _run_epoch(self, group: RankGroup, epoch: Epoch, label: str) -> list[feeding.EpochUsage]:
        """Every rank takes the same number of batches, since a loader's ranks may wait for each
        other."""
        starting = Progress("starting the loader")
        workers = max(group.all(feeding.start_trial, epoch.steps, stage=starting))
        task = functools.partial(
            feeding.run_trial,
            epoch=replace(epoch, step_block=1),
            untimed_steps=min(self._spare, workers),
        )
        used, _ = run_steps(group, task, epoch.steps, label)
        self._use_up_prefetch(group, math.ceil(WINDOW_SHARE * epoch.steps / 2))
        self._facts = facts = group.all(feeding.end_trial)
        self._length = min((f.length for f in facts if f.length is not None), default=self._length)
        if (steps := min(each.steps for each in facts)) < epoch.steps:
            least = min(least_steps(self.workload), epoch.steps - self._spare)
            if steps < (least := max(least, self._fewest_steps)):
                self._require_batches(self._length or 0, least + (self._length or 0) - steps)
        left_out = 0 if self._length is None else self._length - steps
        self.plan = replace(
            self.plan,
            steps_per_epoch=steps,
            samples_left_out=left_out * self.ranks * self.plan.batch_size,
        )
        return used

    def _use_up_prefetch(self, group: RankGroup, count: int) -> None:
        stage = Progress("using up the loader's prefetch")
        while True:
            began = time.monotonic()
            known, ended = zip(*group.all(feeding.sprint, count, stage=stage), strict=True)
            if all(known) or any(ended):
                return
            count *= 2 if time.monotonic() - began < _LEAST_ROUND_S else 1

    @property
    def _fewest_steps(self) -> int:
        return excluded_steps(self.workload) + 1

    def _require_batches(self, length: int, steps: int) -> None:
        """The loader's start takes at least one."""
        if length <= steps:
            raise TooFewBatchesError(
                f"with {counted(self.ranks, 'accelerator')}, the loader gives a rank only "
                f"{length:,} of the {steps + 1:,} batches that a trial needs",
                "Give it more data or a smaller batch, or use fewer accelerators.",
            )

    def _needs_comparison(self, group: RankGroup) -> bool:
        return not self._judged(group, self._steps(group)).meets_bar

    def _steps(self, group: RankGroup | None) -> pa.Table:
        """Without those that came after a rank's last batch."""
        table = steps_table(group.step_rows if group else [])
        return table.filter(table["step"].to_numpy() <= self.plan.steps_per_epoch)

    def _start_counts(self) -> bool:
        """If the loader read most of its epoch while it started, that was its work."""
        return any(
            each.length is not None
            and not each.is_supply_measured
            and each.start_bytes > _MOSTLY * each.bytes_read
            for each in self._facts
        )

    def _supply_share(self) -> float | None:
        """Of the slowest rank."""
        return min((f.supply_share for f in self._facts if f.supply_share), default=None)

    def _spent(self, steps: pa.Table, train: Figures) -> TimeSpent:
        spent = super()._spent(steps, train)
        start_s = 0.0
        if self._start_counts():  # The steps bear their share of it.
            start_s = max(f.start_s * self.plan.steps_per_epoch / f.batches for f in self._facts)
        supplied_s = spent.compute_s / (self._supply_share() or 1)
        return replace(spent, elapsed_s=max(spent.elapsed_s + start_s, supplied_s))

    def _reads(self) -> Reads:
        return Reads(
            sum(each.batches for each in self._facts),
            sum(each.bytes_read for each in self._facts),
            sum(each.fetched_bytes for each in self._facts),
        )

    def _loader_figures(
        self, train: Figures, steps: pa.Table, own: OwnReaders | None
    ) -> LoaderFigures:
        figures, facts = super()._loader_figures(train, steps, own), self._facts
        share, step_s = self._supply_share(), self.workload.train.computation_time.mean_s
        later_s = step_s * sum(each.later_batches for each in facts)
        return replace(
            figures,
            first_batch_s=sum(each.start_s for each in facts) / self.ranks,
            first_batch_cpu_s=sum(each.start_cpu_s for each in facts) / self.ranks,
            cores_needed=sum(each.later_cpu_s for each in facts) / later_s if later_s else None,
            sustained_percent=share and min(100.0, 100 * share),
            memory_bytes=max(each.memory_bytes for each in facts),
        )
