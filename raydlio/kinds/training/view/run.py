"""The view of a training result."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from raydlio.config.presets import is_preset
from raydlio.kinds.checkpoint import view as checkpoints
from raydlio.kinds.training.figures import rows_of
from raydlio.kinds.training.plan import describe_method
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.user_loader.arguments import as_settings
from raydlio.kinds.training.view import phases
from raydlio.kinds.training.view.evidence import evidence_charts, evidence_tables
from raydlio.kinds.training.view.step_charts import training_charts
from raydlio.kinds.training.view.summary import heading, model_title, modified_keys, result_rows
from raydlio.metrics.intervals import Intervals, share_inside
from raydlio.metrics.records import PARTS
from raydlio.output.plain_words import AU_IN_FULL
from raydlio.results.figures import (
    AU,
    BUSY,
    HEADROOM,
    OPERATIONS,
    READ_P50,
    READ_P99,
    READ_RATE,
    Figure,
)
from raydlio.results.view import Tile, Timeline, Verdict, View
from raydlio.units import counted, format_bytes, format_seconds, three_digits


def view(result: Result) -> View:
    plan, saves = result.plan, result.checkpoint
    model = model_title(result.workload, result.accelerator_type)
    title = heading(model, result.accelerator_type, plan.ranks)
    figures = phases.headline_figures(result.train, result.eval) + checkpoints.checkpoint_figures(
        saves
    )
    is_lower = (result.train.busy_percent or 0) <= (result.train.au_percent or 0)
    for busy in BUSY.of(result.train.busy_percent, noise=phases.paced_noise(result.train)):
        figures.insert(0 if is_lower else 1, busy)
    figures += HEADROOM.of(_headroom(result))
    if latency := result.evidence and result.evidence.latency:
        figures += READ_P50.of(latency.p50_s) + READ_P99.of(latency.p99_s)
    if operations := result.evidence and result.evidence.operations:
        figures += OPERATIONS.of(operations.per_s)
    return View(
        result=result,
        title=title,
        verdict=_if_modified(_verdict(result), result),
        figures=figures,
        settings={"data_dir": result.data_dir}
        | as_settings(result.loader.arguments if result.loader else {}),
        place=result.data_dir,
        hosts=plan.hosts,
        heading=f"{title} on {counted(len(plan.hosts), 'host')}",
        rows=result_rows(result),
        tiles=_tiles(result, figures),
        charts=chain(
            training_charts(result),
            evidence_charts(result),
            checkpoints.transfer_charts(result, saves) if saves else (),
        ),
        tables=chain(
            evidence_tables(result),
            phases.epoch_tables(result.train, result.eval),
            [checkpoints.checkpoint_table(saves)] if saves else (),
        ),
        timeline=Timeline.of_reads(result.reads, latency.reads if latency else 0, result.steps),
        series=" ".join(filter(None, (model, result.accelerator_type))),
        au_bar_percent=result.train.au_bar_percent,
        method=describe_method(plan),
        is_as_published=is_preset(model),
    )


def during(result: Result, intervals: Intervals) -> list[Figure]:
    steps = rows_of(result.all_step_rows(), "train")
    start_s, step, *parts = (steps[name].to_numpy() for name in ("start_s", "step", *PARTS[:3]))
    step_s = np.sum(parts, axis=0)
    share = share_inside(start_s, start_s + step_s, intervals)
    counts = step > result.workload["output"]["metric"]["exclude_start_steps"]
    if not (measured_s := float((share * counts) @ step_s)):
        return []
    rank_s = float(share @ step_s) / result.plan.ranks
    return [
        *AU.of(100 * float((share * counts) @ steps["compute_s"].to_numpy()) / measured_s),
        *READ_RATE.of(float(share @ steps["bytes_read"].to_numpy()) / rank_s),
    ]


def _verdict(result: Result) -> Verdict:
    """It leads with the lower figure."""
    train = result.train
    if train.busy_percent is None or train.au_percent is None:
        verdict = phases.au_verdict(train)
        if verdict.tone == "good" and result.diagnosis.blames_storage:  # A trial before 0.3.
            return Verdict("poor", f"{verdict.headline}, but only by reading ahead")
        return verdict
    busy, au = BUSY.show(train.busy_percent), AU.show(train.au_percent)
    lower, higher = f"Busy {busy}", f"accelerator utilization, AU {au}"
    if train.au_percent < train.busy_percent:
        lower, higher = f"{AU_IN_FULL} {au}", f"busy {busy}"
    meets = min(train.busy_percent, train.au_percent) >= train.au_bar_percent
    outcome = "meets" if meets else "is below"
    headline = f"{lower} {outcome} the bar of {train.au_bar_percent:g}% ({higher})"
    return Verdict("good" if train.meets_bar else "poor", headline)


def _headroom(result: Result) -> float | None:
    evidence, busy_percent = result.evidence, result.train.busy_percent
    if not (evidence and evidence.mean_reads_in_flight and busy_percent):
        return None
    most = result.plan.reading.requests_in_flight
    return most / evidence.mean_reads_in_flight * busy_percent / 100


def _if_modified(verdict: Verdict, result: Result) -> Verdict:
    if not (keys := modified_keys(result.workload, result.accelerator_type)):
        return verdict
    return Verdict(
        "plain" if verdict.tone == "good" else verdict.tone,
        f"{verdict.headline}, on a modified workload",
        [f"This is not the published workload. It differs in {', '.join(keys)}."],
    )


def _tiles(result: Result, figures: list[Figure]) -> Iterator[Tile]:
    evidence, saves = result.evidence, result.checkpoint
    if result.status == "completed":
        for busy in BUSY.of(result.train.busy_percent):
            yield Tile(BUSY.label, busy.text(), "compute time over elapsed time")
        yield from phases.phase_tiles(figures)
        if latency := evidence and evidence.latency:
            note = f"p50 {format_seconds(latency.p50_s)}"
            yield Tile(READ_P99.label, format_seconds(latency.p99_s), note)
        if operations := evidence and evidence.operations:
            note = f"{three_digits(operations.files_per_s)} files a second"
            yield Tile(OPERATIONS.label, OPERATIONS.show(operations.per_s), note)
    else:
        planned = result.plan.steps_per_epoch * result.plan.epochs
        done = min(result.train.steps_by_rank, default=0)
        yield Tile("Steps on every rank", f"{done:,}", f"of {planned:,} planned")
    cached = evidence.cached_percent if evidence else None
    note = "cached share unknown" if cached is None else f"{cached:.0f}% from the clients' cache"
    yield Tile("Really read", format_bytes(result.train.bytes_read), note)
    if result.calibration:
        yield Tile("AU with perfect storage", f"{result.calibration.au_percent:.2f}%", "on null://")
    if saves:
        yield from checkpoints.checkpoint_tiles(saves, saves.scale)
        if saves.pause_s is not None:
            yield Tile(
                "Pauses for checkpoints", format_seconds(saves.pause_s), "training stood still"
            )
