"""`find-max --ttft`: the highest request rate at which a KV cache stays within the bar."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from raydlio.config.locations import PathLike
from raydlio.config.ranges import positive_seconds
from raydlio.errors import UsageError
from raydlio.kinds.kvcache.diagnosis import writes_fell_behind
from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.plan import RATE_PER_ACCELERATOR, KvCacheOptions, seconds
from raydlio.kinds.kvcache.result import KvCacheResult
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.results.base import RecordFields, ResultWarning
from raydlio.results.folder import ResultsFolder
from raydlio.runner.ending import Ending
from raydlio.runner.run import results_root, run_in_session
from raydlio.runner.session import session
from raydlio.studies.search.rate_result import MaxRateSearch, RateLimit, RateTrial
from raydlio.units import counted, format_seconds

TRIAL_SECONDS = 30.0
_CONFIRMING_FACTOR = 3
_PRECISION = 1.1
_STEP_DOWN = 0.8
_HALVINGS, _DOUBLINGS, _CONFIRMATIONS = 4, 20, 4
_OF_OVERLOAD = ("overloaded", "write_backlog")
_LIMITS: dict[str, RateLimit] = {
    "accelerator": "accelerators",
    "none": "accelerators",
    "client_cpu": "clients",
    "straggler": "clients",
    "unknown": "unknown",
}


class RateOptions(KvCacheOptions, LaunchOptions, total=False):
    """The settings of `kvcache`, and the cluster's."""


def find_max_rate(
    *,
    model: str,
    cache_dir: PathLike,
    ttft: float | str,
    num_accelerators: int | None = None,
    trial_seconds: float = TRIAL_SECONDS,
    max_seconds: float | None = None,
    results_dir: PathLike | None = None,
    **options: Unpack[RateOptions],
) -> MaxRateSearch:
    """The most requests a second whose p99 time to first token stays within `ttft` seconds.

    The trials are `kvcache` runs on one cluster; with a `trace`, they differ in its speed-up.
    No trial begins that would end after about `max_seconds`. Raises as `find_max` does.
    """
    given: dict[str, Any] = dict(options)
    settings = {name: given.pop(name) for name in KvCacheOptions.__annotations__ if name in given}
    launch, bar_s = Launch(**given), seconds(ttft, "--ttft")
    positive_seconds(trial_seconds, "--trial-seconds")
    budget_s = math.inf if max_seconds is None else positive_seconds(max_seconds, "--max-seconds")
    deadline = time.monotonic() + budget_s
    ranks = launch.ranks(num_accelerators, "--num-accelerators")

    def job(load: float, duration_s: float) -> KvCache:
        rate = load * RATE_PER_ACCELERATOR * ranks
        pace = {"speedup": load} if settings.get("trace") else {"rate": rate}
        chosen = {"model": model, "num_accelerators": ranks, "duration": duration_s}
        return KvCache(cache_dir, launch, **chosen, **pace, **settings)

    first = job(1, trial_seconds)  # Refuses what it can before a cluster starts.
    trials: list[RateTrial] = []
    warnings: list[tuple[ResultWarning, ...]] = []
    cut_short: list[RateLimit] = []
    with session(launch) as current:
        name = launch.folder_name(f"{first.name}-find-max")
        folder = ResultsFolder(results_root(results_dir, None), name, current.environment)

        def work() -> None:
            while attempt := next_load(trials):
                (load, confirming), number = attempt, len(trials) + 1
                duration_s = trial_seconds * (_CONFIRMING_FACTOR if confirming else 1)
                if trials and time.monotonic() + duration_s > deadline:
                    return cut_short.append("time")
                try:
                    trial = job(load, duration_s)
                except UsageError:  # All else was checked with the first.
                    return cut_short.append("requests")
                rate = f"{trial.plan.requests_per_s:,.2f} requests/s"
                current.observer.note(f"trial {number}: {rate}{', to confirm' * confirming}")
                place = ResultsFolder(folder.path, f"trial{number:02}", current.environment)
                result = run_in_session(trial, current, place)
                trials.append(done := _trial(result, load, confirming, bar_s))
                warnings.append(result.warnings)
                outcome = "passed" if done.passed else f"failed ({done.diagnosis.bottleneck})"
                p99 = format_seconds(done.ttft_p99_s)
                current.observer.note(f"trial {number}: p99 {p99}, {outcome}")
            return None

        def conclude(fields: RecordFields) -> MaxRateSearch:
            search = MaxRateSearch(
                **fields, cache_dir=first.location, plan=first.plan, ttft_s=bar_s, trials=(*trials,)
            )
            if fields["status"] != "completed":
                return search
            return _answered(search, warnings, next(iter(cut_short), None))

        ending = Ending(folder, launch)
        with folder.opened(current.environment):
            ending.watch(work, lambda: not trials, lambda: f"trial {len(trials) + 1}: ")
            return ending.deliver(ending.save(conclude))


def bracket(trials: Sequence[RateTrial]) -> tuple[RateTrial | None, RateTrial | None]:
    """The highest load that passed below every failure, and the lowest that failed."""
    failed = min((t for t in trials if not t.passed), key=lambda t: t.load, default=None)
    passed = [t for t in trials if t.passed and not (failed and failed.load <= t.load)]
    return max(passed, key=lambda t: (t.confirming, t.load), default=None), failed


def next_load(trials: Sequence[RateTrial]) -> tuple[float, bool] | None:
    """Double or halve, close the gap, then confirm with a longer trial. None once it is over."""
    if not trials:
        return 1.0, False
    if (last := trials[-1]).confirming:
        is_over = last.passed or sum(trial.confirming for trial in trials) >= _CONFIRMATIONS
        return None if is_over else (last.load * _STEP_DOWN, True)
    best, failed = bracket(trials)
    if not best:
        return (last.load / 2, False) if len(trials) <= _HALVINGS else None
    if not failed:
        return (2 * best.load, False) if len(trials) <= _DOUBLINGS else (best.load, True)
    if failed.load > _PRECISION * best.load:
        return math.sqrt(best.load * failed.load), False
    return best.load, True


def _trial(result: KvCacheResult, load: float, confirming: bool, bar_s: float) -> RateTrial:
    found = result.kvcache
    assert found.ttft
    assert result.diagnosis
    keeps_up = not found.unserved_requests and not writes_fell_behind(result.plan, found)
    return RateTrial(
        load=load,
        requests_per_s=result.plan.requests_per_s,
        ttft_p99_s=found.ttft.p99_s,
        hit_percent=found.hit_percent,
        read_bytes_per_s=found.read_bytes_per_s or 0.0,
        write_bytes_per_s=found.write_bytes_per_s or 0.0,
        passed=keeps_up and found.ttft.p99_s <= bar_s,
        confirming=confirming,
        diagnosis=result.diagnosis,
        results_path=result.results_path,
    )


def _answered(
    search: MaxRateSearch,
    warnings: Sequence[tuple[ResultWarning, ...]],
    cut_short: RateLimit | None,
) -> MaxRateSearch:
    best, failed = bracket(search.trials)
    limit = _LIMITS.get(failed.diagnosis.bottleneck, "storage") if failed else "requests"
    is_close = best and failed and failed.load <= _PRECISION * best.load
    limit = limit if is_close else cut_short or limit
    who = counted(search.plan.ranks, "accelerator")
    bar = f"a p99 time to first token of {format_seconds(search.ttft_s)}"
    reason = {
        "storage": "the storage fell behind",
        "accelerators": "the accelerators' prefill set the limit, not the storage",
        "clients": "the clients fell behind",
        "unknown": "no cause was found for the limit",
        "time": "the time ran out before the search did",
        "requests": "a trial cannot hold more requests",
    }[limit]
    summary = f"No rate that was tried gave {who} {bar}; {reason}."
    if best:
        summary = f"{who} served {best.requests_per_s:,.2f} requests/s within {bar}; {reason}."
    number = search.trials.index(best or search.trials[-1])
    return replace(
        search,
        summary=summary,
        max_requests_per_s=best.requests_per_s if best else 0.0,
        limited_by=limit,
        confirmed=bool(best and best.confirming),
        diagnosis=failed.diagnosis if failed else None,
        warnings=tuple(
            replace(warning, message=f"In trial {number + 1}: {warning.message}")
            for warning in warnings[number]
            if warning.code not in _OF_OVERLOAD
        ),
    )
