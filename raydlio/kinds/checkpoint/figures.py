"""The figures of checkpointing, from what each rank recorded of each save and load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any

import numpy as np

from raydlio.metrics.records import step_counts
from raydlio.metrics.transfers import RankTransfer

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """One save or load that every rank finished."""

    number: int
    name: str
    started_at: str
    duration_s: float
    bytes: int
    bytes_per_s: float
    slowest_rank: int


@dataclass(frozen=True, kw_only=True)
class CheckpointRates:
    """The figures that DLIO reports too: means over the checkpoints of a completed run."""

    bytes: int | None
    """Of one checkpoint."""
    save_bytes_per_s: float | None = None
    save_bytes_per_s_stdev: float | None = None
    save_duration_s: float | None = None
    load_bytes_per_s: float | None = None
    load_bytes_per_s_stdev: float | None = None
    load_duration_s: float | None = None

    def overall_rate(self, operation: str) -> float | None:
        """All bytes over all the time. DLIO's mean of the rates hides one very slow transfer."""
        mean: float | None = getattr(self, f"{operation}_bytes_per_s")
        done: Sequence[Transfer] = getattr(self, f"{operation}s", ())  # DLIO's results have none.
        if mean is None or not done:
            return mean
        return sum(each.bytes for each in done) / sum(each.duration_s for each in done)


@dataclass(frozen=True, kw_only=True)
class CheckpointFigures(CheckpointRates):
    bytes: int
    scale: float
    """Below 1, the model was shrunk."""
    stall_s: float | None = None
    """How long a save stops training: all of it, or in the background only the copy off the
    accelerators. None during training, which has `pause_s`, and in results of earlier releases."""
    save_duration_s_stdev: float | None = None
    load_duration_s_stdev: float | None = None
    saves: tuple[Transfer, ...] = ()
    loads: tuple[Transfer, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TrainingCheckpointFigures(CheckpointFigures):
    checkpoint_folder: str = ""
    background: bool = False
    copy_bytes: int | None = None
    copy_bytes_per_s: int | None = None
    """The most that a rank copies off its accelerator for a background save, and how fast."""
    pause_s: float | None = None
    """How long training stood still for checkpoints, in all."""
    last_wait_s: float | None = None
    """The part of that in which the finished training waited for the last background save."""
    au_with_pauses_percent: float | None = None
    au_points_lost: float | None = None
    """The points of AU lost to the pauses, which AU itself leaves out."""
    steps_beside_saves: int | None = None
    step_slowdown_percent: float | None = None
    """How much longer those steps took than the others. None if either kind is missing."""
    slowdown_au_points: float | None = None
    """How much higher AU itself would be had those steps been like the others."""


@dataclass(frozen=True)
class Overlap:
    """A background save ran beside the steps after `after`, up to `until`: each (epoch, step)."""

    after: tuple[int, int]
    until: tuple[int, int]


def transfer(number: int, parts: Sequence[RankTransfer]) -> Transfer:
    duration_s, size_bytes = max(p.duration_s for p in parts), sum(p.bytes for p in parts)
    started = datetime.fromtimestamp(parts[0].started_unix_s).astimezone()
    return Transfer(
        number=number,
        name=parts[0].name,
        started_at=started.isoformat(timespec="microseconds"),
        duration_s=duration_s,
        bytes=size_bytes,
        bytes_per_s=size_bytes / duration_s,
        slowest_rank=max(parts, key=lambda part: part.own_s).rank,
    )


def transfer_figures(records: Sequence[RankTransfer], completed: bool) -> dict[str, Any]:
    """The fields of `CheckpointFigures` that are measured."""
    figures: dict[str, Any] = {}
    for operation in ("save", "load"):
        parts: dict[str, list[RankTransfer]] = {}
        for record in records:
            if record.operation == operation:
                parts.setdefault(record.name, []).append(record)
        done = tuple(transfer(number, each) for number, each in enumerate(parts.values(), 1))
        figures[f"{operation}s"] = done
        for quantity in ("bytes_per_s", "duration_s") if done and completed else ():
            values = [getattr(each, quantity) for each in done]
            figures[f"{operation}_{quantity}"] = fmean(values)
            figures[f"{operation}_{quantity}_stdev"] = pstdev(values)
    return figures


def cost_figures(
    steps: pa.Table, au_percent: float, epoch_pause_s: float, overlaps: Sequence[Overlap] | None
) -> dict[str, Any]:
    """What checkpoints cost training, as fields of `TrainingCheckpointFigures`.

    `epoch_pause_s` is what the pauses between epochs took, which no step records. `overlaps` is
    None for blocking saves.
    """
    import pyarrow.compute as pc

    steps = steps.filter(pc.field("phase") == "train")
    rank, epoch, step = (steps[n].to_numpy().astype(np.int64) for n in ("rank", "epoch", "step"))
    ranks = int(rank.max()) + 1
    step_s = np.sum([steps[name].to_numpy() for name in ("wait_s", "compute_s", "barrier_s")], 0)
    training_s = float(step_s.sum()) / ranks
    pause_s = float(steps["checkpoint_s"].to_numpy().sum()) / ranks + epoch_pause_s
    with_pauses = au_percent * training_s / (training_s + pause_s)
    figures: dict[str, Any] = {
        "pause_s": pause_s,
        "au_with_pauses_percent": with_pauses,
        "au_points_lost": au_percent - with_pauses,
    }
    if overlaps is None:
        return figures
    # Saves follow one another, so a step lies beside one if an odd number of edges precede it.
    edges = [e << 32 | s for overlap in overlaps for e, s in (overlap.after, overlap.until)]
    beside = np.searchsorted(np.array(edges, np.int64), epoch << 32 | step) % 2 == 1
    counts = step_counts(steps)
    figures["steps_beside_saves"] = int(counts[beside].sum()) // ranks
    # An epoch's first step waits for the first batch, with or without a save.
    slowed, others = beside & (step > 1), ~beside & (step > 1)
    if slowed.any() and others.any():
        slowed_s, usual_s = (float(step_s[of].sum() / counts[of].sum()) for of in (slowed, others))
        extra_s = (slowed_s - usual_s) * int(counts[slowed].sum()) / ranks
        unslowed = min(100.0, au_percent * training_s / (training_s - extra_s))
        figures["step_slowdown_percent"] = 100 * (slowed_s / usual_s - 1)
        figures["slowdown_au_points"] = unslowed - au_percent
    return figures
