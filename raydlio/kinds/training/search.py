"""Training in short trials: the search for the most accelerators, and sweeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydlio.config.host_plan import HostPlan
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.training.plan import au_bar_percent, describe_method
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.search_result import MaxSearch, Sweep, TrainingTrial
from raydlio.kinds.training.settings import TrainingSearchSettings, TrainingSettings
from raydlio.kinds.training.trial import Cursor, TrialRun, least_steps
from raydlio.results.base import RecordFields
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.job import Job
from raydlio.runner.session import Session
from raydlio.runner.trials import (
    RANK_BYTES,
    Answer,
    Ceiling,
    LoadAxis,
    Sweeper,
    Tried,
    best_trial,
    describe_settings,
    first_warnings,
    on_these_hosts,
)
from raydlio.units import counted

TRIAL_SECONDS = 10.0
_NOT_IN_TRIALS = ("checkpoint", "evaluation", "workflow", "checkpoint_folder")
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
        if not self._workload.train.computation_time.mean_s:
            raise ConfigError(
                "train.computation_time is 0, so no storage can keep an accelerator busy",
                "Set it, or choose an accelerator with --accelerator-type.",
            )
        reading = self.job(1, 1).plan.reading
        self._buffer_bytes = reading.reads_in_flight * reading.request_bytes

    def bar(self) -> str:
        return f"an AU of {au_bar_percent(self._workload):g}%"

    def share_of_bar(self, result: Result) -> float:
        busy_percent = min(result.train.au_percent or 0, result.train.busy_percent or 0)
        return busy_percent / (au_bar_percent(self._workload) or 1)

    def passes(self, result: Result) -> bool:
        return _passes(result)

    def job(self, load: float, length: int) -> TrialRun:
        workload = self._workload
        if self._cursor.position:  # An earlier trial has generated it.
            workload = workload.override({"workflow.generate_data": False})
        seconds = length * float(self.settings.trial_seconds or TRIAL_SECONDS)
        hosts = planned_hosts(self.settings, int(load))
        return _trial_run(self.settings, workload, hosts, seconds, self._cursor)

    def describe(self, load: float) -> str:
        return counted(int(load), "accelerator")

    def ceiling(self, current: Session, done: Sequence[Tried[Result]]) -> Ceiling:
        """Each trial tells more of the dataset's size and of the ranks' memory."""
        dataset, most = self._workload.dataset, self.settings.max_accelerators
        samples = dataset.num_files_train * dataset.num_samples_per_file
        rank_bytes, free_bytes = RANK_BYTES, dict[str, int]()
        for result in (trial.result for trial in done if not trial.result.error):
            plan, hosts = result.plan, result.host_figures.to_pylist()
            samples = plan.steps_per_epoch * plan.ranks * plan.batch_size + plan.samples_left_out
            rank_bytes = max(host["rank_memory_bytes"] for host in hosts)
            free_bytes |= {
                host["host"]: available + host["ranks"] * host["rank_memory_bytes"]
                for host in hosts
                if (available := host["memory_available_bytes"]) is not None
            }
        steps = least_steps(self._workload)
        count = max(1, samples // (steps * self._workload.reader.batch_size))
        reason = f"the dataset is too small to give more of them {steps} steps: add files"
        ceiling = Ceiling(count, "dataset", reason)
        if most and most <= count:
            ceiling = Ceiling(most, "max_accelerators", "--max-accelerators allows no more")
        # Fast storage never fills all of a rank's buffers, and a saturated one does.
        return on_these_hosts(current, ceiling, rank_bytes + self._buffer_bytes, free_bytes)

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
        return replace(search, summary=summary, max_accelerators=most, **answer.common_fields())


class TrainingSweeper(Sweeper[TrainingSettings, Result]):
    def __init__(
        self,
        settings: TrainingSettings,
        new_job: Callable[[TrainingSettings], Job[Result]],
        trial_seconds: float | None,
    ) -> None:
        self._settings, self._seconds = settings, trial_seconds or TRIAL_SECONDS
        self._cursor = Cursor()
        self._settings_of: dict[str, TrainingSettings] = {}

    def job(self, settings: TrainingSettings, swept: Mapping[str, Any]) -> TrialRun:
        if settings.loader is not None:
            raise UsageError("--loader cannot go with --sweep", "Use a full run for each value.")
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
        self._settings_of[describe_settings(swept)] = settings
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
        index = best_trial(done, [_steady_samples_per_s(_trial(each)) for each in done])
        best = _trial(done[index])
        lead = "The best trial that meets the bar"
        summary = (
            f"{lead if best.passed else 'No trial meets the bar; the best'} has "
            f"{describe_settings(best.settings)}: busy {best.busy_percent:.2f}%, "
            f"AU {best.au_percent:.2f}%, {best.samples_per_s:,.1f} samples/s."
        )
        return replace(
            of(self._settings_of[describe_settings(best.settings)]), summary=summary, best=index
        )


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
) -> TrialRun:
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
    return {
        "data_dir": settings.data.uri,
        "au_bar_percent": au_bar_percent(workload),
        "trials": tuple(map(_trial, done)),
        "method": " and ".join(sorted({describe_method(each.result.plan) for each in done})),
        "warnings": first_warnings(done),
        "accelerator_type": workload.accelerator,
        "workload": workload.to_dict(),
    }


def _trial(tried: Tried[Result]) -> TrainingTrial:
    result = tried.result
    evidence = None if result.error else result.evidence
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
