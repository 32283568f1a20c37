"""Training in short trials: the search for the most accelerators, and sweeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydlio.config.host_plan import HostPlan
from raydlio.config.value_types import LARGEST
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError, RaydlioError, UsageError
from raydlio.kinds.training.plan import au_bar_percent, describe_method
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.search_result import MaxSearch, Sweep, TrainingTrial
from raydlio.kinds.training.settings import TrainingSearchSettings, TrainingSettings
from raydlio.kinds.training.trial import Cursor, TrialRun, least_steps
from raydlio.kinds.training.user_loader import arguments
from raydlio.kinds.training.user_loader.sources import loader_name
from raydlio.kinds.training.user_loader.trial import LoaderTrial, TooFewBatchesError
from raydlio.rank.limits import RANK_BYTES
from raydlio.results.base import Diagnosis, RecordFields
from raydlio.runner.cheapest import cheapest, first_by_name, nearly_best
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.job import Job
from raydlio.runner.session import Session
from raydlio.runner.trials import (
    MOST_LOAD,
    Answer,
    Ceiling,
    LoadAxis,
    Sweeper,
    Tried,
    as_understood,
    best_trial,
    first_warnings,
    on_these_hosts,
)
from raydlio.units import counted, three_digits

TRIAL_SECONDS = 10.0
_NOT_IN_TRIALS = ("checkpoint", "evaluation", "workflow", "checkpoint_folder")
_OF_A_LOADER = ("train.computation_time", "train.total_training_steps", "metric.", "output.metric.")
_SAME_CPU = 0.9
_NEARLY_ONE = 0.99
_STARVED = 0.5
"""The trial of one accelerator is shortened if it should get less than this of its need."""
_LOCATIONS = ("dataset.data_folder", "storage.storage_root")


class Accelerators(LoadAxis[TrainingSearchSettings, Result]):
    model = TrainingSearchSettings
    setting = "num_accelerators"

    def __init__(
        self,
        settings: TrainingSearchSettings,
        new_job: Callable[[TrainingSearchSettings], Job[Result]],
    ) -> None:
        super().__init__(settings, new_job)
        self._workload, self._cursor = _for_trials(settings.chosen), Cursor()
        self._too_many: int | None = None
        """The fewest accelerators among which a loader could not share its data."""
        if settings.loader is None and not self._workload.train.computation_time.mean_s:
            raise ConfigError(
                "train.computation_time is 0, so no storage can keep an accelerator busy",
                "Set it, or choose an accelerator with --accelerator-type.",
            )
        self._buffer_bytes = self.job(1, 1).plan.read_memory_bytes or 0

    def bar(self) -> str:
        return f"an AU of {au_bar_percent(self._workload):g}%"

    def share_of_bar(self, result: Result) -> float:
        busy_percent = min(result.train.au_percent or 0, result.train.busy_percent or 0)
        return busy_percent / (au_bar_percent(self._workload) or 1)

    def passes(self, result: Result) -> bool:
        return _passes(result)

    def job(self, load: float, length: int) -> TrialRun | LoaderTrial:
        workload = self._workload
        if self._cursor.position:  # An earlier trial has generated it.
            workload = workload.override({"workflow.generate_data": False})
        seconds = length * float(self.settings.trial_seconds or TRIAL_SECONDS)
        if load == length == 1 and (share := self.settings.expected_load or 1) < _STARVED:
            workload, seconds = workload.override({"train.epochs": 1}), share * seconds
        hosts = planned_hosts(self.settings, int(load))
        return _trial_run(self.settings, workload, hosts, seconds, self._cursor)

    def describe(self, load: float) -> str:
        return counted(int(load), "accelerator")

    def ceiling(self, current: Session, done: Sequence[Tried[Result]]) -> Ceiling:
        """Each trial tells more of the dataset's size and of the ranks' memory."""
        dataset, most = self._workload.dataset, self.settings.max_accelerators
        samples = dataset.num_files_train * dataset.num_samples_per_file
        steps = least_steps(self._workload)
        if self.settings.loader is not None:  # Its start takes a batch, and its size is unknown.
            samples, steps = LARGEST, steps + 1
        rank_bytes, free_bytes = RANK_BYTES, dict[str, int]()
        for result in (trial.result for trial in done if not trial.result.error):
            plan = result.plan
            if plan.samples_left_out or not result.loader:
                samples = (
                    plan.steps_per_epoch * plan.ranks * plan.batch_size + plan.samples_left_out
                )
            if result.loader:
                rank_bytes = result.loader.memory_bytes or rank_bytes
                continue
            self._buffer_bytes = plan.read_memory_bytes or self._buffer_bytes
            hosts = result.host_figures.to_pylist()
            rank_bytes = max(host["rank_memory_bytes"] for host in hosts)
            free_bytes |= {
                host["host"]: available + host["ranks"] * host["rank_memory_bytes"]
                for host in hosts
                if (available := host["memory_available_bytes"]) is not None
            }
        count = min(max(1, samples // (steps * self._workload.reader.batch_size)), MOST_LOAD)
        if self._too_many:
            below = (int(each.load) for each in done if each.load < self._too_many)
            count = min(count, (max(below, default=0) + self._too_many) // 2)
        reason = f"the dataset is too small to give more of them {steps} steps: add files"
        if self._too_many:
            reason = f"at {self._too_many:,} the loader gives some rank too few batches: add files"
        ceiling = Ceiling(count, "dataset", reason)
        if most and most <= count:
            ceiling = Ceiling(most, "max_accelerators", "--max-accelerators allows no more")
        # Fast storage never fills all of a rank's buffers, and a saturated one does.
        return on_these_hosts(current, ceiling, rank_bytes + self._buffer_bytes, free_bytes)

    def lowers_ceiling(self, load: float, error: RaydlioError) -> bool:
        if load > 1 and isinstance(error.__cause__ or error, TooFewBatchesError):
            self._too_many = int(load)
            return True
        return False

    def limit_of(self, diagnosis: Diagnosis) -> str:
        return (
            "loader" if diagnosis.bottleneck.startswith("loader_") else super().limit_of(diagnosis)
        )

    def record(
        self,
        fields: RecordFields,
        kind: str,
        done: Sequence[Tried[Result]],
        answer: Answer[Result] | None,
    ) -> MaxSearch:
        search = MaxSearch(**fields, **_search_fields(self.settings, self._workload, done))
        if not answer:
            return search
        most, bar = int(answer.best.load) if answer.best else 0, self.bar()
        if answer.failed and not answer.reason:
            who = self.describe(most) if most else "Not even one accelerator"
            summary = f"{who} can hold {bar}; at {answer.failed.load:,} {answer.cause}."
        else:
            who = f"At least {self.describe(most)} can hold" if most else "No trial held"
            summary = f"{who} {bar}; {answer.reason}."
        fed: float = most
        if not most and (one := answer.failed) and one.load == 1 and not one.result.error:
            fed = min(_NEARLY_ONE, self.share_of_bar(one.result))
        found = {"max_accelerators": most, "accelerators_fed": fed, **answer.common_fields()}
        return replace(search, summary=summary, **found)


class TrainingSweeper(Sweeper[TrainingSettings, Result]):
    def __init__(
        self,
        settings: TrainingSettings,
        new_job: Callable[[TrainingSettings], Job[Result]],
        trial_seconds: float | None,
    ) -> None:
        super().__init__(settings, new_job, None)
        self._settings, self._seconds = settings, trial_seconds or TRIAL_SECONDS
        self._cursor = Cursor()
        self._settings_of: dict[int, TrainingSettings] = {}
        """By the identity of a trial's swept values, which may look alike once they are masked."""

    def with_keys(
        self, settings: TrainingSettings, keys: Mapping[str, Any]
    ) -> tuple[TrainingSettings, dict[str, Any]]:
        given = {
            arguments.argument_name(key): arguments.typed(value)
            for key, value in keys.items()
            if key.startswith(arguments.PREFIX)
        }
        if settings.loader is None and given:
            raise UsageError(
                f"{arguments.PREFIX}{next(iter(given))} needs a loader, and none is given",
                "Add --loader MODULE:FUNCTION, or sweep a key such as reader.read_threads.",
            )
        if settings.loader is None:
            return super().with_keys(settings, keys)
        swept = arguments.as_settings(arguments.shown(given))
        others = {k: v for k, v in keys.items() if not k.startswith(arguments.PREFIX)}
        for key, value in others.items():
            understood = as_understood(settings.chosen, key, value)
            if not all(each.startswith(_OF_A_LOADER) for each in understood):
                raise UsageError(
                    f"{key} has no effect on your own loader",
                    f"Sweep one of its function's keywords, as {arguments.PREFIX}NAME=A,B.",
                )
            swept |= understood
        if others:
            settings = settings.with_workload(settings.chosen.override(others))
        return replace(settings, loader_args=settings.loader_arguments | given), swept

    def flag(self, key: str, value: Any) -> str:
        if key.startswith(arguments.PREFIX):
            return arguments.flag_of(key.removeprefix(arguments.PREFIX), value)
        return super().flag(key, value)

    def job(self, settings: TrainingSettings, swept: Mapping[str, Any]) -> TrialRun | LoaderTrial:
        if arguments.SETTING in swept:
            hint = f"Sweep each by its name, as {arguments.PREFIX}num_workers=2,4,8."
            raise UsageError(f"{arguments.SETTING} holds all of a loader's arguments", hint)
        if settings.loader is not None and "batch_size" in swept:
            hint = f"Sweep its function's own keyword, as {arguments.PREFIX}batch_size=A,B."
            raise UsageError("--batch-size only counts the samples of your own loader", hint)
        if settings.duration or settings.on_error != "stop":
            raise UsageError(
                "a sweep's short trials take neither --duration nor --on-error",
                "Set their length with --trial-seconds, or use a full run for each value.",
            )
        for key in swept:
            if key.partition(".")[0] in _NOT_IN_TRIALS:
                raise UsageError(
                    f"{key} has no effect on a trial, which only trains",
                    "Use a full run for each value.",
                )
            if key in _LOCATIONS and settings.data_dir is not None:
                raise UsageError(
                    f"{key} has no effect beside --data-dir, so every trial would read one place",
                    "Leave out --data-dir, or sweep data_dir.",
                )
        self._settings_of[id(swept)] = settings
        workload, hosts = _for_trials(settings.chosen), settings.planned_hosts()
        return _trial_run(settings, workload, hosts, self._seconds, self._cursor)

    def passes(self, result: Result) -> bool:
        return _passes(result)

    def record(
        self, fields: RecordFields, kind: str, keys: Sequence[str], done: Sequence[Tried[Result]]
    ) -> Sweep:
        """Its workload and its place are those of the best trial, once there is one."""

        def of(settings: TrainingSettings) -> Sweep:
            shared = _search_fields(settings, _for_trials(settings.chosen), done)
            return Sweep(**fields, **shared, keys=tuple(keys))

        if fields["status"] != "completed":
            return of(self._settings)
        index = _cheapest_to_pass(done)
        best, flags = _trial(done[index]), self.flags(done[index].settings)
        lead = "The cheapest setting that meets the bar is"
        if len({_load(each) for each in done if not each.result.error}) > 1:
            lead = "The highest load that meets the bar, at the least cost, is"
        summary = (
            f"{lead if best.passed else 'No trial meets the bar; the best has'} "
            f"{flags or 'the default'}: busy {best.busy_percent:.2f}%, "
            f"AU {best.au_percent:.2f}%, {three_digits(best.samples_per_s or 0)} samples/s."
        )
        sweep = of(self._settings_of[id(done[index].settings)])
        return replace(sweep, summary=summary, best=index, best_flags=flags)


def _cheapest_to_pass(done: Sequence[Tried[Result]]) -> int:
    """At the highest load that any trial held. If none passed, the fastest."""
    rates = [_steady_samples_per_s(_trial(each)) for each in done]
    if not (among := [index for index, each in enumerate(done) if each.passed]):
        return best_trial(done, rates)
    most, settings = max(_load(done[index]) for index in among), [each.settings for each in done]
    among = cheapest([index for index in among if _load(done[index]) == most], settings)
    # What is left differs only in values that state no amount, so measured costs decide.
    among = nearly_best(among, lambda index: 1 / _cores(done[index].result), _SAME_CPU)
    return first_by_name(nearly_best(among, lambda index: rates[index] or 0), settings)


def _load(tried: Tried[Result]) -> tuple[float, ...]:
    """The accelerators, the samples a second that each asks for, and the swept size of those."""
    plan, workload = (
        tried.result.plan,
        Workload.from_dict({"train": tried.result.workload["train"]}),
    )
    step_s = workload.train.computation_time.mean_s
    size_bytes = tried.settings.get("dataset.record_length_bytes", 0)
    return plan.ranks, plan.batch_size / step_s if step_s else 0, size_bytes


def _cores(result: Result) -> float:
    """Those that a loader needs for an accelerator. Below a tenth of one, a difference is noise."""
    return max(0.1, (result.loader and result.loader.cores_needed) or 0)


def _for_trials(workload: Workload) -> Workload:
    notes = list(workload.notes)
    if not workload.reader.evict:
        workload = workload.override({"reader.evict": True})
        notes.append("reader.evict is on, so that no trial reads another's cache")
    if workload.workflow.evaluation or workload.workflow.checkpoint:
        notes.append("trials only train, with no evaluation or checkpoints")
    return replace(workload, notes=tuple(notes))


def _trial_run(
    settings: TrainingSettings,
    workload: Workload,
    hosts: Sequence[HostPlan],
    seconds: float,
    cursor: Cursor,
) -> TrialRun | LoaderTrial:
    if settings.loader is not None:
        loader, data = (settings.loader, settings.loader_arguments), settings.loader_data
        return LoaderTrial(*loader, workload, hosts, data, seconds, cursor, probes=settings.probe)
    return TrialRun(
        workload,
        hosts,
        settings.data,
        seconds,
        cursor,
        settings.client_host_memory_in_gb,
        calibrates=settings.calibrate,
        probes=settings.probe,
    )


def _passes(result: Result) -> bool:
    return bool(result.train.meets_bar)


def _search_fields(
    settings: TrainingSettings, workload: Workload, done: Sequence[Tried[Result]]
) -> dict[str, Any]:
    """Those of a `TrainingSearch`."""
    loader = None if settings.loader is None else loader_name(settings.loader)
    if loader:
        workload = workload.override({"model.name": loader})
    return {
        "loader": loader,
        "loader_arguments": arguments.shown(settings.loader_arguments),
        "data_dir": "" if loader and not settings.loader_data else settings.data.uri,
        "au_bar_percent": au_bar_percent(workload),
        "trials": tuple(map(_trial, done)),
        "method": " and ".join(sorted({describe_method(each.result.plan) for each in done})),
        "warnings": first_warnings(done),
        "accelerator_type": workload.accelerator,
        "workload": workload.to_dict(),
    }


def _trial(tried: Tried[Result]) -> TrainingTrial:
    result = tried.result
    evidence = None if result.error else result.evidence or result.loader
    return TrainingTrial(
        **tried.common_fields(),
        accelerators=result.plan.ranks,
        settings=dict(tried.settings),
        au_percent=result.train.au_percent,
        sustained_percent=evidence.sustained_percent if evidence else None,
        busy_percent=result.train.busy_percent,
        samples_per_s=result.train.samples_per_s,
        bytes_per_s=result.train.bytes_per_s,
        read_bytes_per_s=result.train.read_bytes_per_s,
    )


def _steady_samples_per_s(trial: TrainingTrial) -> float | None:
    """Its throughput, less what read-ahead added to it."""
    share = min(1.0, (trial.busy_percent or 100) / (trial.au_percent or 100))
    return None if trial.samples_per_s is None else trial.samples_per_s * share
