"""`dlio.log`: the messages of DLIO's rank 0 that scripts look for, written after the run."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from raydlio.compat.dlio.metrics import metric_lines
from raydlio.compat.dlio.rank_files import (
    DlioRankRecord,
    checkpoint_entries,
    rank_records,
    timestamp,
)
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.training.result import Result
from raydlio.units import GIB

LOG_FILE = "dlio.log"
DATAGEN_END = "[OUTPUT] The next run of raydlio in this folder replaces this log\n"

_Message = tuple[str, str]
"""Its time and its text."""


def run_log(result: Result | CheckpointResult, workload: Workload) -> str:
    start, end = timestamp(result.started_at), timestamp(result.ended_at)
    text = _output([(start, _running(workload, result.plan.ranks))])
    if result.error:
        return f"{text}[ERROR] {end} The run is {result.status}: {result.error.message}\n"
    messages: list[_Message] = []
    if isinstance(result, CheckpointResult):
        plan = result.plan
        sizes = {
            "Model": plan.model_bytes,
            "Optimizer state": plan.optimizer_bytes,
            "Total checkpoint": plan.checkpoint_bytes,
        }
        mode = " (subset)" if plan.subset else ""
        messages += [(start, f"{n} size: {size / GIB:.6f} GiB{mode}") for n, size in sizes.items()]
    else:
        first = next(rank_records(result, workload))
        messages += [each for epoch in first.stats for each in _epoch(result, first, epoch)]
    messages += _checkpoints(result)
    text += _output(sorted(messages, key=lambda message: message[0]))
    text += "".join(f"[WARNING] {end} {warning.message}\n" for warning in result.warnings)
    text += _output([(end, f"Saved outputs in {result.results_path}")])
    lines = metric_lines(result, result.plan.ranks)
    return f"{text}[OUTPUT] Averaged metric over all steps/epochs\n{lines}\n"


def datagen_log(workload: Workload, ranks: int, start: str, end: str, error: str | None) -> str:
    text = _output([(start, _running(workload, ranks)), (start, "Starting data generation")])
    text += f"[ERROR] {end} {error}\n" if error else _output([(end, "Generation done")])
    return text + DATAGEN_END


def _output(messages: list[_Message]) -> str:
    return "".join(f"[OUTPUT] {time} {text}\n" for time, text in messages)


def _running(workload: Workload, ranks: int) -> str:
    flow = workload.workflow
    modes = {
        "Generating data": flow.generate_data,
        "Training": flow.train,
        "Evaluation": flow.evaluation,
        "Checkpointing": flow.checkpoint,
    }
    names = " & ".join(name for name, is_on in modes.items() if is_on)
    return f"Running DLIO [{names}] with {ranks} process(es)"


def _epoch(result: Result, record: DlioRankRecord, epoch: str) -> Iterator[_Message]:
    """AU and throughput are those of all ranks, where DLIO logs rank 0's."""
    stats, compute_s = record.stats[epoch], record.series[epoch]["compute"]["block1"]
    steps, block = result.plan.steps_per_epoch, stats["block1"]
    figures, label = result.train.epochs[int(epoch) - 1], f"Epoch {epoch} - Block 1 [Training]"
    yield block["start"], f"Starting epoch {epoch}: {steps} steps expected"
    yield block["start"], "Starting block 1"
    end = block["end"]
    yield end, f"Ending block 1 - {steps} steps completed in {block['duration']} s"
    yield end, f"{label} Accelerator Utilization [AU] (%): {figures.au_percent:.4f}"
    yield end, f"{label} Throughput (samples/second): {figures.samples_per_s:.4f}"
    measured = f"{np.mean(compute_s):.4f}+/-{np.std(compute_s):.4f}"
    wanted = result.workload["train"]["computation_time"]
    wanted = wanted if isinstance(wanted, dict) else {"mean": wanted}
    yield end, f"{label} Computation time per step (second): {measured} (set value: {wanted})"
    yield end, f"Ending epoch {epoch} - {steps} steps completed in {stats['duration']} s"
    if block := stats.get("eval"):
        steps = result.plan.eval_steps
        yield block["start"], f"Starting eval - {steps} steps expected"
        yield block["end"], f"Ending eval - {steps} steps completed in {block['duration']} s"


def _checkpoints(result: Result | CheckpointResult) -> Iterator[_Message]:
    for action, epoch, step, number, stats in checkpoint_entries(result):
        what = f"{action.removesuffix('e')}ing checkpoint {number}"
        figures = f"in {stats['duration']:.4f} s; Throughput: {stats['throughput']:.4f} GiB/s"
        yield stats["start"], f"Starting {what} after total step {step} for epoch {epoch}"
        yield stats["end"], f"Finished {what} for epoch {epoch} {figures}"
