"""Gathers a training run's evidence, and runs the probe and the calibration after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from raydlio.analysis.case import Advice, Case, Depth
from raydlio.analysis.clients import cpu_shortage
from raydlio.analysis.incidents import find_incidents
from raydlio.analysis.judge import INCOMPLETE
from raydlio.analysis.probing import FACTOR, MOST_IN_FLIGHT
from raydlio.config.workload import Workload
from raydlio.dataset.shards import Files
from raydlio.errors import ConfigError
from raydlio.kinds.checkpoint.figures import TrainingCheckpointFigures
from raydlio.kinds.training.busy import TimeSpent
from raydlio.kinds.training.diagnosis import warnings
from raydlio.kinds.training.diagnosis.calibration import calibrate
from raydlio.kinds.training.diagnosis.causes import TrainingCase, diagnose, settled
from raydlio.kinds.training.diagnosis.evidence import Calibration
from raydlio.kinds.training.diagnosis.losses import idle_time
from raydlio.kinds.training.diagnosis.outliers import find_outliers, tail_of
from raydlio.kinds.training.diagnosis.probe_target import aim_at_shard
from raydlio.kinds.training.diagnosis.totals import RunTotals
from raydlio.kinds.training.figures import Figures
from raydlio.kinds.training.plan import Plan, metric_window, shuffle_seed, step_block
from raydlio.kinds.training.read_plan import replan
from raydlio.metrics.operations import OperationRecord
from raydlio.metrics.probe import Probe
from raydlio.results.base import ResultWarning
from raydlio.runner.probe import PROBING, Checks
from raydlio.units import format_share

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.ranks.group import RankGroup


class PostRunChecks:
    def __init__(
        self,
        workload: Workload,
        plan: Plan,
        is_trial: bool,
        fits: Callable[[dict[str, int]], bool] = lambda keys: True,
    ) -> None:
        """`fits` tells whether the hosts' memory holds the reads that these keys would give."""
        self._fits = fits
        self._workload, self._plan, self._is_trial = workload, plan, is_trial
        self.totals = RunTotals(plan.hosts)
        self._checks = Checks()
        self._probe: Probe | None = None
        self._calibration: Calibration | None = None

    def calibrate(self, group: RankGroup) -> None:
        check = partial(calibrate, group, self._workload, self._plan)
        self._calibration = self._checks.run("calibration", check)

    def probe(self, group: RankGroup, case: TrainingCase, files: Files) -> None:
        def aim(group: RankGroup, reads: Case) -> None:
            workload, reading = self._workload, self._plan.reading
            seed = shuffle_seed(workload, len(case.train.epochs) + 1)
            shard, dataset = files.deal(files.samples // group.ranks, seed), workload.dataset
            has_records = dataset.format == "tfrecord" and dataset.compression == "none"
            can_cut = has_records or reading.fetching in ("samples", "row-groups", "mapped")
            parts = (1 + FACTOR + FACTOR**2) * reading.reads_in_flight if can_cut else 1
            group.all(aim_at_shard, parts, per_rank_args=lambda r: [shard(r)], stage=PROBING)

        if not settled(case):
            self._probe = self._checks.probe(group, case.reads, aim)

    def findings(self, steps: pa.Table, case: TrainingCase) -> dict[str, Any]:
        """The fields of a `Result`."""
        return {
            "diagnosis": INCOMPLETE if case.train.au_percent is None else diagnose(case),
            "evidence": case.evidence,
            "calibration": self._calibration,
            **self.totals.tables(steps, case.hosts),
        }

    def warnings(self, steps: pa.Table, train: Figures) -> Iterator[ResultWarning | None]:
        slept_s = float(steps["compute_s"].to_numpy().sum())
        yield warnings.oversleep(self.totals.planned_s, slept_s, self.totals.entered)
        if not self._is_trial:  # A trial is short on purpose, and is judged accordingly.
            measured = len(metric_window(self._workload, self._plan.steps_per_epoch))
            yield warnings.short_run(train, measured)
        yield from self._checks.warnings

    def case(
        self,
        steps: pa.Table,
        train: Figures,
        spent: TimeSpent,
        record: OperationRecord,
        saves: TrainingCheckpointFigures | None,
    ) -> TrainingCase:
        """There must be a finished epoch."""
        workload, plan, totals = self._workload, self._plan, self.totals
        epochs, window = (
            train.epochs[: totals.epochs],
            metric_window(workload, plan.steps_per_epoch),
        )
        idle = idle_time(steps, plan.ranks, epochs, window, step_block(workload, plan))
        hosts = totals.hosts(idle)
        outliers = find_outliers(workload, plan, train, idle.loss, totals.requests.reads)
        evidence = replace(totals.evidence(steps, idle, hosts, self._probe), outliers=outliers)
        compute_s = sum(train.steps_by_rank) / plan.ranks * workload.train.computation_time.mean_s
        needed = train.bytes_read / compute_s if compute_s else None
        in_steps_s = float(steps["checkpoint_s"].to_numpy().sum()) / plan.ranks
        reads = Case(
            operation="read",
            hosts=totals.requests_by_host(idle),
            ranks=plan.ranks,
            depth=Depth(plan.reading.reads_in_flight, plan.reading.request_bytes),
            elapsed_s=sum(epoch.duration_s for epoch in epochs) - in_steps_s,
            opens=totals.requests.opens,
            needed_bytes_per_s=needed,
            lost_s=spent.lost_s,
            is_trial=self._is_trial,
            shortage=cpu_shortage(evidence.worst_hosts[0].cpu, evidence.mean_reads_in_flight),
            running_cores=evidence.cpu.running_cores,
            tail=tail_of(outliers, evidence.latency),
            deeper=self._deeper,
            lighter=partial(self._lighter, needed or math.inf),
            incidents=find_incidents(record),
            cpu=record.cpu,
            probe=self._probe,
        )
        return TrainingCase(
            reads=reads,
            workload=workload,
            train=train,
            spent=spent,
            evidence=evidence,
            hosts=hosts,
            calibration=self._calibration,
            saves=saves,
        )

    def _deeper(self, factor: int) -> Depth | None:
        """The fewest keys that a user could set for it."""
        workload, reading = self._workload, self._plan.reading
        wanted = min(factor * reading.reads_in_flight, MOST_IN_FLIGHT)
        times = wanted // reading.reads_in_flight
        samples = self._plan.steps_per_epoch * self._plan.batch_size
        samples += self._plan.samples_left_out // self._plan.ranks
        if times < 2 or (wanted > samples and not reading.objects):  # They would share the cache.
            return None
        options = (
            {"reader.read_threads": times * max(workload.reader.read_threads, 1)},
            {"storage.storage_options.prefetch_window": times * (reading.window or 1)},
        )
        for keys in options:
            try:
                deeper = replan(workload.override(keys), reading)
            except ConfigError:
                continue
            is_deeper = deeper.reads_in_flight >= max(2 * reading.reads_in_flight, wanted // 2)
            if is_deeper and self._fits(keys):
                return Depth(deeper.reads_in_flight, deeper.request_bytes, Advice.params(keys))
        return None

    def _lighter(self, needed_bytes_per_s: float, bytes_per_s: float) -> tuple[str, Advice | None]:
        plan = self._plan
        fed = plan.ranks * bytes_per_s / needed_bytes_per_s
        text = f"That would keep {fed:.1f} accelerators fully busy"
        if fed < 1:
            text = f"That is {format_share(fed)} of what one accelerator needs"
        count = min(int(fed / (self._workload.metric.au or 1)), plan.ranks - 1)
        if count < len(plan.hosts) or self._is_trial:
            return f"{text}.", None
        advice = Advice.flag("num_accelerators", count)
        return f"{text}: try {advice.flags}.", advice
