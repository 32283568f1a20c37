"""What a training run or a search says about the size of a larger job."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterator, Sequence

from raydlio.config.locations import is_object_location
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.kinds.checkpoint.sizing import of_training
from raydlio.kinds.training.plan import au_bar_percent
from raydlio.kinds.training.read_plan import plan_reading, usual_file_bytes
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.view.summary import model_title
from raydlio.results.base import Outcome
from raydlio.results.figures import AU, BUSY, MAX_ACCELERATORS, PEAK_RATE, READ_RATE
from raydlio.results.sizing import Fact, Reads, Span, workload_of
from raydlio.results.summary import Summary

_CLIENT_BOTTLENECKS = ("client_cpu", "loader_cpu")


def sizing(summary: Summary, found: Sequence[Outcome], accelerators: int) -> Iterator[Fact]:
    workload, runs = workload_of(summary), [each for each in found if isinstance(each, Result)]
    if not workload.train.computation_time.mean_s:
        raise UsageError("its steps take no time, so an accelerator's need is unknown")
    bar = au_bar_percent(workload)
    needed = _bytes_per_s(summary, workload, runs)
    rate = summary.score(PEAK_RATE.key) or summary.score(READ_RATE.key)
    by_rate = Span.of(rate).times(1 / needed) if rate and rate.mean and needed else None
    fed = _fed(summary, bar, by_rate.times(100 / bar) if by_rate and bar else None)
    bottleneck = summary.diagnosis.bottleneck if summary.diagnosis else ""
    divisor = _divisor(summary)
    if fed and divisor != 1 and bottleneck != "storage_bandwidth":
        fed = fed._replace(high=None)  # Full-size samples take fewer requests, in longer steps.
    by_steps = _busy_in_trials(runs) if summary.limited_by == "storage" else None
    kept_busy = fed and _kept_busy(fed, by_steps or by_rate, bar / 100 or 1)
    counted = (run.evidence.operations for run in runs if run.evidence)
    accelerator = summary.settings.get("accelerator_type")
    model = model_title(workload.to_dict(), accelerator) if divisor == 1 else workload.model.name
    yield Reads(
        workload=model + (f" on {accelerator.upper()}" if accelerator else ""),
        bytes_per_s=needed,
        operations_per_s=_operations_per_s(summary, workload, runs, divisor),
        au_bar_percent=bar,
        fed=fed,
        kept_busy=kept_busy,
        measured_bytes_per_s=needed * kept_busy.value if needed and kept_busy else None,
        measured_operations_per_s=max((each.per_s for each in counted if each), default=None),
        most_on_a_host=max(
            1, min(max([1, *map(_fed_on_a_host, runs)]), int(fed.value if fed else 1))
        ),
        hosts_were_full=bottleneck in _CLIENT_BOTTLENECKS,
        is_shrunk=divisor != 1,
        waits_alone=bottleneck == "storage_latency"
        and bool(fed and fed.value < (summary.ranks or 1)),
    )
    for saves in [run.checkpoint for run in runs if run.checkpoint][:1]:
        yield from of_training(summary, saves, accelerators)


def _fed(summary: Summary, bar: float, by_rate: Span | None) -> Span | None:
    """As `find-max` counts: the accelerators that hold the bar, in parts where they miss it."""
    if most := summary.score(MAX_ACCELERATORS.key):
        if not most.mean:  # A release before 0.3 gave no share of one accelerator.
            return by_rate and by_rate._replace(high=None) if most.bound else by_rate
        fed = Span.of(most)
        if most.bound:
            return fed._replace(high=None) if most.bound == "at least" else fed._replace(low=None)
        return fed
    shares = filter(None, (summary.score(BUSY.key), summary.score(AU.key)))
    if not (share := min(shares, key=lambda each: each.mean, default=None)) or not share.mean:
        return None
    ranks = summary.ranks or 1
    if share.mean >= bar:  # It asked for no more.
        least = ranks * min(1.0, (share.range[0] or 0) / bar) if summary.short_runs else ranks
        return Span(ranks, least or None, None)
    fed = Span.of(share).times(ranks / bar)
    return (
        fed if summary.diagnosis and summary.diagnosis.blames_storage else fed._replace(high=None)
    )


def _busy_in_trials(trials: Sequence[Result]) -> Span | None:
    """From the trials that fell short. Their rates are lower, by the time that their read-ahead
    took to fill and to drain."""
    busy = [
        run.plan.ranks * _percent_fed(run) / 100
        for run in trials
        if run.train.busy_percent and not run.train.meets_bar
    ]
    return Span(statistics.fmean(busy), None, None) if busy else None


def _kept_busy(fed: Span, by_rate: Span | None, bar: float) -> Span:
    """By the rate, which also shows the part of an accelerator that a whole count leaves out."""
    if not by_rate:
        return fed.times(bar)
    if fed.low is None:  # No load passed, but the rate is still what the storage gave.
        return by_rate._replace(high=None)
    # The steps bound it: a rate also counts bursts, headers and the wait for the first batch.
    most = fed.value if fed.high is None else bar * (fed.value + 1 if fed.value >= 1 else fed.high)
    return fed.times(max(bar * fed.value, min(by_rate.value, most)) / fed.value)


def _bytes_per_s(summary: Summary, workload: Workload, runs: Sequence[Result]) -> float | None:
    """As in the plan, unless only the run can tell how large the samples are."""
    step_s = workload.train.computation_time.mean_s
    is_misstated = any(warning.code == "sample_size" for warning in summary.warnings)
    if runs and (is_misstated or runs[0].loader):
        steps = sum(sum(run.train.steps_by_rank) for run in runs)
        return sum(run.train.bytes_read for run in runs) / steps / step_s or None
    if not runs and ":" in workload.model.name:  # A user's loader is named MODULE:FUNCTION.
        return None
    return workload.reader.batch_size * workload.dataset.sample_bytes / step_s


def _operations_per_s(
    summary: Summary, workload: Workload, runs: Sequence[Result], divisor: int | None
) -> float | None:
    """Counted where the samples had their full size, and otherwise worked out from the loader."""
    if divisor is None or ":" in workload.model.name or any(run.loader for run in runs):
        return None
    step_s = workload.train.computation_time.mean_s
    counted = [(run, each) for run in runs if (each := run.evidence and run.evidence.operations)]
    if divisor == 1 and counted:
        operations = sum(
            each.per_s * e.duration_s for run, each in counted for e in run.train.epochs
        )
        return operations / sum(sum(run.train.steps_by_rank) for run, _ in counted) / step_s
    dataset, batch_size = workload.dataset, workload.reader.batch_size
    full = workload.override(
        {
            "dataset.record_length_bytes": dataset.record_length_bytes * divisor,
            "dataset.record_length_bytes_stdev": dataset.record_length_bytes_stdev * divisor,
        }
    )
    objects = is_object_location(str(summary.settings.get("data_dir", "")))
    direct = runs[0].plan.reading.direct if runs else workload.reader.odirect
    files_per_s = batch_size / (step_s * divisor) / dataset.num_samples_per_file
    return files_per_s * operations_per_file(full, objects=objects, direct=direct)


def operations_per_file(workload: Workload, *, objects: bool, direct: bool) -> float:
    """Its reads, and the opening of a file or the request for an object's size."""
    reading = plan_reading(workload, workload.reader.batch_size, objects=objects, direct=direct)
    reads = math.ceil(usual_file_bytes(workload) / reading.request_bytes)
    if reading.fetching in ("samples", "mapped"):
        reads = max(reads, workload.dataset.num_samples_per_file)
    return reads + (not objects or bool(reading.ranges_at_once))


def _divisor(summary: Summary) -> int | None:
    """By how much a suite divided the samples' size and the step time. Only its warning says."""
    for warning in summary.warnings:
        if warning.code == "shrunk":
            stated = re.search(r"\b1/(\d[\d,]*)", warning.message)
            return int(stated[1].replace(",", "")) if stated else None
    return 1


def _fed_on_a_host(run: Result) -> int:
    bar = run.train.au_bar_percent
    share = min(1.0, _percent_fed(run) / bar) if bar else 1.0
    return int(share * max(host.ranks for host in run.plan.hosts))


def _percent_fed(run: Result) -> float:
    return min(run.train.au_percent or 0, run.train.busy_percent or 100)
