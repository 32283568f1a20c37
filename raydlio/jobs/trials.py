"""Short runs, one after another on one cluster, as `find-max` and `--sweep` make them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from raydlio.config.environment import collect_environment
from raydlio.config.workload import Workload
from raydlio.errors import Interrupted, RaydlioError, RunError, StorageError, UsageError
from raydlio.jobs.recording import Folder, timestamp
from raydlio.jobs.session import Session
from raydlio.jobs.training import Training
from raydlio.metrics.doubts import Doubt
from raydlio.plan.hosts import HostPlan
from raydlio.plan.shards import Files, Shard
from raydlio.plan.training import Plan, au_bar_percent, shuffle_seed
from raydlio.report.folder import ResultsFolder, to_json
from raydlio.report.result import Failure, Result, Status
from raydlio.report.search import SEARCH_FILE, Search, Trial

TRIAL_SECONDS = 10.0
_MIN_STEPS = 12
_LEAST_MEASURED_STEPS = 4
_TRAINING_ONLY = {"workflow.evaluation": False, "workflow.checkpoint": False}

Found = TypeVar("Found", bound=Search)


def require_trial_seconds(seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise UsageError(f"--trial-seconds is {seconds}", "Give a finite number above 0.")


def evicting(workload: Workload) -> Workload:
    if workload.reader.evict:
        return workload
    notes = (*workload.notes, "reader.evict is on, so that no trial reads another's cache")
    return replace(workload.override({"reader.evict": True}), notes=notes)


def excluded_steps(workload: Workload) -> int:
    return workload.output.metric.exclude_start_steps + workload.output.metric.exclude_end_steps


def least_steps(workload: Workload) -> int:
    """The shortest epoch that is worth judging."""
    return excluded_steps(workload) + _LEAST_MEASURED_STEPS


class TrialRun(Training):
    """The workload's training, cut down to about `seconds` of compute and never made longer."""

    is_trial = True
    position = 0
    """The first sample, in one order of the dataset, that earlier trials have not read."""

    def __init__(
        self,
        workload: Workload,
        hosts: Sequence[HostPlan],
        data_dir: Folder | None,
        seconds: float,
        host_memory_gib: float | None = None,
    ) -> None:
        self._most_steps = workload.train.total_training_steps
        self._whole = workload.override({**_TRAINING_ONLY, "train.total_training_steps": -1})
        self._seconds = seconds
        super().__init__(self._whole, hosts, data_dir, host_memory_gib)

    def _plan(
        self, hosts: Sequence[HostPlan], real_memory_bytes: int | None = None, **samples: int | None
    ) -> Plan:
        self.workload = whole = self._whole
        plan = super()._plan(hosts, real_memory_bytes, **samples)
        wanted = steps = plan.steps_per_epoch
        if step_s := whole.train.computation_time.mean_s:
            wanted = max(_MIN_STEPS, math.ceil(self._seconds / step_s))
            # Readers that are far ahead take a while to settle.
            ahead = plan.reading.read_ahead_samples // plan.batch_size
            wanted = max(wanted, 2 * min(ahead, wanted)) + excluded_steps(whole)
        steps = min(steps, wanted, self._most_steps if self._most_steps > 0 else steps)
        epochs = min(plan.epochs, round(wanted / steps))
        self.workload = whole.override(
            {"train.total_training_steps": steps, "train.epochs": epochs}
        )
        return super()._plan(hosts, real_memory_bytes, **samples)

    def _deal(self, files: Files, samples_per_rank: int, epoch: int) -> Callable[[int], Shard]:
        """Eviction clears only the clients' cache. To miss the storage's own as well, go on from
        where the last trial stopped, and start again only at the dataset's end."""
        first = -(-self.position // samples_per_rank)
        if (first + self.ranks) * samples_per_rank > files.samples:
            first = 0
        self.position = (first + self.ranks) * samples_per_rank
        shard = files.deal(samples_per_rank, shuffle_seed(self.workload, 1))
        return lambda rank: shard(first + rank)


class Trials:
    def __init__(
        self, session: Session, workload: Workload, results_dir: Folder | None, name: str
    ) -> None:
        self._session, self._workload = session, workload
        results_dir = results_dir or workload.output.folder or "results"
        name = f"{workload.model.name[:50]}-{name}"
        self._folder = ResultsFolder(results_dir, name, session.environment)
        self._position = 0
        self._warnings: dict[str, Doubt] = {}
        self.done: list[Trial] = []
        if workload.workflow.evaluation or workload.workflow.checkpoint:
            session.observer.note("note: trials only train, with no evaluation or checkpoints")

    def run(
        self, job: TrialRun, label: str, settings: Mapping[str, Any], confirming: bool = False
    ) -> Result:
        session, number = self._session, len(self.done) + 1
        # A swept key may be one of those that become the ranks' variables.
        session.environment = collect_environment(
            exports=session.launch.env, env_file=session.launch.env_file, workload=job.workload
        )
        session.observer.note(f"trial {number}: {label}")
        job.position = self._position
        folder = ResultsFolder(self._folder.path, f"trial{number:02}", session.environment)
        result = job.execute(session, folder)
        self._position = job.position
        self.done.append(trial := _trial(result, settings, confirming))
        for doubt in result.warnings:
            self._warnings.setdefault(
                doubt.code, replace(doubt, message=f"In trial {number}: {doubt.message}")
            )
        verdict = "passed" if trial.passed else f"failed ({trial.diagnosis.bottleneck})"
        session.observer.note(f"trial {number}: AU {trial.au_percent:.2f}%, {verdict}")
        return result

    def conduct(
        self, work: Callable[[], None], conclude: Callable[..., Found], data_dir: str
    ) -> Found:
        """Do the work, and save what `conclude` makes of the fields of `Search`, however it ends.

        A usage error in the first trial leaves nothing behind.
        """
        started_at = timestamp()
        status: Status = "completed"
        failure: Failure | None = None
        ending: RunError | Interrupted | None = None
        try:
            work()
        except KeyboardInterrupt as interrupt:
            failure = Failure(message=str(interrupt) or "interrupted")
            status, ending = "interrupted", Interrupted(failure.message)
        except RaydlioError as error:
            if isinstance(error, UsageError) and not self.done:
                self._folder.discard()
                raise
            failure = Failure(
                message=f"trial {len(self.done) + 1}: {error.message}",
                hint=error.hint,
                ranks=tuple(map(asdict, error.culprits)),
            )
            status, ending = "failed", RunError(failure.message, failure.hint)
            ending.culprits = error.culprits
        found = conclude(
            status=status,
            error=failure,
            results_path=self._folder.path,
            started_at=started_at,
            ended_at=timestamp(),
            data_dir=data_dir,
            au_bar_percent=au_bar_percent(self._workload),
            trials=tuple(self.done),
            warnings=tuple(self._warnings.values()),
            accelerator_type=self._workload.accelerator,
            workload=self._workload.to_dict(),
        )
        try:
            self._folder.write(SEARCH_FILE, to_json(found).encode())
        except StorageError as error:
            ending = ending or RunError(f"the search was not saved: {error.message}", error.hint)
        if ending:
            ending.result = found
            raise ending
        return found


def _trial(result: Result, settings: Mapping[str, Any], confirming: bool) -> Trial:
    assert result.evidence
    return Trial(
        accelerators=result.plan.ranks,
        settings=dict(settings),
        au_percent=result.train.au_percent or 0.0,
        sustained_percent=result.evidence.sustained_percent,
        passed=result.diagnosis.bottleneck == "none",
        confirming=confirming,
        samples_per_s=result.train.samples_per_s or 0.0,
        bytes_per_s=result.train.bytes_per_s or 0.0,
        diagnosis=result.diagnosis,
        results_path=result.results_path,
    )
