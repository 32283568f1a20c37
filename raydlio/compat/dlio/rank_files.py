"""What DLIO records for each rank: its steps, and when each epoch and checkpoint ran.

An epoch is always one block, since a checkpoint's pause is taken out of its step.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.training.figures import phase_figures, rows_of
from raydlio.kinds.training.plan import au_bar_percent, metric_window
from raydlio.kinds.training.result import Result
from raydlio.metrics.hosts import HostFacts
from raydlio.metrics.records import PHASES, Phase, split_merged
from raydlio.units import GIB

if TYPE_CHECKING:
    import pyarrow as pa

_SERIES = ("load", "proc", "throughput", "au", "compute")


@dataclass(frozen=True)
class DlioRankRecord:
    rank: int
    host: HostFacts
    stats: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By epoch: the content of `per_epoch_stats.json`."""
    series: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By epoch: its part of `RANK_output.json`."""


class CheckpointEntry(NamedTuple):
    action: str
    epoch: str
    step: str
    number: int
    """Within its epoch."""
    stats: dict[str, Any]


def timestamp(moment: datetime | str, later_s: float = 0.0) -> str:
    """Local time without a zone."""
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return f"{(moment + timedelta(seconds=later_s)).astimezone():%Y-%m-%dT%H:%M:%S.%f}"


def rank_records(result: Result | CheckpointResult, workload: Workload) -> Iterator[DlioRankRecord]:
    """Of a completed run, one rank at a time, since a long run's records are large."""
    hosts = [host for host in result.hosts for _ in range(host.ranks)]
    if isinstance(result, Result):
        steps = result.all_step_rows().sort_by("rank")
        edges = np.searchsorted(steps["rank"].to_numpy(), np.arange(len(hosts) + 1))
    transfers = list(checkpoint_entries(result))
    for rank, host in enumerate(hosts):
        record = DlioRankRecord(rank, host)
        if isinstance(result, Result):
            own = steps.slice(edges[rank], edges[rank + 1] - edges[rank])
            for phase in PHASES if result.eval else PHASES[:1]:
                _add_phase(record, own, phase, result, workload)
        else:
            start = transfers[0].stats["start"]
            record.stats["1"] = {"start": start, "end": start}
            record.series["1"] = {name: {} for name in _SERIES} | {"start": start}
        for entry in transfers:
            stats = record.stats[entry.epoch]
            stats[f"{entry.action}_ckpt{entry.number}"] = entry.stats
            stats["end"] = max(stats["end"], entry.stats["end"])
        for epoch, stats in record.stats.items():
            record.series[epoch]["end"] = stats["end"]
            if isinstance(result, Result):
                saved = [each["end"] for name, each in stats.items() if name.startswith("save_")]
                trained = datetime.fromisoformat(max([stats["block1"]["end"], *saved]))
                duration = trained - datetime.fromisoformat(stats["start"])
                stats["duration"] = f"{duration.total_seconds():.2f}"
        yield record


def _add_phase(
    record: DlioRankRecord, steps: pa.Table, phase: Phase, result: Result, workload: Workload
) -> None:
    import pyarrow.compute as pc

    count = result.plan.steps_per_epoch if phase == "train" else result.plan.eval_steps
    block = "block1" if phase == "train" else "eval"
    steps = rows_of(steps, phase)
    alone = steps.drop_columns("rank").append_column("rank", [np.zeros(len(steps), np.int32)])
    figures = phase_figures(
        alone,
        phase,
        ranks=1,
        steps_per_epoch=count,
        window=metric_window(workload, count),
        sample_bytes=workload.dataset.sample_bytes,
        au_bar_percent=au_bar_percent(workload),
        completed=True,
    )
    origin = result.first_step_at or result.started_at
    for epoch in figures.epochs:
        rows = steps.filter(pc.field("epoch") == epoch.epoch)
        singles, _ = split_merged(rows)
        wait_s, compute_s = singles["wait_s"].to_numpy(), singles["compute_s"].to_numpy()
        start_s = rows["start_s"][0].as_py()
        start, end = timestamp(origin, start_s), timestamp(origin, start_s + epoch.duration_s)
        stats = record.stats.setdefault(str(epoch.epoch), {"start": start})
        stats[block] = {"start": start, "end": end, "duration": f"{epoch.duration_s:.2f}"}
        stats["end"] = end
        series = record.series.setdefault(
            str(epoch.epoch),
            {name: {} for name in _SERIES} | {"host_meminfo": record.host.meminfo},
        )
        series["load"][block] = wait_s.tolist()
        series["proc"][block] = (wait_s + compute_s).tolist()
        series["compute"][block] = compute_s.tolist()
        series["au"][block] = epoch.au_percent
        series["throughput"][block] = epoch.samples_per_s


def checkpoint_entries(result: Result | CheckpointResult) -> Iterator[CheckpointEntry]:
    if not result.checkpoint:
        return
    for action, done in (("save", result.checkpoint.saves), ("load", result.checkpoint.loads)):
        counts: dict[str, int] = {}
        for each in done:
            epoch, step = re.findall(r"[0-9]+", each.name)
            counts[epoch] = counts.get(epoch, 0) + 1
            stats = {
                "start": timestamp(each.started_at),
                "end": timestamp(each.started_at, each.duration_s),
                "duration": each.duration_s,
                "throughput": each.bytes_per_s / GIB,
            }
            yield CheckpointEntry(action, epoch, step, counts[epoch], stats)
