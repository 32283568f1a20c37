"""The driver's side of a training run with raydlio's own readers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from raydlio.analysis.incidents import find_incidents
from raydlio.analysis.judge import INCOMPLETE
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import (
    Location,
    reads_files,
)
from raydlio.config.workload import Workload
from raydlio.dataset.datagen import generate
from raydlio.dataset.files import check_hosts_see, find_files, require_known, share_dataset
from raydlio.dataset.listing import stated_samples, wanted_files
from raydlio.dataset.originals import originals_of
from raydlio.dataset.own.read_only import advice_to_repair, data_read, no_advice_to_write
from raydlio.dataset.shards import Files, ListedFiles, Shard
from raydlio.errors import ConfigError
from raydlio.kinds.training import rank as tasks
from raydlio.kinds.training.busy import judged, time_spent
from raydlio.kinds.training.checkpoints import TrainingCheckpoints
from raydlio.kinds.training.dealing import deal
from raydlio.kinds.training.diagnosis import warnings
from raydlio.kinds.training.diagnosis.causes import TrainingCase
from raydlio.kinds.training.diagnosis.checks import PostRunChecks
from raydlio.kinds.training.diagnosis.totals import sampled_reads
from raydlio.kinds.training.epochs import figures_of, prepare_epoch, run_epoch
from raydlio.kinds.training.figures import Figures
from raydlio.kinds.training.memory import HostMemory, storage_options
from raydlio.kinds.training.plan import (
    Plan,
    plan_training,
    read_memory,
    require_metric_window,
    step_block,
)
from raydlio.kinds.training.read_plan import (
    maps_files,
    replan,
    shuffles_all_samples,
    unmodelled_loader,
)
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.rules import judge_training
from raydlio.kinds.training.soak import Epochs, for_duration
from raydlio.metrics.records import Phase, split_merged, steps_table
from raydlio.results.base import Common, ResultWarning
from raydlio.results.outside import DataRead, require_outside
from raydlio.results.storage_process import StorageProcess
from raydlio.runner.ending import timestamp
from raydlio.runner.hosts import stated_memory_bytes
from raydlio.runner.job import Claim, Job
from raydlio.runner.patience import patiently
from raydlio.runner.wrong_bytes import require_right_bytes, sample_bytes
from raydlio.units import three_digits

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.ranks.group import RankGroup


class Training(Job[Result]):
    workload: Workload
    is_trial = False
    _is_generated = False
    _listed: ListedFiles | None = None

    def __init__(
        self,
        workload: Workload,
        hosts: Sequence[HostPlan],
        data: Location,
        host_memory_gib: float | None = None,
        checkpoints: Location | None = None,
        *,
        calibrates: bool = False,
        probes: bool = True,
        duration_s: float | None = None,
        goes_on: bool = False,
    ) -> None:
        """`checkpoints` is where to save them, for a workload that does.

        A run that `goes_on` counts the storage's errors and stalls, and does not end at them.
        """
        super().__init__(workload.model.name, sum(host.ranks for host in hosts))
        self.workload, self.data = workload, data
        self._calibrates, self._probes = calibrates, probes
        self._given, self._duration_s, self._goes_on = workload, duration_s, goes_on
        if not workload.workflow.train:
            raise ConfigError(
                "this workload does not train: workflow.train is false",
                "Use `raydlio checkpoint`."
                if workload.workflow.checkpoint
                else "Use `raydlio datagen`, or set workflow.train=true.",
            )
        require_known(workload, data.uri)
        self._files: dict[Phase, Files] = {}
        self._host_memory_gib = host_memory_gib
        self._checks: PostRunChecks | None = None
        self._first_step_at: str | None = None
        self._checkpoints: TrainingCheckpoints | None = None
        if checkpoints:
            self._checkpoints = TrainingCheckpoints(
                workload, self.ranks, checkpoints, self.workspace
            )
        try:
            self.plan = self._plan(hosts)
        except ConfigError:
            if not self._counts_may_be_unknown():
                raise
            # Until the files are counted, stand in enough samples for the steps asked for.
            enough = self.ranks * workload.reader.batch_size * 2**32
            plan = self._plan(hosts, train_samples=enough, eval_samples=enough)
            dataset_bytes = round(workload.dataset.num_files_train * workload.dataset.sample_bytes)
            self.plan = replace(
                plan,
                steps_per_epoch=0,
                eval_steps=0,
                samples_left_out=0,
                dataset_bytes=dataset_bytes,
            )

    def locations(self) -> list[str]:
        return [self.data.uri, *([self._checkpoints.location] if self._checkpoints else [])]

    def data_read(self) -> list[DataRead]:
        return data_read(self.workload, self.data.uri)

    def claims(self) -> list[Claim]:
        return [Claim("checkpoints", self._checkpoints.location, True)] if self._checkpoints else []

    def prepare(self, group: RankGroup) -> None:
        workload, location = self.workload, self.data.uri
        if workload.workflow.generate_data:
            read_memory(workload, self.plan).require_room(self._host_memory(group))
            generate(group, workload, location, self.workspace)
        records = share_dataset(group, self.workspace, workload, location)
        self._is_generated = bool(records)
        with no_advice_to_write(workload.dataset.read_only):
            opens_all = maps_files(workload) or shuffles_all_samples(workload)
            find = partial(find_files, group, workload, location, opens_all=opens_all)
            train, valid = find("train"), find("valid") if workload.workflow.evaluation else None
        self._listed = train if isinstance(train, ListedFiles) else None
        if self._listed:
            self._keep_results_out(group, self._listed)
        self.plan = plan = self._plan(
            group.hosts,
            real_memory_bytes=sum(host.mlperf_memory_bytes for host in group.facts),
            train_files=train.files,
            train_samples=train.samples,
            eval_samples=valid.samples if valid else None,
        )
        options = storage_options(workload, plan.reading)
        splits = [train, valid] if valid else [train]
        with no_advice_to_write(self._listed is not None), advice_to_repair(self._is_generated):
            check_hosts_see(group, workload, location, replace(options, dropping=None), splits)
        self._originals = originals_of(group, location, records)
        sample_bytes(group, self._originals)
        recounts = any(isinstance(files, ListedFiles) and not files.exact for files in splits)
        hosts = self._host_memory(group)
        order = (self.workload, location, options, self._goes_on, recounts)
        kept = group.all(tasks.set_up, *order)
        kept_bytes = None if None in kept else max(filter(None, kept))
        memory = replace(read_memory(self.workload, plan), kept_bytes=kept_bytes)
        memory.require_room(hosts)
        self.plan = plan = replace(plan, read_memory_bytes=memory.size_bytes)
        if self._checkpoints:
            self._checkpoints.set_up(group, plan)
        self._checks = PostRunChecks(
            self.workload, plan, self.is_trial, lambda keys: memory.changed(keys).fits(hosts)
        )
        self._files = {"train": train, "eval": valid} if valid else {"train": train}
        self._prepare_epoch(group, "train", 1)

    def measure(self, group: RankGroup) -> None:
        from raydlio.launch.ranks.live_metrics import published

        plan, self._first_step_at = self.plan, timestamp()
        with (
            published(group, plan.required_bytes_per_s, os.path.basename(self.results_path)),
            no_advice_to_write(self._listed is not None),
            advice_to_repair(self._is_generated),
            patiently(group, self._goes_on),
        ):
            for number in (epochs := Epochs(plan.epochs, self._duration_s)):
                if number > 1:
                    self._prepare_epoch(group, "train", number)
                self._run_epoch(group, "train", number)
                if self._checkpoints:
                    self._checkpoints.after_epoch(group, number)
                if number in plan.eval_epochs:
                    self._prepare_epoch(group, "eval", number)
                    self._run_epoch(group, "eval", number)
            if self._checkpoints:
                self._checkpoints.after_last_epoch(group)
        evaluated = tuple(number for number in plan.eval_epochs if number <= epochs.number)
        self.plan = replace(plan, epochs=epochs.number, eval_epochs=evaluated)

    def verify(self, group: RankGroup) -> None:
        require_right_bytes(group, self._originals)
        if self._checkpoints:
            self._checkpoints.check_saves(group)

    def follow_up(self, group: RankGroup) -> None:
        assert self._checks
        if self._probes and (case := self._case(group, steps_table(group.step_rows), True)):
            self._checks.probe(group, case, self._files["train"])
        if self._calibrates:
            self._checks.calibrate(group)

    def result(self, group: RankGroup | None, common: Common) -> Result:
        steps = steps_table(group.step_rows if group else [])
        completed = common["status"] == "completed"
        case = self._case(group, steps, completed) if group else None
        train = case.train if case else self._figures(steps, "train", completed)
        evaluation = self._figures(steps, "eval", completed) if self.plan.eval_epochs else None
        found = self._warnings(group, steps, train, evaluation) if group and completed else ()
        findings = self._checks.findings(steps, case) if self._checks and case else {}
        counters = self._checks.totals.counters if self._checks else ()
        incidents = case.reads.incidents if case and self._goes_on else None
        went_on = bool(incidents and (incidents.outages or incidents.failed_requests))
        singles, sums = split_merged(steps)
        return Result(
            **common,
            accelerator_type=self.workload.accelerator,
            workload=self.workload.to_dict(),
            **{"diagnosis": INCOMPLETE, **findings},
            first_step_at=self._first_step_at,
            data_dir=self.data.uri,
            left_out=self._listed.left_out if self._listed else (),
            samples_are_estimated=bool(self._listed and not self._listed.exact),
            plan=self.plan,
            train=train,
            eval=evaluation,
            warnings=tuple(filter(None, found)),
            checkpoint=self._checkpoints.figures(steps, train) if self._checkpoints else None,
            rules=judge_training(
                self.workload,
                self.plan,
                location=self.data.uri,
                direct=self.data.direct,
                completed=completed,
                meets_au_bar=train.meets_au_bar,
            ).amended([("INVALID", "the run went on past errors or stalls")] * went_on),
            retries=sum(counter.retries for counter in counters),
            steps=singles,
            step_sums=sums,
            steps_are_sampled=sums is not None,
        )

    def _case(self, group: RankGroup, steps: pa.Table, completed: bool) -> TrainingCase | None:
        """None until a training epoch has been finished."""
        if not (self._checks and (totals := self._checks.totals).epochs):
            return None
        train, saves = self._figures(steps, "train", completed), self._checkpoints
        evaluation = self._figures(steps, "eval", completed) if self.plan.eval_epochs else None
        between_s = saves.between_epochs_s if saves else 0.0
        spent = time_spent(
            steps, (train, evaluation), totals.planned_s, between_s, totals.first_batches_s
        )
        spent = spent.less_first_batches() if self.is_trial else spent
        train = judged(train, spent, find_incidents(group.operations), self._goes_on)
        figures = saves.figures(steps, train) if saves else None
        return self._checks.case(steps, train, spent, group.operations, figures)

    def _host_memory(self, group: RankGroup) -> list[HostMemory]:
        facts = group.facts if reads_files(self.workload, self.data.uri) else ()
        return [HostMemory(host.name, host.ranks, host.memory_bytes) for host in facts]

    def _keep_results_out(self, group: RankGroup, files: ListedFiles) -> None:
        """Only the listing has shown whether the data lies outside DLIO's folders."""
        is_in_split = all(files.key(end).startswith("train/") for end in (0, files.files - 1))
        if self.results_path and not (is_in_split or self.workload.dataset.read_only):
            with StorageProcess(group.environment) as store:
                read = data_read(self.workload, self.data.uri, is_listed=True)
                require_outside(self.results_path.rpartition("/")[0], read, store)

    def _counts_may_be_unknown(self) -> bool:
        """A user's own files may be more, and hold more samples, than the defaults."""
        workload = self.workload
        stated = (
            stated_samples(workload)
            and wanted_files(workload, "train") is not None
            and (wanted_files(workload, "valid") is not None or not workload.workflow.evaluation)
        )
        return not stated and reads_files(workload, self.data.uri)

    def _plan(
        self, hosts: Sequence[HostPlan], real_memory_bytes: int | None = None, **samples: int | None
    ) -> Plan:
        memory_bytes = stated_memory_bytes(self._host_memory_gib, len(hosts)) or real_memory_bytes

        def planned(workload: Workload) -> Plan:
            data = self.data
            return plan_training(
                workload,
                hosts,
                objects=data.is_object,
                direct=data.direct,
                total_memory_bytes=memory_bytes,
                **samples,
            )

        if self._duration_s:
            steps = planned(self._given).steps_per_epoch
            self.workload = for_duration(self._given, steps, self._duration_s)
        plan = planned(self.workload)
        require_metric_window(self.workload, plan)
        return plan

    def _deal(self, files: Files, samples_per_rank: int, epoch: int) -> Callable[[int], Shard]:
        return deal(self.workload, files, samples_per_rank, epoch)

    def _prepare_epoch(self, group: RankGroup, phase: Phase, number: int) -> None:
        workload, steps = self.workload, self._steps(phase)
        training = phase == "train"
        batch_size = workload.reader.batch_size if training else workload.reader.batch_size_eval
        reading = replan(workload, self.plan.reading, batch_size)
        epoch = tasks.Epoch(
            phase=phase,
            number=number,
            steps=steps,
            batch_size=batch_size,
            reading=reading,
            checkpoint_steps=self._checkpoints.steps(number)
            if training and self._checkpoints
            else range(0),
            sampled_reads=sampled_reads(self.ranks, self.plan.epochs) if training else 0,
            step_block=step_block(workload, self.plan),
            warm_up=self.is_trial and number == 1,
        )
        shard = self._deal(self._files[phase], steps * batch_size, number)
        prepare_epoch(group, epoch, shard, self._label(phase, number))

    def _label(self, phase: Phase, number: int) -> str:
        what = "epoch" if phase == "train" else "evaluation after epoch"
        return f"{what} {number}" + ("" if self._duration_s else f"/{self.plan.epochs}")

    def _run_epoch(self, group: RankGroup, phase: Phase, number: int) -> None:
        assert self._checks
        steps, label = self._steps(phase), self._label(phase, number)
        counters, table = run_epoch(group, steps, label)
        self._checks.totals.enter(counters, table)
        (figures,) = self._figures(table, phase, completed=True).epochs
        au = "" if figures.au_percent is None else f"AU {figures.au_percent:.2f}%, "
        group.observer.note(
            f"{label}: {steps:,} steps, {au}{three_digits(figures.samples_per_s)} samples/s"
        )

    def _steps(self, phase: Phase) -> int:
        return self.plan.steps_per_epoch if phase == "train" else self.plan.eval_steps

    def _figures(self, steps: pa.Table, phase: Phase, completed: bool) -> Figures:
        count = self._steps(phase)
        return figures_of(self.workload, steps, phase, self.ranks, count, completed=completed)

    def _warnings(
        self, group: RankGroup, steps: pa.Table, train: Figures, evaluation: Figures | None
    ) -> Iterator[ResultWarning | None]:
        assert self._checks
        dataset, plan, counters = self.workload.dataset, self.plan, self._checks.totals.counters
        if reads_files(self.workload, self.data.uri):
            yield warnings.page_cache(counters, self.data.direct, self.workload.reader.evict)
            memory_bytes = sum(host.memory_bytes for host in group.facts)
            yield warnings.cache_unknown(
                counters, self._checks.totals.most_epoch_bytes, memory_bytes
            )
            if self._listed:
                yield warnings.samples_repeated(counters, train, plan.batch_size)
                yield warnings.sample_count(self._listed.miscounted, dataset.num_samples_per_file)
            yield warnings.loader_not_modelled(
                unmodelled_loader(self.workload), plan.reading.loader
            )
            samples = sum(train.steps_by_rank) * plan.batch_size
            yield warnings.sample_size(
                train.bytes_read, samples, dataset.sample_bytes, dataset.record_length_bytes_stdev
            )
        else:
            yield warnings.NULL_STORAGE
        yield from self._checks.warnings(steps, train)
        if not self.workload.train.computation_time.mean_s:
            yield warnings.NO_COMPUTE
        if evaluation and evaluation.au_percent is None:
            yield warnings.EMPTY_EVAL_WINDOW
        if self._checkpoints:
            yield from self._checkpoints.warnings()
