"""`run --sweep`: a short trial for each value of a key, or each combination of several."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from raydlio.config.locations import PathLike, data_location
from raydlio.config.workload import Workload
from raydlio.dataset.own.inspection import training_workload
from raydlio.errors import RunError, UsageError
from raydlio.kinds.training.trial import TRIAL_SECONDS, TrialRun, evicting, require_trial_seconds
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.session import session
from raydlio.studies.search.result import ACCELERATORS, Sweep, Trial
from raydlio.studies.search.trials import SearchFields, Trials
from raydlio.studies.search.view import describe_settings

_MAX_TRIALS = 1000
_TIE = 0.99
_NOT_IN_TRIALS = ("checkpoint", "evaluation", "workflow")
_LOCATIONS = ("dataset.data_folder", "storage.storage_root")
_HINT = "Write --sweep key=a,b,c, such as --sweep reader.read_threads=2,4,8."


def sweep(
    workload: Workload | None = None,
    settings: Mapping[str, Iterable[Any]] | None = None,
    *,
    batch_size: int | None = None,
    step_time: float | None = None,
    data_dir: PathLike | None = None,
    num_accelerators: int | None = None,
    results_dir: PathLike | None = None,
    trial_seconds: float = TRIAL_SECONDS,
    client_host_memory_in_gb: float | None = None,
    calibrate: bool = False,
    probe: bool = True,
    **options: Unpack[LaunchOptions],
) -> Sweep:
    """`settings` gives the values for workload keys, or for `num_accelerators`.

    With no workload, the files in `data_dir` are inspected and only read, as for `run`.
    Every combination is checked before the first runs. Raises as `run` does; an error's `result`
    is the sweep so far.
    """
    launch, combinations = Launch(**options), _combinations(settings or {})
    require_trial_seconds(trial_seconds)
    workload = evicting(
        training_workload(workload, data_dir, launch, batch_size=batch_size, step_time=step_time)
    )
    jobs: list[tuple[TrialRun, dict[str, Any]]] = []
    for values in combinations:
        shown = {ACCELERATORS: _count(values.pop(ACCELERATORS))} if ACCELERATORS in values else {}
        ranks = launch.ranks(shown.get(ACCELERATORS, num_accelerators), "--num-accelerators")
        for key, value in values.items():
            shown |= _as_understood(workload, key, value)
        if data_dir is not None and (moot := [key for key in _LOCATIONS if key in shown]):
            raise UsageError(
                f"{moot[0]} has no effect beside --data-dir, so every trial would read one place",
                "Leave out --data-dir.",
            )
        hosts = planned_hosts(launch, ranks)
        swept = workload.override(values)
        data = data_location(swept, data_dir)
        job = TrialRun(swept, hosts, data, trial_seconds, client_host_memory_in_gb)
        job.calibrates, job.probes = calibrate, probe
        jobs.append((job, shown))

    with session(launch, workload) as current:
        trials = Trials(current, workload, results_dir, "sweep", [job for job, _ in jobs])

        def work() -> None:
            for job, shown in jobs:
                trials.run(job, describe_settings(shown), shown)
            if not trials.any_completed:
                cause = trials.done[-1].diagnosis
                raise RunError(f"no trial completed: {cause.evidence[0]}", cause.next_step)

        def conclude(common: SearchFields) -> Sweep:
            best, summary = None, ""
            if common["status"] == "completed":
                best = _best(trials.done)
                summary = _summary(trials.done[best])
            return Sweep(**common, summary=summary, keys=tuple(jobs[0][1]), best=best)

        return trials.conduct(work, conclude, jobs[0][0].data.uri)


def _combinations(settings: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    if not settings:
        raise UsageError("there is nothing to sweep", _HINT)
    lists = {}
    for key, values in settings.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        lists[key] = list(values) if is_list else []
        if not lists[key]:
            raise UsageError(f"the sweep of {key} has no list of values", _HINT)
    if (count := math.prod(map(len, lists.values()))) > _MAX_TRIALS:
        raise UsageError(f"this sweep has {count:,} trials", f"Keep it to {_MAX_TRIALS:,}.")
    return [dict(zip(lists, each, strict=True)) for each in itertools.product(*lists.values())]


def _count(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _as_understood(workload: Workload, key: str, value: Any) -> Mapping[str, Any]:
    """Under the key's current spelling, typed, and with a secret masked."""
    understood = replace(workload, overrides={}).override({key: value}).overrides
    if not understood or any(name.partition(".")[0] in _NOT_IN_TRIALS for name in understood):
        raise UsageError(
            f"{key} has no effect on a trial, which only trains", "Use a full run for each value."
        )
    return understood


def _best(trials: Sequence[Trial]) -> int:
    """The first of those with the most throughput, less what read-ahead added to it."""
    any_passed = any(trial.passed for trial in trials)
    rates = {
        index: t.samples_per_s * min(1.0, (t.sustained_percent or 100) / (t.au_percent or 100))
        for index, t in enumerate(trials)
        if t.passed == any_passed and t.samples_per_s is not None
    }
    return next(index for index, rate in rates.items() if rate >= _TIE * max(rates.values()))


def _summary(best: Trial) -> str:
    lead = (
        "The best trial that meets the bar" if best.passed else "No trial meets the bar; the best"
    )
    return (
        f"{lead} has {describe_settings(best.settings)}: AU {best.au_percent:.2f}%, "
        f"{best.samples_per_s:,.1f} samples/s."
    )
