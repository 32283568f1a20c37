"""How checkpoints are shown, whether they ran alone or inside training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from raydlio.config.schema import Checkpoint
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.figures import (
    CheckpointFigures,
    CheckpointRates,
    TrainingCheckpointFigures,
    Transfer,
)
from raydlio.kinds.checkpoint.plan import CheckpointPlan
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.metrics.intervals import Intervals, busy_rate
from raydlio.output.html import plotting as plot
from raydlio.output.html.time_charts import seconds_in, time_chart
from raydlio.output.text import plan_text
from raydlio.results.base import RunResult
from raydlio.results.figures import LOAD_RATE, SAVE_RATE, Figure, Quantity, transfer_noise
from raydlio.results.view import Chart, Row, Table, Tile, Timeline, Verdict, View
from raydlio.units import MIB, counted, format_bytes, format_rate, format_seconds, three_digits

if TYPE_CHECKING:
    import pyarrow as pa

STALL = Quantity(
    "checkpoint_stall_s",
    "Time to save",
    format_seconds,
    "lower",
    step=0.002,
    grows_with="checkpoint_bytes",
    question="Checkpoints",
)
RESTART = Quantity(
    "checkpoint_restart_s",
    "Time to restore",
    format_seconds,
    "lower",
    step=0.002,
    grows_with="checkpoint_bytes",
    question="Checkpoints",
)

_OPERATIONS = (("save", plot.GREEN), ("load", plot.BLUE))
_BLOCK = {"mode": "lines", "fill": "tozeroy"}
_MAX_POINTS = 256
_LISTED = 50
_SAME_RATE = 1.01
_REREADS = 1.05


def view(result: CheckpointResult) -> View:
    plan, model, figures = result.plan, result.workload["model"]["name"], result.checkpoint
    processes = f"{plan.ranks:,} {'process' if plan.ranks == 1 else 'processes'}"
    return View(
        result=result,
        title=f"{model}, checkpoints by {processes}",
        verdict=_verdict(result),
        figures=[*checkpoint_figures(figures), *_time_figures(figures)],
        settings={"checkpoint_folder": result.checkpoint_folder, "scale": plan.scale}
        | _own_settings(plan),
        place=result.checkpoint_folder,
        hosts=plan.hosts,
        heading=f"{model}, {counted(plan.ranks, 'rank')} on {counted(len(plan.hosts), 'host')}",
        rows=result_rows(result),
        tiles=chain(_time_tiles(result), checkpoint_tiles(figures, figures.scale)),
        charts=chain(transfer_charts(result, figures), rank_charts(result)),
        tables=[checkpoint_table(figures)],
        timeline=_timeline(result.transfers) if result.transfers else None,
        series=" ".join(filter(None, (model, result.accelerator_type, "checkpoints"))),
    )


def _own_settings(plan: CheckpointPlan) -> dict[str, object]:
    """Those that are no keys of the workload, where they were used."""
    is_resized = plan.restore_ranks not in (None, plan.ranks)
    found = {"like": plan.like, "restore_processes": is_resized and plan.restore_ranks}
    found |= {"checkpoint_bytes": plan.checkpoint_bytes, "checkpoint.layout": plan.like and "like"}
    return {name: value for name, value in found.items() if value}


def _stall_s(figures: CheckpointFigures) -> float | None:
    """In earlier releases every save was a stall from its start to its end."""
    return figures.save_duration_s if figures.stall_s is None else figures.stall_s


def _verdict(result: CheckpointResult) -> Verdict:
    plan, figures, said = result.plan, result.checkpoint, []
    if (stall_s := _stall_s(figures)) is not None:
        save = "save" if plan.copy_bytes is None else "background save"
        said.append(f"training stalls {format_seconds(stall_s)} for each {save}")
    if figures.load_duration_s is not None:
        said.append(f"a restart takes {format_seconds(figures.load_duration_s)}")
    limits = [f"at {three_digits(plan.scale)} of the size"] * (plan.scale < 1)
    limits += [f"with {plan.ranks:,} of the job's {plan.full_ranks:,} ranks"] * plan.subset
    text = ", and ".join(said) or "completed"
    text += f" ({', '.join(limits)})" * bool(limits)
    return Verdict("plain", text[0].upper() + text[1:])


def _time_figures(figures: CheckpointFigures) -> Iterator[Figure]:
    """Rates cannot compare jobs that save in the background, or that read more bytes."""
    stall_s, restart_s = _stall_s(figures), figures.load_duration_s
    saves = [each.duration_s for each in figures.saves if stall_s == figures.save_duration_s]
    yield from STALL.of(stall_s, values=saves, noise=transfer_noise(stall_s))
    loads = [each.duration_s for each in figures.loads]
    yield from RESTART.of(restart_s, values=loads, noise=transfer_noise(restart_s))


def _time_tiles(result: CheckpointResult) -> Iterator[Tile]:
    if (stall_s := _stall_s(result.checkpoint)) is not None:
        yield Tile("Training stalls", format_seconds(stall_s), "for each save")
    if (restart_s := result.checkpoint.load_duration_s) is not None:
        yield Tile("A restart takes", format_seconds(restart_s), "to read a checkpoint")


def during(result: CheckpointResult, intervals: Intervals) -> list[Figure]:
    """A rank's bytes count as spread evenly over its own time."""
    origin_s = datetime.fromisoformat(result.timed_from or result.started_at).timestamp()
    found, table = [], result.transfers
    for operation, quantity in (("save", SAVE_RATE), ("load", LOAD_RATE)):
        own = table.filter(table["operation"].to_numpy() == operation)
        start_s = own["started_unix_s"].to_numpy() - origin_s
        end_s = start_s + own["own_s"].to_numpy()
        found += quantity.of(busy_rate(start_s, end_s, own["bytes"].to_numpy(), intervals))
    return found


def checkpoint_figures(rates: CheckpointRates | None) -> list[Figure]:
    if not rates:
        return []
    done = (rates.saves, rates.loads) if isinstance(rates, CheckpointFigures) else ((), ())
    saves, loads = ([each.bytes_per_s for each in transfers] for transfers in done)
    saving, loading = map(transfer_noise, (rates.save_duration_s, rates.load_duration_s))
    # DLIO's summary does not count its checkpoints, but only a single one has a spread of 0.
    return [
        *SAVE_RATE.of(
            rates.overall_rate("save"),
            rates.save_bytes_per_s_stdev or None,
            values=saves,
            noise=saving,
        ),
        *LOAD_RATE.of(
            rates.overall_rate("load"),
            rates.load_bytes_per_s_stdev or None,
            values=loads,
            noise=loading,
        ),
    ]


def checkpoint_verdict(rates: CheckpointRates | None) -> Verdict:
    verbs = {SAVE_RATE: "saved", LOAD_RATE: "loaded"}
    done = [f"{verbs[f.quantity]} at {format_rate(f.value)}" for f in checkpoint_figures(rates)]
    return Verdict("plain", f"Checkpoints {' and '.join(done)}" if done else "Completed")


def checkpoint_tiles(rates: CheckpointRates, scale: float = 1) -> Iterator[Tile]:
    for figure in checkpoint_figures(rates):
        duration_s = (
            rates.save_duration_s if figure.quantity is SAVE_RATE else rates.load_duration_s
        )
        note = "" if duration_s is None else f"{format_seconds(duration_s)} each"
        yield Tile(figure.quantity.label, format_rate(figure.value), note)
    if rates.bytes is not None:
        note = "" if scale == 1 else f"the model at a scale of {three_digits(scale)}"
        yield Tile("One checkpoint", format_bytes(rates.bytes), note)


def transfer_charts(result: RunResult, figures: CheckpointFigures) -> Iterator[Chart]:
    both = figures.saves, figures.loads
    if result.timed_from:
        data = [
            plot.line(operation.capitalize(), *_blocks(result, done), colour, **_BLOCK)
            for (operation, colour), done in zip(_OPERATIONS, both, strict=True)
            if done
        ]
        caption = "A block is as wide as a transfer lasted, and as high as its mean rate."
        caption += _remark(max(map(len, both)))
        title, rates = "Checkpoints over time", plot.rate_axis()
        yield time_chart(result, title, caption, data, rates, showlegend=True, hovermode="closest")
    yield from rate_charts(*([each.bytes_per_s for each in done] for done in both))


def _blocks(
    result: RunResult, done: Sequence[Transfer]
) -> tuple[list[float], Sequence[float | None]]:
    """The corners of each transfer's block."""
    x, y, size = list[float](), list[float](), -(-len(done) // _MAX_POINTS)
    for group in (done[first : first + size] for first in range(0, len(done), size)):
        start_s, last_s = (
            seconds_in(result, datetime.fromisoformat(each.started_at).timestamp())
            for each in (group[0], group[-1])
        )
        end_s, rate = last_s + group[-1].duration_s, min(each.bytes_per_s for each in group)
        x += (start_s, start_s, end_s, end_s)
        y += (0, rate, rate, 0)
    return x, plot.numbers(y, MIB)


def rate_charts(*rates: Sequence[float]) -> Iterator[Chart]:
    """`rates` are those of each save, and those of each load."""
    data = [
        plot.bars(operation.capitalize(), *_thinned(np.array(each) / MIB, np.minimum, 1), colour)
        for (operation, colour), each in zip(_OPERATIONS, rates, strict=True)
        if each
    ]
    if data:
        most = max(map(len, rates))
        caption = f"Of all ranks together.{_remark(most)}"
        along = plot.counting_axis("Checkpoint", most)
        yield plot.chart("Checkpoints", caption, data, along, plot.rate_axis(), showlegend=True)


def rank_charts(result: CheckpointResult) -> Iterator[Chart]:
    if not (table := result.transfers):
        return
    rank, own_s = table["rank"].to_numpy(), table["own_s"].to_numpy()
    data = []
    for operation, colour in _OPERATIONS:
        if (rows := table["operation"].to_numpy() == operation).any():
            mean_s = np.bincount(rank[rows], own_s[rows]) / np.bincount(rank[rows]).clip(1)
            data.append(plot.line(operation.capitalize(), *_thinned(mean_s, np.maximum, 0), colour))
    yield plot.chart(
        "Each rank's own time",
        f"A mean over checkpoints. The slowest rank sets the rate.{_remark(result.plan.ranks)}",
        data,
        plot.counting_axis("Rank", result.plan.ranks),
        plot.rate_axis("s"),
        showlegend=True,
    )


def checkpoint_table(figures: CheckpointFigures) -> Table:
    rows = [
        (
            f"{operation} {each.number}",
            each.name,
            format_seconds(each.duration_s),
            format_rate(each.bytes_per_s),
            str(each.slowest_rank),
        )
        for operation, done in (("Save", figures.saves), ("Load", figures.loads))
        for each in done[:_LISTED]
    ]
    cut = len(rows) < len(figures.saves) + len(figures.loads)
    head = ("", "Checkpoint", "Took", "Rate", "Slowest rank")
    caption = f"The first {_LISTED} of each." if cut else ""
    return Table("Saves and loads", head, rows, numbers=(2, 3, 4), caption=caption)


def _timeline(transfers: pa.Table) -> Timeline:
    started_s = transfers["started_unix_s"].to_numpy()
    operations = (
        transfers.select(["rank", "operation", "own_s", "name", "bytes"])
        .rename_columns({"own_s": "duration_s"})
        .append_column("start_s", [started_s - started_s.min()])
        .append_column("lane", [np.zeros(len(transfers), np.int32)])
    )
    return Timeline(operations)


def _thinned(
    values: np.ndarray, worst: np.ufunc, first: int
) -> tuple[Sequence[int], Sequence[float | None]]:
    starts = np.arange(0, len(values), -(-len(values) // _MAX_POINTS))
    return (starts + first).tolist(), plot.numbers(worst.reduceat(values, starts))


def _remark(count: int) -> str:
    return " Each mark is the worst of its neighbours." if count > _MAX_POINTS else ""


def checkpoint_plan_summary(workload: Workload, plan: CheckpointPlan) -> str:
    rows = [*_layout_rows(plan), ("Largest rank", format_bytes(plan.largest_rank_bytes))]
    if writes := plan.num_checkpoints_write:
        space = format_bytes(writes * plan.checkpoint_bytes)
        fsync = "with" if plan.fsync else "without"
        rows.append(("Saves", f"{writes:,}, {fsync} fsync, which need {space} of space"))
        if plan.copy_bytes is not None:
            rows.append(("Background", f"each {_copy(plan.copy_bytes, plan.copy_bytes_per_s)}"))
    if reads := plan.num_checkpoints_read:
        shift = f", shifted by {counted(plan.rank_shift, 'rank')}" if plan.rank_shift else ""
        rows.append(("Loads", f"{reads:,}{shift}; in each, {_restore(plan)}"))
    return plan_text(f"{workload.model.name}, {counted(plan.ranks, 'rank')}", plan.hosts, rows)


def result_rows(result: CheckpointResult) -> list[Row]:
    rows = [*_time_rows(result), *_layout_rows(result.plan), *_transfer_rows(result.checkpoint)]
    if result.retries:
        rows.append(("Retries", f"at least {counted(result.retries, 'request')} repeated"))
    return rows


def _time_rows(result: CheckpointResult) -> Iterator[Row]:
    plan, figures = result.plan, result.checkpoint
    if (stall_s := _stall_s(figures)) is not None:
        why = "until every rank has saved its part"
        if plan.copy_bytes is not None:
            why = (
                f"while it {_copy(plan.copy_bytes, plan.copy_bytes_per_s)}. Writing then takes "
                f"{format_seconds(figures.save_duration_s or 0)}, and a save that is due sooner "
                "would wait for that too"
            )
        yield "Stall", f"{format_seconds(stall_s)} for each save, {why}"
    if figures.load_duration_s is not None:
        read_bytes = figures.loads[0].bytes if figures.loads else None
        restore = _restore(plan, read_bytes)
        yield "Restart", f"{format_seconds(figures.load_duration_s)} of reading: {restore}"


def _copy(size_bytes: int, bytes_per_s: int | None) -> str:
    rate = format_rate(bytes_per_s or 0)
    assumed = "an assumed " * (bytes_per_s == Checkpoint.copy_bytes_per_s)
    return f"copies up to {format_bytes(size_bytes)} off each accelerator, at {assumed}{rate}"


def _restore(plan: CheckpointPlan, read_bytes: int | None = None) -> str:
    ranks = plan.restore_ranks or plan.ranks
    read_bytes = read_bytes or plan.restore_bytes or plan.checkpoint_bytes
    text = f"{counted(ranks, 'rank')} read{'s' * (ranks == 1)} {format_bytes(read_bytes)}"
    if (times := read_bytes / plan.checkpoint_bytes) >= _REREADS:
        text += f", {times:.1f} times the checkpoint"
    if plan.skips_rereads:
        text += (
            ". As in DLIO, each reads only what it saved. Real replicas read the weights too, "
            f"as with `raydlio checkpoint --restore-processes {ranks}`"
        )
    return text


def training_rows(figures: TrainingCheckpointFigures) -> list[Row]:
    if not figures.saves:
        return [("Checkpoints", "none finished")]
    how = "in the background" if figures.background else "blocking"
    rows = [("Checkpoint", f"{format_bytes(figures.bytes)}{_scaled(figures.scale)}, {how}")]
    if figures.copy_bytes is not None:
        rows.append(("Copy", f"each save {_copy(figures.copy_bytes, figures.copy_bytes_per_s)}"))
    rows += _transfer_rows(figures)
    if figures.pause_s is None:
        return rows
    pauses = f"{format_seconds(figures.pause_s)} in all"
    if figures.last_wait_s is not None:
        pauses += f", {format_seconds(figures.last_wait_s)} of it waiting for the last save"
    rows.append(("Pauses", pauses))
    if figures.steps_beside_saves is not None:
        beside = counted(figures.steps_beside_saves, "step")
        if figures.step_slowdown_percent is not None:
            beside += (
                f", {figures.step_slowdown_percent:+.1f}% in time against the others, which cost "
                f"{figures.slowdown_au_points:.2f} points of AU"
            )
        rows.append(("Beside a save", beside))
    return rows


def _layout_rows(plan: CheckpointPlan) -> list[Row]:
    split = f"tensor {plan.tensor}, pipeline {plan.pipeline}, data {plan.data:,}"
    subset = f"; a subset of {plan.ranks:,} of its {plan.full_ranks:,} ranks" if plan.subset else ""
    job = f"{split}, ZeRO {plan.zero_stage}{subset}"
    size = f"{format_bytes(plan.checkpoint_bytes)} in {counted(plan.files, 'file')}"
    if plan.like:
        job = f"{counted(plan.ranks, 'rank')}, with files like those in {plan.like}"
    else:
        size += (
            f"{' of DCP' * (plan.layout == 'dcp')} (model {format_bytes(plan.model_bytes)}, "
            f"optimizer {format_bytes(plan.optimizer_bytes)})"
        )
    return [("Job", job), ("Checkpoint", size + _scaled(plan.scale))]


def _scaled(scale: float) -> str:
    return f", scaled to {three_digits(scale)} of its size" if scale < 1 else ""


def _transfer_rows(figures: CheckpointFigures) -> list[Row]:
    rows = []
    for operation in ("save", "load"):
        done, rate, stdev, duration_s = (
            getattr(figures, f"{operation}{key}")
            for key in ("s", "_bytes_per_s", "_bytes_per_s_stdev", "_duration_s")
        )
        text = f"{len(done):,} finished"
        if overall := figures.overall_rate(operation):
            spread = f" ± {format_rate(stdev)}" if len(done) > 1 else ""
            text = (
                f"{format_rate(overall)}{spread}; "
                f"{counted(len(done), operation)} of {format_seconds(duration_s)}"
            )
            if rate > _SAME_RATE * overall:
                text += f"; DLIO's mean of the rates is {format_rate(rate)}"
        if done:
            rows.append((operation.capitalize(), text))
    return rows
