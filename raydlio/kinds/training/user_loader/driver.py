"""The driver's side of a training run on the user's own loader."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from raydlio.analysis.incidents import find_incidents
from raydlio.analysis.judge import INCOMPLETE
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location
from raydlio.config.workload import Workload
from raydlio.dataset.files import share_dataset
from raydlio.dataset.own.inspection import inspect_on
from raydlio.dataset.own.read_only import data_read
from raydlio.errors import ConfigError, UsageError, WrongBytesError
from raydlio.kinds.training.busy import TimeSpent, judged, time_spent
from raydlio.kinds.training.driver import Training
from raydlio.kinds.training.epochs import figures_of, run_steps
from raydlio.kinds.training.figures import Figures
from raydlio.kinds.training.plan import Plan, plan_training, require_metric_window, step_block
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.soak import Epochs, for_duration
from raydlio.kinds.training.steps import Epoch
from raydlio.kinds.training.user_loader import rank as feeding
from raydlio.kinds.training.user_loader import torchrun
from raydlio.kinds.training.user_loader.arguments import (
    require_taken,
    secrets_in,
    shown,
    signature_of,
)
from raydlio.kinds.training.user_loader.caches import ClientCaches
from raydlio.kinds.training.user_loader.figures import LoaderFigures, OwnReaders, diagnose
from raydlio.kinds.training.user_loader.sources import (
    LoaderFunction,
    find_sources,
    written_signature,
)
from raydlio.metrics.operations import OperationRecord
from raydlio.metrics.progress import Progress
from raydlio.metrics.records import split_merged, steps_table
from raydlio.results.base import Common, ResultWarning
from raydlio.results.outside import DataRead
from raydlio.results.rules import OWN_LOADER, verdict_of
from raydlio.runner.ending import timestamp
from raydlio.runner.job import Job
from raydlio.runner.patience import patiently
from raydlio.runner.recording import recording

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.ranks.group import RankGroup

_OTHER_PHASES = ("generate_data", "evaluation", "checkpoint")
_OF_CACHES = ("page_cache", "cache_unknown")


class Reads(NamedTuple):
    """Of all ranks."""

    batches: int
    bytes_read: int
    fetched_bytes: int


class LoaderTraining(Job[Result]):
    workload: Workload
    uses_cluster = True
    is_trial = False

    def __init__(
        self,
        loader: str | LoaderFunction,
        arguments: Mapping[str, Any],
        workload: Workload,
        hosts: Sequence[HostPlan],
        data: Location | None,
        *,
        probes: bool = True,
        duration_s: float | None = None,
        goes_on: bool = False,
    ) -> None:
        """`data` is for raydlio's own readers. It is inspected unless the workload describes it."""
        self._sources = find_sources(loader)
        self._function = function = None if isinstance(loader, str) else loader
        self._arguments, self._keywords = arguments, dict[str, int | None]()
        if signature := signature_of(function) if function else written_signature(self._sources):
            require_taken(self._sources.name, signature, list(arguments))
        super().__init__(self._sources.module.strip("_"), sum(host.ranks for host in hosts))
        if "train.computation_time" not in workload.given_keys and not workload.preset_name:
            raise UsageError("--loader needs --step-time", "Give the seconds of one training step.")
        self._own_workload, self._data, self._probes = workload, data, probes
        self._duration_s, self._goes_on = duration_s, goes_on
        self.workload = workload.override({"model.name": self._sources.name})
        self.plan = self._plan(hosts, max(0, workload.train.total_training_steps))
        self._used: list[feeding.EpochUsage] = []
        """Each rank's, over all epochs."""
        self._first_step_at: str | None = None
        self._own: tuple[Training, list[bytearray], OperationRecord] | None = None
        self._own_warnings: list[ResultWarning] = []
        self._caches = ClientCaches(workload, data)

    def locations(self) -> list[str]:
        return [self._data.uri] if self._data else []

    def data_read(self) -> list[DataRead]:
        return data_read(self.workload, self._data.uri, is_listed=True) if self._data else []

    def prepare(self, group: RankGroup) -> None:
        from raydlio.launch.ranks.actor import ship_by_value

        secrets, location = secrets_in(self._arguments), self._data and self._data.uri
        group.environment = replace(group.environment, withheld=secrets)
        if location:
            share_dataset(group, self.workspace, self.workload, location)
        self._caches.begin(group)
        torchrun.set_variables(group)
        group.all(feeding.install, self._sources, location, secrets)
        loader = (self._sources, self._function, self._arguments)
        order = (feeding.load, *loader, self.workload, group.pids, ship_by_value)
        self._keywords = group.all(*order, stage=Progress("importing the loader"))[0]
        self._begin(group)

    def measure(self, group: RankGroup) -> None:
        plan, self._first_step_at = self.plan, timestamp()
        for number in (epochs := Epochs(plan.epochs, self._duration_s)):
            if number > 1:
                self._caches.between_epochs(group)
                self._open(group, number - 1)
            epoch = Epoch(
                phase="train",
                number=number,
                steps=plan.steps_per_epoch,
                batch_size=plan.batch_size,
                reading=plan.reading,
                step_block=step_block(self.workload, plan),
            )
            label = f"epoch {number}" + ("" if self._duration_s else f"/{plan.epochs}")
            used = self._run_epoch(group, epoch, label)
            self._used = list(map(feeding.EpochUsage.added, self._used, used)) or used
        self.plan = replace(self.plan, epochs=epochs.number)

    def follow_up(self, group: RankGroup) -> None:
        group.all(feeding.end_workers)
        if self._data and self._needs_comparison(group):
            self._compare(group, self._data)
        self._caches.end(group, self.is_trial)

    def _begin(self, group: RankGroup) -> None:
        """Calls the function for the first epoch, and settles the plan."""
        lengths, steps = self._open(group, 0), self.plan.steps_per_epoch
        if not steps and not all(lengths):
            raise UsageError("the loader does not tell its length, or is empty", "Add --steps K.")
        if not steps:  # A rank with fewer is then named, where a real job would hang.
            steps = max(filter(None, lengths))
        if self._duration_s:
            whole = self.workload.override({"train.total_training_steps": steps})
            self.workload = for_duration(whole, steps, self._duration_s)
            steps = self.workload.train.total_training_steps
        self.plan = self._plan(group.hosts, steps)

    def _run_epoch(self, group: RankGroup, epoch: Epoch, label: str) -> list[feeding.EpochUsage]:
        task = functools.partial(feeding.run_epoch, epoch=epoch)
        with patiently(group, self._goes_on):
            used, table = run_steps(group, task, epoch.steps, label)
        au_percent = self._figures(table, completed=True).au_percent
        group.observer.note(f"{label}: {epoch.steps:,} steps, AU {au_percent:.2f}%")
        return used

    def _needs_comparison(self, group: RankGroup) -> bool:
        return True

    def _compare(self, group: RankGroup, data: Location) -> None:
        group.observer.note("reading the same data with raydlio's own readers")
        kept, group.step_rows = (
            (group.step_rows, group.operations),
            [bytearray() for _ in group.step_rows],
        )
        try:
            matching = self._matching_workload(group, data)
            own = _SameSteps(matching, group.hosts, data, probes=self._probes)
            own.most_steps = self.plan.steps_per_epoch
            own.results_path, own.workspace = self.results_path, self.workspace
            own.prepare(group)
            with recording(group):
                own.measure(group)
            own.verify(group)
            own.follow_up(group)
            self._own = own, group.step_rows, group.operations
        except WrongBytesError:
            raise
        except UsageError as error:
            cause = error.message.splitlines()[0]
            text = f"raydlio's own readers could not read the data: {cause}."
            self._own_warnings = [ResultWarning("no_comparison", text)]
        finally:
            group.step_rows, group.operations = kept

    def result(self, group: RankGroup | None, common: Common) -> Result:
        steps, completed = self._steps(group), common["status"] == "completed"
        train, diagnosis, warnings = self._figures(steps, completed), INCOMPLETE, []
        loader = LoaderFigures(name=self._sources.name)
        if completed and group:
            train, reads = self._judged(group, steps), self._reads()
            loader = self._loader_figures(train, steps, self._own_readers(group, common))
            diagnosis = diagnose(
                train,
                loader,
                self.workload.train.computation_time.mean_s,
                sum(host.cpus for host in common["hosts"]) / self.ranks,
                find_incidents(group.operations).outages,
                self._keywords,
                has_data=bool(self._data),
                start_counts=self._start_counts(),
            )
            of_caches = self._caches.warnings(reads.bytes_read, reads.fetched_bytes)
            warnings = [*self._own_warnings, *of_caches]
        singles, sums = split_merged(steps)
        return Result(
            **common,
            accelerator_type=self.workload.accelerator,
            workload=self.workload.to_dict(),
            first_step_at=self._first_step_at,
            data_dir=self._data.uri if self._data else "",
            plan=self.plan,
            train=replace(train, bytes_per_s=None),
            eval=None,
            checkpoint=None,
            loader=replace(loader, arguments=shown(self._arguments)),
            diagnosis=diagnosis,
            warnings=tuple(warnings),
            rules=verdict_of([("INVALID", OWN_LOADER)]),
            retries=0,
            steps=singles,
            step_sums=sums,
            steps_are_sampled=sums is not None,
        )

    def _plan(self, hosts: Sequence[HostPlan], steps: int) -> Plan:
        """0 steps stand for a number that is not known yet."""
        workload = self.workload.override(
            {"workflow.evaluation": False, "train.total_training_steps": steps or -1}
        )
        plan = plan_training(workload, hosts, train_samples=2**62)
        try:
            require_metric_window(workload, plan)
        except ConfigError as error:
            raise ConfigError(error.message, "Raise --steps.") from None
        return replace(
            plan,
            steps_per_epoch=steps,
            read_memory_bytes=None,
            num_files_train=0,
            samples_left_out=0,
            dataset_bytes=0,
            required_bytes_per_s=None,
            reading=replace(plan.reading, loader=self._sources.name),
        )

    def _open(self, group: RankGroup, epoch: int) -> list[int | None]:
        return group.all(feeding.open_epoch, epoch, stage=Progress("calling the loader"))

    def _steps(self, group: RankGroup | None) -> pa.Table:
        return steps_table(group.step_rows if group else [])

    def _judged(self, group: RankGroup, steps: pa.Table) -> Figures:
        train, incidents = self._figures(steps, completed=True), find_incidents(group.operations)
        return judged(train, self._spent(steps, train), incidents, self._goes_on)

    def _spent(self, steps: pa.Table, train: Figures) -> TimeSpent:
        return time_spent(steps, (train,), sum(each.planned_s for each in self._used))

    def _start_counts(self) -> bool:
        return True

    def _reads(self) -> Reads:
        return Reads(
            self.ranks * self.plan.epochs * self.plan.steps_per_epoch,
            sum(each.bytes_read for each in self._used),
            sum(each.usage.fetched_bytes for each in self._used),
        )

    def _figures(self, table: pa.Table, completed: bool) -> Figures:
        steps = self.plan.steps_per_epoch
        return figures_of(self.workload, table, "train", self.ranks, steps, completed=completed)

    def _matching_workload(self, group: RankGroup, data: Location) -> Workload:
        """At least as many readers as the loader had, and a batch of the bytes that it read."""
        given = workload = self._own_workload
        if (
            not given.preset_name
            and "dataset.format" not in given.given_keys - given.overrides.keys()
        ):
            workload = Workload.from_dict(inspect_on(group, given, data.uri, self.ranks).workload)
        workers = max(each.workers for each in self._used)
        changes = {
            "train.epochs": 1,
            "reader.read_threads": max(workers, workload.reader.read_threads),
        }
        if "reader.batch_size" not in given.given_keys and not given.preset_name:
            step_bytes = (reads := self._reads()).bytes_read / reads.batches
            changes["reader.batch_size"] = max(1, round(step_bytes / workload.dataset.sample_bytes))
        only_reading = {f"workflow.{key}": False for key in _OTHER_PHASES}
        return workload.override({**changes, **only_reading, "train.total_training_steps": -1})

    def _own_readers(self, group: RankGroup, common: Common) -> OwnReaders | None:
        if not self._own:
            return None
        kept, (own, group.step_rows, group.operations) = (
            (group.step_rows, group.operations),
            self._own,
        )
        result, (group.step_rows, group.operations) = own.result(group, common), kept
        self._own_warnings = [
            replace(warning, message=f"In the run of raydlio's own readers: {warning.message}")
            for warning in result.warnings
            if warning.code in _OF_CACHES
        ]
        return OwnReaders(
            au_percent=result.train.au_percent or 0.0,
            read_bytes_per_s=result.train.read_bytes_per_s or 0.0,
            steps=result.plan.steps_per_epoch,
            diagnosis=result.diagnosis,
        )

    def _loader_figures(
        self, train: Figures, steps: pa.Table, own: OwnReaders | None
    ) -> LoaderFigures:
        """The cores are of the time after each epoch's first batch, like AU."""
        is_first = steps["step"].to_numpy() == 1
        first_s = float(steps["wait_s"].to_numpy()[is_first].sum())
        rank_s = self.ranks * sum(epoch.duration_s for epoch in train.epochs) - first_s
        later_steps = max(1, sum(train.steps_by_rank) - int(is_first.sum()))
        compute_s = later_steps * self.workload.train.computation_time.mean_s
        later_cpu_s = sum(each.usage.cpu_s - each.first_cpu_s for each in self._used)
        return LoaderFigures(
            name=self._sources.name,
            workers=max(each.workers for each in self._used),
            cpu_s=sum(each.usage.cpu_s for each in self._used),
            first_batch_s=first_s / int(is_first.sum()),
            first_batch_cpu_s=sum(each.first_cpu_s for each in self._used) / int(is_first.sum()),
            cores_used=later_cpu_s / rank_s,
            cores_queued=sum(each.queued_s for each in self._used) / rank_s,
            cores_needed=later_cpu_s / compute_s if compute_s else None,
            own_readers=own,
        )


class _SameSteps(Training):
    """As many steps as the loader took, or as the data gives."""

    is_trial = True
    most_steps = 2**62

    def _plan(
        self, hosts: Sequence[HostPlan], real_memory_bytes: int | None = None, **samples: int | None
    ) -> Plan:
        plan = super()._plan(hosts, real_memory_bytes, **samples)
        return replace(plan, steps_per_epoch=min(plan.steps_per_epoch, self.most_steps))
