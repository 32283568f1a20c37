"""`find-max`: the most accelerators that stay above the AU bar."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple, Unpack

from raydlio.config.locations import PathLike, data_location
from raydlio.config.ranges import positive_seconds
from raydlio.config.workload import Workload
from raydlio.dataset.own.inspection import training_workload
from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.training.plan import Plan, au_bar_percent
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.trial import (
    TRIAL_SECONDS,
    TrialRun,
    evicting,
    least_steps,
    require_trial_seconds,
)
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.results.base import Diagnosis
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.session import Session, session
from raydlio.studies.search.algorithm import Attempt, TrialOutcome, bracket, next_attempt
from raydlio.studies.search.result import Limit, MaxSearch, Trial
from raydlio.studies.search.trials import SearchFields, Trials
from raydlio.units import MIB, counted, format_bytes

_CONFIRMING_FACTOR = 3
_READING_SHARE = 0.75  # Of a trial's time. The rest starts its ranks.
_RANK_BYTES = 160 * MIB  # Without its buffers, until a trial has measured one.
_OF_THE_CLIENTS = ("client_cpu", "barrier", "straggler")


def find_max(
    workload: Workload | None = None,
    *,
    batch_size: int | None = None,
    step_time: float | None = None,
    data_dir: PathLike | None = None,
    max_accelerators: int | None = None,
    results_dir: PathLike | None = None,
    trial_seconds: float = TRIAL_SECONDS,
    client_host_memory_in_gb: float | None = None,
    probe: bool = True,
    max_seconds: float | None = None,
    **options: Unpack[LaunchOptions],
) -> MaxSearch:
    """Search in short trials on one cluster, and save them.

    No trial begins that would end after about `max_seconds`. The answer is then a lower bound.
    Raises as `run` does; an error's `result` is the search so far.
    """
    launch = Launch(**options)
    require_trial_seconds(trial_seconds)
    if max_seconds is not None and max_seconds != math.inf:
        positive_seconds(max_seconds, "--max-seconds")
    deadline = time.monotonic() + (max_seconds or math.inf)
    if max_accelerators is not None:
        launch.ranks(max_accelerators, "--max-accelerators")
    workload = training_workload(
        workload, data_dir, launch, batch_size=batch_size, step_time=step_time
    )
    if not workload.train.computation_time.mean_s:
        raise ConfigError(
            "train.computation_time is 0, so no storage can keep an accelerator busy",
            "Set it, or choose an accelerator with --accelerator-type.",
        )
    workload, data = evicting(workload), data_location(workload, data_dir)

    def job(workload: Workload, attempt: Attempt) -> TrialRun:
        seconds = trial_seconds * (_CONFIRMING_FACTOR if attempt.confirming else 1)
        hosts = planned_hosts(launch, attempt.accelerators)
        return TrialRun(workload, hosts, data, seconds, client_host_memory_in_gb)

    smallest = job(workload, Attempt(1))  # Refuses what it can before a cluster starts.
    with session(launch, workload) as current:
        trials = Trials(current, workload, results_dir, "find-max", [smallest])
        limits = _Limits(current, workload, smallest.plan, max_accelerators)

        def work() -> None:
            each, took_s = workload, 0.0
            while attempt := next_attempt(
                _outcomes(trials, workload), limits.ceiling().accelerators
            ):
                began = time.monotonic()
                if trials.done and began + _next_s(took_s, trials.done[-1], attempt) > deadline:
                    limits.ran_out_of_time = True
                    return
                trial, count = job(each, attempt), attempt.accelerators
                trial.probes = probe  # Any failure may turn out to be the smallest.
                label = counted(count, "accelerator") + (", to confirm" * attempt.confirming)
                limits.learn(trials.run(trial, label, {}, attempt.confirming))
                each = workload.override({"workflow.generate_data": False})
                took_s = time.monotonic() - began

        def conclude(common: SearchFields) -> MaxSearch:
            answer = _NO_ANSWER
            if common["status"] == "completed":
                answer = _answer(trials, workload, limits)
            return MaxSearch(**common, **answer)

        return trials.conduct(work, conclude, data.uri)


def _next_s(took_s: float, last: Trial, attempt: Attempt) -> float:
    """At the worst the storage is saturated, and a trial's time grows with its reads."""
    longer = _CONFIRMING_FACTOR if attempt.confirming and not last.confirming else 1
    return took_s * max(1, longer * attempt.accelerators / last.accelerators * _READING_SHARE)


class _Ceiling(NamedTuple):
    accelerators: int
    limit: Limit
    reason: str


class _Limits:
    """What bounds a search beside the storage. Each trial tells more of it."""

    def __init__(self, current: Session, workload: Workload, plan: Plan, most: int | None) -> None:
        self._session, self._workload, self._most = current, workload, most
        dataset, reading = workload.dataset, plan.reading
        self._samples = dataset.num_files_train * dataset.num_samples_per_file
        self._buffer_bytes = reading.reads_in_flight * reading.request_bytes
        self._rank_bytes = _RANK_BYTES + self._buffer_bytes
        self._free_bytes: dict[str, int] = {}
        self.ran_out_of_time = False
        self.seen: dict[int, _Ceiling] = {}
        """By their counts. Free memory changes, so the latest may not be the one that held."""

    def learn(self, result: Result) -> None:
        if result.error:
            return
        plan, hosts = result.plan, result.host_figures.to_pylist()
        self._samples = plan.steps_per_epoch * plan.ranks * plan.batch_size + plan.samples_left_out
        # Fast storage never fills all of a rank's buffers, and a saturated one does.
        self._rank_bytes = max(host["rank_memory_bytes"] for host in hosts) + self._buffer_bytes
        for host in hosts:
            if (available := host["memory_available_bytes"]) is not None:
                used = host["ranks"] * host["rank_memory_bytes"]
                self._free_bytes[host["host"]] = available + used

    def ceiling(self) -> _Ceiling:
        self._session.connect()
        from raydlio.launch.cluster.capacity import most_ranks

        steps = least_steps(self._workload)
        count = max(1, self._samples // (steps * self._workload.reader.batch_size))
        reason = f"the dataset is too small to give more of them {steps} steps: add files"
        ceiling = _Ceiling(count, "dataset", reason)
        if self._most and self._most <= count:
            ceiling = _Ceiling(self._most, "max_accelerators", "--max-accelerators allows no more")
        count, obstacle = most_ranks(
            self._session.launch, ceiling.accelerators, self._rank_bytes, self._free_bytes
        )
        each = format_bytes(self._rank_bytes)
        if obstacle == "memory":
            if not count:
                raise UsageError(
                    f"the first host lacks the free memory for one rank of {each}",
                    "Free some memory, or lower reader.buffer_budget_bytes.",
                )
            reason = f"the hosts' memory holds no more ranks of {each}: add hosts"
            ceiling = _Ceiling(count, "clients", reason)
        elif obstacle:  # With no host at all, the first trial says what is wrong.
            ceiling = _Ceiling(max(count, 1), "clients", "the hosts have no more slots: add hosts")
        self.seen[ceiling.accelerators] = ceiling
        return ceiling


def _outcomes(trials: Trials, workload: Workload) -> list[TrialOutcome]:
    def share(trial: Trial) -> float:
        if trial.busy_percent is None:
            return 0.5  # Failed requests tell nothing of the capacity, so halve.
        return trial.busy_percent / (au_bar_percent(workload) or 1)

    return [TrialOutcome(t.accelerators, t.confirming, t.passed, share(t)) for t in trials.done]


_NO_ANSWER: dict[str, Any] = {
    "summary": "",
    "max_accelerators": None,
    "limited_by": None,
    "confirmed": False,
    "diagnosis": None,
}


def _limit(diagnosis: Diagnosis) -> Limit:
    """The storage is blamed only on evidence."""
    if diagnosis.blames_storage:
        return "storage"
    return "clients" if diagnosis.bottleneck in _OF_THE_CLIENTS else "unknown"


def _answer(trials: Trials, workload: Workload, limits: _Limits) -> dict[str, Any]:
    outcomes = _outcomes(trials, workload)
    most, failed = bracket(outcomes)
    bar = f"an AU of {au_bar_percent(workload):g}%"
    diagnosis = trials.done[outcomes.index(failed)].diagnosis if failed else None
    if failed and diagnosis and failed.accelerators == most + 1:
        limit = _limit(diagnosis)
        what = (
            "AU fell short, for no known reason"
            if limit == "unknown"
            else f"the {limit} fell behind"
        )
        who = counted(most, "accelerator") if most else "Not even one accelerator"
        summary = f"{who} can hold {bar}; at {failed.accelerators:,} {what}."
    else:
        _, limit, reason = limits.seen[min(limits.seen, key=lambda count: abs(count - most))]
        if limits.ran_out_of_time and (failed or most not in limits.seen):
            limit, reason = "time", "the time ran out before the search did"
        who = f"At least {counted(most, 'accelerator')} can hold" if most else "No trial held"
        summary = f"{who} {bar}; {reason}."
    return {
        "summary": summary,
        "max_accelerators": most,
        "limited_by": limit,
        "confirmed": any(trial.passed and trial.confirming for trial in trials.done),
        "diagnosis": diagnosis,
    }
