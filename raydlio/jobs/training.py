"""`run`: the training benchmark."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raydlio.config.locations import data_location, is_object_location, wants_direct
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError, Interrupted
from raydlio.jobs.dataset import check_hosts_see, find_files, require_known
from raydlio.jobs.epochs import figures_of, run_epoch
from raydlio.jobs.generating import generate
from raydlio.jobs.inquiry import Inquiry
from raydlio.jobs.planning import planned_hosts, stated_memory_bytes
from raydlio.jobs.recording import Folder, TimedJob, timestamp
from raydlio.jobs.session import Session, session
from raydlio.jobs.training_checkpoints import TrainingCheckpoints
from raydlio.launch.options import Launch
from raydlio.metrics import doubts
from raydlio.metrics.diagnosis import INCOMPLETE
from raydlio.metrics.figures import Figures
from raydlio.metrics.ledger import sampled_reads
from raydlio.metrics.records import Phase, steps_table
from raydlio.plan.hosts import HostPlan
from raydlio.plan.reading import plan_reading
from raydlio.plan.rules import judge_training
from raydlio.plan.shards import Files, Shard
from raydlio.plan.training import (
    Plan,
    au_bar_percent,
    plan_training,
    require_metric_window,
    shuffle_seed,
)
from raydlio.rank import training as tasks
from raydlio.rank.reader import reads_files
from raydlio.report.folder import ResultsFolder
from raydlio.report.result import Result
from raydlio.storage.base import StorageOptions

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.crew import Crew


def run(
    workload: Workload,
    *,
    data_dir: Folder | None = None,
    num_accelerators: int | None = None,
    results_dir: Folder | None = None,
    client_host_memory_in_gb: float | None = None,
    checkpoint_folder: Folder | None = None,
    calibrate: bool = False,
    probe: bool = True,
    **options: Any,
) -> Result:
    """Train on the dataset and save the result. `options` are those of `Launch`.

    `calibrate` repeats the run briefly on null://. `probe` allows a few seconds of untimed reads
    after a run that waited for the storage, to tell its latency from its bandwidth.

    A run that fails raises `RunError`, and Ctrl-C raises `Interrupted`; each holds the saved
    `result`. A `UsageError` means that no timing began.
    """
    launch = Launch(**options)
    ranks = launch.ranks(num_accelerators, "--num-accelerators")
    job = Training(
        workload,
        planned_hosts(launch, ranks),
        data_dir,
        client_host_memory_in_gb,
        checkpoint_folder,
    )
    job.calibrates, job.probes = calibrate, probe
    with session(launch, workload) as current:
        return job.execute(current, job.claim_folder(results_dir))


class Training(TimedJob[Result]):
    calibrates = False
    probes = True
    is_trial = False
    _run_name = ""
    _lowest_au_percent = 100.0

    def __init__(
        self,
        workload: Workload,
        hosts: Sequence[HostPlan],
        data_dir: Folder | None,
        host_memory_gib: float | None = None,
        checkpoint_folder: Folder | None = None,
    ) -> None:
        """Refuses at once what can be refused without a cluster."""
        super().__init__(workload, sum(host.ranks for host in hosts))
        if not workload.workflow.train:
            raise ConfigError(
                "this workload does not train: workflow.train is false",
                "Use `raydlio checkpoint`."
                if workload.workflow.checkpoint
                else "Use `raydlio datagen`, or set workflow.train=true.",
            )
        self.location = data_location(workload, data_dir)
        require_known(workload, self.location)
        self._direct = wants_direct(workload, data_dir)
        self._objects = is_object_location(self.location)
        self._host_memory_gib = host_memory_gib
        self._inquiry: Inquiry | None = None
        self._first_step_at: str | None = None
        self._checkpoints: TrainingCheckpoints | None = None
        if workload.workflow.checkpoint:
            self._checkpoints = TrainingCheckpoints(workload, self.ranks, checkpoint_folder)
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
        return [self.location, *([self._checkpoints.location] if self._checkpoints else [])]

    def execute(self, session: Session, folder: ResultsFolder) -> Result:
        self._run_name = os.path.basename(folder.path)
        result = super().execute(session, folder)
        if self._inquiry and self._inquiry.interrupted:
            ending = Interrupted("interrupted after the run had completed")
            ending.result = result
            raise ending
        return result

    def work(self, crew: Crew) -> None:
        from raydlio.launch.live import published

        workload, location = self.workload, self.location
        if self._objects and self._checkpoints and is_object_location(self._checkpoints.location):
            crew.all(tasks.allow_large_writes, location)
        if workload.workflow.generate_data:
            generate(crew, workload, location)
        train = find_files(crew, workload, location, "train")
        valid = (
            find_files(crew, workload, location, "valid") if workload.workflow.evaluation else None
        )
        self.plan = plan = self._plan(
            crew.hosts,
            real_memory_bytes=sum(host.memory_bytes for host in crew.facts),
            train_samples=train.samples,
            eval_samples=valid.samples if valid else None,
        )
        options = StorageOptions(direct=self._direct, whole_reads=plan.reading.whole_files)
        check_hosts_see(crew, workload, location, options, [train, valid] if valid else [train])
        crew.all(tasks.set_up, workload, location, options)
        if self._checkpoints:
            self._checkpoints.set_up(crew, plan)
        self._inquiry = inquiry = Inquiry(self.workload, plan, must_sustain=self.is_trial)
        with published(crew, plan, self._run_name):
            for number in range(1, plan.epochs + 1):
                self._epoch(crew, inquiry, "train", number, train)
                if self._checkpoints:
                    self._checkpoints.after_epoch(crew, number)
                if valid and number in plan.eval_epochs:
                    self._epoch(crew, inquiry, "eval", number, valid)
        if self.probes and (self.is_trial or self._lowest_au_percent < au_bar_percent(workload)):
            steps = steps_table(crew.step_rows)
            inquiry.probe(crew, steps, self._figures(steps, "train", True), train, self._objects)
        if self.calibrates:
            inquiry.calibrate(crew)

    def result(self, crew: Crew | None, **common: Any) -> Result:
        steps = steps_table(crew.step_rows if crew else [])
        completed = common["status"] == "completed"
        train = self._figures(steps, "train", completed)
        evaluation = self._figures(steps, "eval", completed) if self.plan.eval_epochs else None
        found = self._doubts(crew, steps, train, evaluation) if crew and completed else ()
        findings = self._inquiry.findings(steps, train) if self._inquiry else {}
        tallies = self._inquiry.ledger.tallies if self._inquiry else ()
        return Result(
            **common,
            **{"diagnosis": INCOMPLETE, **findings},
            first_step_at=self._first_step_at,
            data_dir=self.location,
            plan=self.plan,
            train=train,
            eval=evaluation,
            warnings=tuple(filter(None, found)),
            checkpoint=self._checkpoints.figures(steps, train) if self._checkpoints else None,
            rules=judge_training(
                self.workload,
                self.plan,
                location=self.location,
                direct=self._direct,
                completed=completed,
                meets_au_bar=train.meets_au_bar,
            ),
            retries=sum(tally.retries for tally in tallies),
            steps=steps,
        )

    def _counts_may_be_unknown(self) -> bool:
        """A user's own files may hold more samples than the default of one."""
        stated = "dataset.num_samples_per_file" in self.workload.given_keys
        return not stated and reads_files(self.workload, self.location)

    def _plan(
        self, hosts: Sequence[HostPlan], real_memory_bytes: int | None = None, **samples: int | None
    ) -> Plan:
        memory_bytes = stated_memory_bytes(self._host_memory_gib, len(hosts)) or real_memory_bytes
        plan = plan_training(
            self.workload, hosts, objects=self._objects, total_memory_bytes=memory_bytes, **samples
        )
        require_metric_window(self.workload, plan)
        return plan

    def _deal(self, files: Files, samples_per_rank: int, epoch: int) -> Callable[[int], Shard]:
        return files.deal(samples_per_rank, shuffle_seed(self.workload, epoch))

    def _begin_timing(self) -> None:
        if not self._first_step_at:
            self._first_step_at = timestamp()
        self.timing = True

    def _epoch(self, crew: Crew, inquiry: Inquiry, phase: Phase, number: int, files: Files) -> None:
        workload, steps = self.workload, self._steps(phase)
        training = phase == "train"
        batch_size = workload.reader.batch_size if training else workload.reader.batch_size_eval
        reading = plan_reading(workload, batch_size, objects=self._objects)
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
            warm_up=self.is_trial and number == 1,
        )
        shard = self._deal(files, steps * batch_size, number)
        label = f"{'epoch' if training else 'evaluation after epoch'} {number}/{self.plan.epochs}"
        tallies, table = run_epoch(crew, epoch, shard, label, self._begin_timing)
        inquiry.ledger.enter(tallies)
        (figures,) = self._figures(table, phase, completed=True).epochs
        if training:
            self._lowest_au_percent = min(self._lowest_au_percent, figures.au_percent or 0.0)
        au = "" if figures.au_percent is None else f"AU {figures.au_percent:.2f}%, "
        crew.observer.note(f"{label}: {steps:,} steps, {au}{figures.samples_per_s:,.1f} samples/s")

    def _steps(self, phase: Phase) -> int:
        return self.plan.steps_per_epoch if phase == "train" else self.plan.eval_steps

    def _figures(self, steps: pa.Table, phase: Phase, completed: bool) -> Figures:
        count = self._steps(phase)
        return figures_of(self.workload, steps, phase, self.ranks, count, completed=completed)

    def _doubts(
        self, crew: Crew, steps: pa.Table, train: Figures, evaluation: Figures | None
    ) -> Iterator[doubts.Doubt | None]:
        assert self._inquiry
        dataset, plan, tallies = self.workload.dataset, self.plan, self._inquiry.ledger.tallies
        if reads_files(self.workload, self.location):
            yield doubts.page_cache(tallies)
            memory_bytes = sum(host.memory_bytes for host in crew.facts)
            yield doubts.cache_unknown(tallies, plan.dataset_bytes < memory_bytes)
            samples = sum(train.steps_by_rank) * plan.batch_size
            yield doubts.sample_size(
                train.bytes_read, samples, dataset.sample_bytes, dataset.record_length_bytes_stdev
            )
        else:
            yield doubts.NULL_STORAGE
        yield from self._inquiry.doubts(steps, train)
        if not self.workload.train.computation_time.mean_s:
            yield doubts.NO_COMPUTE
        if evaluation and evaluation.au_percent is None:
            yield doubts.EMPTY_EVAL_WINDOW
        if self._checkpoints:
            yield from self._checkpoints.doubts()
