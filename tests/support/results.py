"""Results that cost no run: those stored by the first release, and variations of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

import raydlio
from raydlio.config.host_plan import HostPlan
from raydlio.metrics.records import steps_table
from raydlio.results.base import Failure
from raydlio.results.folder import ResultsFolder
from raydlio.results.summary import Score, Summary
from raydlio.studies.suite.plan import PlannedPart, SuitePlan

STORED = Path(__file__).resolve().parents[1] / "results" / "format_1"


def stored(kind="training"):
    return raydlio.load_result(STORED / kind)


def saved(result, parent, name="run"):
    folder = ResultsFolder(parent, name)
    folder.save(result)
    return Path(folder.path)


def with_figures(result, part="train", **figures):
    return replace(result, **{part: replace(getattr(result, part), **figures)})


def unfinished(status="failed", message="rank 1 on h2 stalled"):
    result = replace(stored(), status=status, error=Failure(message=message), evidence=None)
    result = replace(result, reads=None, latencies=None, host_figures=None, timeline=None)
    return with_figures(result, au_percent=None, meets_au_bar=None, samples_per_s=None, epochs=())


def synthetic(hosts, ranks_per_host, steps, slow_rank=0):
    """Each step takes 0.1 s of compute, after the slow rank has waited 0.3 s for its data."""
    result, ranks = stored(), len(hosts) * ranks_per_host
    noise = np.random.default_rng(1)
    step, zero = np.arange(steps), np.zeros(steps)
    rows = []
    for rank in range(ranks):
        wait_s = zero + 0.3 if rank == slow_rank else noise.uniform(0, 0.1, steps)
        times = (0.4 * step, wait_s, zero + 0.1, 0.3 - wait_s, zero)
        rows.append(np.column_stack((zero, zero + 1, step + 1, *times, zero + 2, zero + 2**20)))
    (figures, *_), count = result.host_figures.to_pylist(), 100_000
    reads = {
        "rank": np.arange(count) % ranks,
        "lane": np.zeros(count, int),
        "start_s": np.linspace(0, 0.4 * steps, count),
        "duration_s": np.full(count, 1e-6),
        "bytes": np.full(count, 2**20),
        "file": ["train/img_0000001_of_1000000.npz"] * count,
    }
    plans = tuple(HostPlan(name, ranks_per_host) for name in hosts)
    return replace(
        result,
        plan=replace(result.plan, ranks=ranks, hosts=plans),
        steps=steps_table([each.tobytes() for each in rows]),
        reads=pa.table(reads),
        timeline=None,
        host_figures=pa.Table.from_pylist(
            [figures | {"host": name, "p99_s": (n + 1) / 100} for n, name in enumerate(hosts)]
        ),
    )


def summary(name, values, key="save_bytes_per_s", kind="checkpoint", **fields):
    defaults = {"title": name, "status": "completed", "answer": "Saves", "tone": "plain"}
    scores = (Score.of(key, values),)
    return Summary(name=name, kind=kind, runs=len(values), scores=scores, **defaults | fields)


def suite_of(*parts, label=None, status="completed", meta=None):
    planned = (
        PlannedPart(name=p.name, kind=p.kind, description="", seconds=60, estimated_bytes=1)
        for p in parts
    )
    plan = SuitePlan(
        data_dir="/d", time_budget_s=60, space_budget_bytes=1, parts=tuple(planned), cautions=()
    )
    return raydlio.Suite(
        status=status,
        error=None if status == "completed" else Failure(message="a part failed"),
        results_path=f"/results/{label}",
        started_at="2026-01-01T00:00:00",
        ended_at="2026-01-01T00:01:00",
        label=label,
        meta=meta or {},
        runs=(),
        data_dir="/d",
        work_dir="/d/w",
        made_folders=(),
        command="raydlio suite --data-dir /d",
        plan=plan,
        parts=parts,
        hosts=(),
        storage=(),
        elapsed_s=60,
        peak_bytes=1,
    )
