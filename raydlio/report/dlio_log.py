"""`dlio.log`: the messages of DLIO's rank 0 that scripts look for, written after the run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from raydlio.config.workload import Workload
from raydlio.report.checkpoint_result import CheckpointResult
from raydlio.report.dlio_metrics import dlio_metric, metric_lines
from raydlio.report.dlio_ranks import rank_records, timestamp
from raydlio.report.result import Result
from raydlio.units import GIB

LOG_FILE = "dlio.log"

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
    for epoch, stats in next(rank_records(result, workload)).stats.items():
        if isinstance(result, Result):
            messages += _epoch(result, int(epoch), stats)
        messages += _checkpoints(epoch, stats)
    text += _output(sorted(messages, key=lambda message: message[0]))
    text += "".join(f"[WARNING] {end} {doubt.message}\n" for doubt in result.warnings)
    text += _output([(end, f"Saved outputs in {result.results_path}")])
    lines = metric_lines(dlio_metric(result.to_dict()), result.plan.ranks)
    return f"{text}[OUTPUT] Averaged metric over all steps/epochs\n{lines}\n"


def datagen_log(workload: Workload, ranks: int, start: str, end: str, error: str | None) -> str:
    text = _output([(start, _running(workload, ranks)), (start, "Starting data generation")])
    return text + (f"[ERROR] {end} {error}\n" if error else _output([(end, "Generation done")]))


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


def _epoch(result: Result, epoch: int, stats: dict[str, Any]) -> Iterator[_Message]:
    """AU and throughput are those of all ranks, where DLIO logs rank 0's."""
    steps, block = result.plan.steps_per_epoch, stats["block1"]
    figures, label = result.train.epochs[epoch - 1], f"Epoch {epoch} - Block 1 [Training]"
    yield block["start"], f"Starting epoch {epoch}: {steps} steps expected"
    yield block["start"], "Starting block 1"
    end = block["end"]
    yield end, f"Ending block 1 - {steps} steps completed in {block['duration']} s"
    yield end, f"{label} Accelerator Utilization [AU] (%): {figures.au_percent:.4f}"
    yield end, f"{label} Throughput (samples/second): {figures.samples_per_s:.4f}"
    yield end, f"Ending epoch {epoch} - {steps} steps completed in {stats['duration']} s"
    if block := stats.get("eval"):
        steps = result.plan.eval_steps
        yield block["start"], f"Starting eval - {steps} steps expected"
        yield block["end"], f"Ending eval - {steps} steps completed in {block['duration']} s"


def _checkpoints(epoch: str, stats: dict[str, Any]) -> Iterator[_Message]:
    for name, entry in stats.items():
        action, is_checkpoint, number = name.partition("_ckpt")
        if is_checkpoint:
            what = f"{action.removesuffix('e')}ing checkpoint {number} for epoch {epoch}"
            rate = f"Throughput: {entry['throughput']:.4f} GiB/s"
            yield entry["start"], f"Starting {what}"
            yield entry["end"], f"Finished {what} in {entry['duration']:.4f} s; {rate}"
