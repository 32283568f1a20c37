"""AU and throughput from the raw records, by DLIO's formulas.

For one rank and epoch, the measured time is the whole epoch less the wait and compute of the steps
outside the metric window; every barrier counts, and no checkpoint. AU is the window's compute over
that time. Across ranks AU is averaged and throughput summed; across epochs both are averaged.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raydlio.metrics.records import Phase, step_counts

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class DlioEpoch:
    """The figures of an epoch that DLIO reports too."""

    epoch: int
    duration_s: float | None
    au_percent: float | None
    """None if the metric window is empty, which only evaluation may be."""
    samples_per_s: float | None


@dataclass(frozen=True, kw_only=True)
class EpochFigures(DlioEpoch):
    duration_s: float
    samples_per_s: float
    bytes_read: int
    wait_percent: float | None
    barrier_percent: float | None


@dataclass(frozen=True, kw_only=True)
class DlioFigures:
    """The figures of training, or of evaluation, that DLIO reports too."""

    au_percent: float | None = None
    au_stdev_percent: float | None = None
    au_bar_percent: float | None
    meets_au_bar: bool | None = None
    samples_per_s: float | None = None
    samples_per_s_stdev: float | None = None
    bytes_per_s: float | None = None
    """DLIO's figure: samples a second times the configured sample size."""
    epochs: tuple[DlioEpoch, ...]


@dataclass(frozen=True, kw_only=True)
class Figures(DlioFigures):
    """Of training or of evaluation. The means are None unless the run completed."""

    au_bar_percent: float
    busy_percent: float | None = None
    """Compute time over elapsed time for the whole run, with its evaluation and its pauses for
    checkpoints. Only training has it, like the next."""
    meets_bar: bool | None = None
    """Whether both AU and `busy_percent` reach the bar, and no request failed."""
    read_bytes_per_s: float | None = None
    """The bytes really read, over the epochs' whole duration."""
    wait_percent: float | None = None
    barrier_percent: float | None = None
    bytes_read: int
    steps_by_rank: tuple[int, ...]
    epochs: tuple[EpochFigures, ...]
    """Those that every rank finished."""


def phase_figures(
    steps: pa.Table,
    phase: Phase,
    *,
    ranks: int,
    steps_per_epoch: int,
    window: range,
    sample_bytes: float,
    au_bar_percent: float,
    completed: bool,
) -> Figures:
    steps = rows_of(steps, phase).drop_columns(["phase", "start_s"])
    columns = {name: steps[name].to_numpy() for name in steps.column_names}
    counts = step_counts(steps)
    order = np.argsort(columns["epoch"], kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(columns["epoch"][order])) + 1)
    epochs = tuple(
        _epoch_figures(
            {name: values[rows] if len(groups) > 1 else values for name, values in columns.items()},
            phase,
            window,
        )
        for rows in groups
        if 0 < counts[rows].sum() == ranks * steps_per_epoch
    )
    steps_by_rank, bytes_read = step_totals(steps, ranks)
    if not (completed and epochs):
        return Figures(
            au_bar_percent=au_bar_percent,
            bytes_read=bytes_read,
            steps_by_rank=steps_by_rank,
            epochs=epochs,
        )
    au = [epoch.au_percent for epoch in epochs if epoch.au_percent is not None]
    rates = [epoch.samples_per_s for epoch in epochs]
    return Figures(
        au_percent=fmean(au) if au else None,
        au_stdev_percent=pstdev(au) if au else None,
        au_bar_percent=au_bar_percent,
        meets_au_bar=fmean(au) >= au_bar_percent if au else None,
        samples_per_s=fmean(rates),
        samples_per_s_stdev=pstdev(rates),
        bytes_per_s=fmean(rates) * sample_bytes,
        read_bytes_per_s=bytes_read / sum(epoch.duration_s for epoch in epochs),
        wait_percent=_mean([epoch.wait_percent for epoch in epochs]),
        barrier_percent=_mean([epoch.barrier_percent for epoch in epochs]),
        bytes_read=bytes_read,
        steps_by_rank=steps_by_rank,
        epochs=epochs,
    )


def step_totals(steps: pa.Table, ranks: int) -> tuple[tuple[int, ...], int]:
    """Each rank's number of steps, and the bytes that all ranks read."""
    by_rank = np.bincount(steps["rank"].to_numpy(), step_counts(steps), ranks).astype(np.int64)
    return tuple(by_rank.tolist()), int(steps["bytes_read"].to_numpy().sum())


def rows_of(steps: pa.Table, phase: Phase, last_epoch: int | None = None) -> pa.Table:
    """Copies nothing in the usual case, in which every row is wanted."""
    import pyarrow.compute as pc

    wanted = pc.equal(steps["phase"], phase)
    if last_epoch is not None:
        wanted = pc.and_(wanted, pc.less_equal(steps["epoch"], last_epoch))
    return steps if pc.all(wanted).as_py() else steps.filter(wanted)


def _epoch_figures(
    columns: dict[str, NDArray[np.float64]], phase: Phase, window: range
) -> EpochFigures:
    def by_rank(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.bincount(columns["rank"].astype(np.intp), values).astype(np.float64)

    inside = (columns["step"] > window.start) & (columns["step"] <= window.stop)
    wait_s, compute_s = by_rank(columns["wait_s"] * inside), by_rank(columns["compute_s"] * inside)
    barrier_s = by_rank(columns["barrier_s"])
    whole_s = by_rank(columns["wait_s"] + columns["compute_s"]) + barrier_s
    measured_s = wait_s + compute_s + barrier_s

    def percent(part_s: NDArray[np.float64]) -> float | None:
        return float(np.mean(100 * part_s / measured_s)) if window else None

    if phase == "train":
        samples_per_s = by_rank(columns["samples"] * inside) / measured_s
    else:  # DLIO applies no window to evaluation's throughput.
        samples_per_s = by_rank(columns["samples"]) / whole_s
    return EpochFigures(
        epoch=int(columns["epoch"][0]),
        duration_s=float((whole_s + by_rank(columns["checkpoint_s"])).max()),
        au_percent=percent(compute_s),
        samples_per_s=float(samples_per_s.sum()),
        bytes_read=int(columns["bytes_read"].sum()),
        wait_percent=percent(wait_s),
        barrier_percent=percent(barrier_s),
    )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
