"""How a model load, and its plan, are shown."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from raydlio.kinds.model_load.choice import WORTH_A_FLAG
from raydlio.kinds.model_load.plan import ModelLoadPlan
from raydlio.kinds.model_load.result import ModelLoadResult
from raydlio.kinds.model_load.strategies import CACHED
from raydlio.metrics.intervals import Intervals, share_inside
from raydlio.output.html import plotting as plot
from raydlio.output.html.time_charts import seconds_in, time_chart
from raydlio.output.text import plan_text
from raydlio.results.figures import READ_P50, READ_P99, READ_RATE, Figure, Quantity, transfer_noise
from raydlio.results.view import Chart, Row, Timeline, Verdict, View
from raydlio.units import MIB, counted, format_bytes, format_rate, format_seconds

READY = Quantity(
    "ready_s",
    "Time until ready",
    format_seconds,
    better="lower",
    axis=("s", 1),
    grows_with="model_bytes",
    question="Inference",
)
_READS = {
    "mmap": "maps the files, and copies its part of each tensor",
    "eager": "reads every file whole, one after another",
    "prefetch": "maps the files, while threads read them into the page cache",
    "spans": "streams its own run of whole tensors",
    "slices": "streams its slice of each tensor",
    "files": "streams whole files, which they take in turn",
    "all": "streams every file",
}
_LOAD = ("replicas", "tensor_parallel", "files", "model_bytes")
_READING = ("strategy", "concurrency", "request_bytes", "direct")
_LISTED = 3
_POINTS = 60


def view(result: ModelLoadResult) -> View:
    plan, found = result.plan, result.model_load
    replicas, latency = counted(plan.replicas, "replica"), found.latency
    noise = transfer_noise(found.ready_s)
    figures = READY.of(found.ready_s, noise=noise) + READ_RATE.of(found.bytes_per_s, noise=noise)
    if latency:
        figures += READ_P50.of(latency.p50_s) + READ_P99.of(latency.p99_s)
    reading = {"strategy": "best"} if plan.tries else {key: getattr(plan, key) for key in _READING}
    settings = {key: getattr(plan, key) for key in _LOAD} | reading
    headline = f"{replicas} ready after {format_seconds(found.ready_s or 0)}"
    if any(warning.code == "scaled" for warning in result.warnings):  # Its time would flatter.
        headline = f"{replicas} loaded at {format_rate(found.bytes_per_s or 0)}"
    if found.strategies:
        headline = _advice(result)
    return View(
        result=result,
        title=f"{result.model}, loading {replicas}",
        verdict=Verdict("plain", headline),
        figures=figures,
        settings={"model": result.model, "model_dir": result.model_dir, **settings},
        place=result.model_dir,
        hosts=plan.hosts,
        rows=[*_rows(result), *_plan_rows(plan, has_run=bool(found.ready_s))],
        charts=_charts(result),
        timeline=Timeline.of_reads(result.reads, latency.reads if latency else 0),
        series=f"{result.model} load",
    )


def during(result: ModelLoadResult, intervals: Intervals) -> list[Figure]:
    start_s, duration_s, sizes = (
        result.reads[n].to_numpy() for n in ("start_s", "duration_s", "bytes")
    )
    found = result.model_load
    busy_s = sum(max(0, min(end, found.ready_s or 0) - max(start, 0)) for start, end in intervals)
    if not busy_s or not len(sizes):
        return []
    share = float(sizes @ share_inside(start_s, start_s + duration_s, intervals) / sizes.sum())
    return READ_RATE.of(share * found.bytes_read / busy_s)


def plan_summary(model: str, plan: ModelLoadPlan) -> str:
    title = f"{model}, loading {counted(plan.replicas, 'replica')}"
    return plan_text(title, plan.hosts, _plan_rows(plan, has_run=False))


def _advice(result: ModelLoadResult) -> str:
    plan, times = (
        result.plan,
        {each.strategy: each.ready_s for each in result.model_load.strategies},
    )
    ready = f"ready in {format_seconds(times[plan.strategy])}"
    if len(times) == 1:
        return f"vLLM has one way to load from an object store on one rank: {ready}"
    if not plan.default_strategy or plan.strategy == plan.default_strategy:
        return f"Keep vLLM's default: {ready}, and no flag saves {1 - WORTH_A_FLAG:.0%} of that"
    default = format_seconds(times[plan.default_strategy])
    return f"With vLLM's {plan.engine_flags}, {ready} instead of {default}"


def _plan_rows(plan: ModelLoadPlan, has_run: bool) -> Iterator[Row]:
    if plan.files and plan.model_bytes:
        yield "Model", f"{format_bytes(plan.model_bytes)} in {counted(plan.files, 'file')}"
    elif not has_run:
        yield "Model", "your own files, which only a run looks for"
    if others := plan.left_out:
        more = f" and {counted(len(others) - _LISTED, 'more file')}" * (len(others) > _LISTED)
        yield "Left out", ", ".join(others[:_LISTED]) + more
    if plan.tries and not has_run:
        yield "Tries", f"{', '.join(plan.tries)}, each with the page cache emptied"
        return
    as_in = f", as with vLLM's {plan.engine_flags}" * bool(plan.engine_flags)
    is_default = plan.strategy == plan.default_strategy and "{" not in plan.engine_flags
    default = ", vLLM's default on this storage"
    if not has_run and plan.strategy in CACHED:  # Only a rank can tell what the folder is on.
        default = (
            ", vLLM's default; on NFS and Lustre that is prefetch, if the model fits in memory"
        )
    yield "Strategy", plan.strategy + (default if is_default else as_in)
    who = f"each of a replica's {plan.tensor_parallel} ranks"
    who = who if plan.tensor_parallel > 1 else "a replica's rank"
    how = f"; {plan.concurrency} requests of {format_bytes(plan.request_bytes)} in flight"
    if plan.strategy in CACHED:
        ahead = plan.read_ahead_bytes
        how = "" if ahead is None else f"; the mount's read-ahead is {format_bytes(ahead)}"
    yield "Reads", f"{who} {_READS[plan.strategy]}{how}{', with O_DIRECT' * plan.direct}"


def _rows(result: ModelLoadResult) -> Iterator[Row]:
    found = result.model_load
    if found.ready_s is None or found.bytes_per_s is None:
        return
    times = sorted(found.replica_ready_s)
    first = f"; the first after {format_seconds(times[0])}" if len(times) > 1 else ""
    yield "Ready", f"all after {format_seconds(found.ready_s)}{first}"
    yield "Read", f"{format_rate(found.bytes_per_s)}, {format_bytes(found.bytes_read)} in all"
    for each in found.strategies if len(found.strategies) > 1 else ():
        flags = (
            "the default" if each.strategy == result.plan.default_strategy else each.engine_flags
        )
        yield f"By {each.strategy}", f"{format_seconds(each.ready_s)}: {flags}"
    if len(found.scaling) > 1:
        yield (
            "By replicas",
            ", ".join(f"{r.replicas:,}: {format_seconds(r.ready_s)}" for r in found.scaling),
        )
    if result.retries:
        yield "Retries", f"{counted(result.retries, 'request')} had to be repeated"


def _over_time(result: ModelLoadResult) -> Iterator[Chart]:
    found = result.model_load
    if not (result.reads and result.transfers and found.ready_s):
        return
    edges = np.linspace(0, found.ready_s, _POINTS + 1).tolist()
    spans = list(pairwise(edges))
    rates = (next((each.value for each in during(result, [span])), None) for span in spans)
    # The reads count from the start of their own round, whose slowest rank set the figure.
    slowest = np.abs(result.transfers["own_s"].to_numpy() - found.ready_s).argmin()
    started_unix_s = result.transfers["started_unix_s"][slowest].as_py()
    began_s = seconds_in(result, started_unix_s) if result.timed_from else 0
    x = [began_s + (start + end) / 2 for start, end in spans]
    data = [plot.line("Read", x, plot.numbers(rates, MIB), plot.BLUE)]
    caption = "Of all replicas together. A read counts as spread evenly over its time."
    yield time_chart(result, "Throughput over time", caption, data, plot.rate_axis())


def _charts(result: ModelLoadResult) -> Iterator[Chart]:
    found, seconds = result.model_load, plot.rate_axis("s")
    yield from _over_time(result)
    if len(tried := found.strategies) > 1:
        names, times_s = [each.strategy for each in tried], (each.ready_s for each in tried)
        data = [plot.bars("Ready", names, plot.numbers(times_s), plot.BLUE)]
        caption, along = "Shorter is better.", plot.axis("Strategy", type="category")
        yield plot.chart("Time by strategy", caption, data, along, seconds)
    if times := found.replica_ready_s:
        data = [plot.bars("Ready", list(range(1, len(times) + 1)), plot.numbers(times), plot.BLUE)]
        along = plot.counting_axis("Replica", len(times))
        yield plot.chart(
            "Each replica's time", "Until its slowest rank was done.", data, along, seconds
        )
    if len(rounds := found.scaling) > 1:
        x = [each.replicas for each in rounds]
        data = [plot.line("Ready", x, plot.numbers(each.ready_s for each in rounds), plot.BLUE)]
        caption = "A flat line means that the storage has bandwidth to spare."
        along = plot.counting_axis("Replicas", x[-1], rangemode="tozero")
        yield plot.chart("Time by replicas", caption, data, along, seconds)
