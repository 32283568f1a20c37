"""A training plan and result in words: their titles, and their rows in the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raydlio.config.parsing.keys import flatten
from raydlio.config.presets import presets
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.view import training_rows
from raydlio.kinds.training.diagnosis.evidence import Operations
from raydlio.kinds.training.figures import Figures
from raydlio.kinds.training.plan import (
    MEMORY_MULTIPLE,
    MIN_STEPS_PER_EPOCH,
    NeededDataset,
    Plan,
    read_memory,
)
from raydlio.kinds.training.read_plan import Reading, unmodelled_loader
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.user_loader.arguments import flag_of
from raydlio.output.text import plan_text
from raydlio.results.view import Row
from raydlio.units import counted, format_bytes, format_rate, format_seconds, three_digits

# The dataset's size, the number of epochs and the readers' tuning are the user's to choose.
_DEFINING_KEYS = (
    "dataset.format",
    "dataset.num_samples_per_file",
    "dataset.record_",
    "dataset.compression",
    "dataset.parquet.",
    "reader.data_loader",
    "reader.delivery",
    "reader.batch_size",
    "reader.file_shuffle",
    "reader.sample_shuffle",
    "reader.preprocess_time",
    "storage.storage_options.columns",
    "train.computation_time",
    "metric.au",
    "output.metric.",
)

_SAME_SIZE = 0.05


def modified_keys(workload: Mapping[str, Any], accelerator: str | None) -> list[str]:
    """The keys in which a workload with a preset's name differs from that preset's load.

    `workload` is plain data, as in a result. Without an accelerator, the nearest preset counts.
    """
    settings = flatten(workload)
    differences = [
        _differences(settings, flatten(Workload.preset(each.model, each.accelerator).to_dict()))
        for each in presets()
        if each.kind == "training"
        and each.model == settings["model.name"]
        and accelerator in (None, each.accelerator)
    ]
    return min(differences, key=len, default=[])


def subject_of(workload: Mapping[str, Any], accelerator: str | None) -> str:
    """Such as "unet3d on H100"."""
    model = model_title(workload, accelerator)
    return f"{model} on {accelerator.upper()}" if accelerator else model


def model_title(workload: Mapping[str, Any], accelerator: str | None) -> str:
    name: str = workload["model"]["name"]
    return f"{name} (modified)" if modified_keys(workload, accelerator) else name


def _differences(settings: Mapping[str, Any], published: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, value in settings.items()
        if key.startswith(_DEFINING_KEYS) and value != published.get(key, value)
    ]


def plan_summary(workload: Workload, plan: Plan) -> str:
    reading, kind = plan.reading, workload.dataset.format
    noun = "file" if kind == "files" else f"{kind} file"
    rows = [
        (
            "Dataset",
            f"{counted(plan.num_files_train, noun)}, "
            f"{format_bytes(plan.dataset_bytes)}{_generated(plan)}",
        ),
        (
            "Steps",
            f"{plan.steps_per_epoch:,} an epoch on every rank, for {counted(plan.epochs, 'epoch')}"
            f"; a batch of {plan.batch_size:,} every "
            f"{format_seconds(workload.train.computation_time.mean_s)}",
        ),
        ("Left out", f"{counted(plan.samples_left_out, 'sample')} an epoch"),
        ("Loader", _loader(workload, plan)),
        (
            "Reads",
            f"{_requests(reading)}, {counted(reading.read_ahead_samples, 'sample')} "
            "ahead, on each rank",
        ),
        ("Memory", _memory(workload, plan)),
    ]
    if plan.eval_epochs:
        times = counted(len(plan.eval_epochs), "time")
        rows.append(("Evaluation", f"{counted(plan.eval_steps, 'step')} on every rank, {times}"))
    if plan.required_bytes_per_s is not None:
        rows.append(("Bandwidth", f"{format_rate(plan.required_bytes_per_s)} for an AU of 100%"))
    if (needed := plan.min_num_files_train) is not None:
        enough = "met" if plan.num_files_train >= needed else "not met"
        rows.append(("MLPerf size", f"at least {counted(needed, 'file')}: {enough}"))
    if plan.needed_dataset:
        rows += _needed(plan.needed_dataset, plan.min_num_files_train is not None)
    title = heading(
        model_title(workload.to_dict(), workload.accelerator), workload.accelerator, plan.ranks
    )
    return plan_text(title, plan.hosts, rows)


def _needed(needed: NeededDataset, knows_memory: bool) -> list[Row]:
    reason = {
        "memory": f"{MEMORY_MULTIPLE} times the hosts' memory",
        "steps": f"MLPerf's {MIN_STEPS_PER_EPOCH} steps an epoch",
        "workload": "the steps that the workload asks for",
    }[needed.set_by]
    files = counted(needed.num_files_train + needed.num_files_eval, "file")
    lines = [f"{files}, {format_bytes(needed.dataset_bytes)}, for {reason}", needed.flag]
    if not knows_memory:
        lines.append("The hosts' memory may call for more: add --client-host-memory-in-gb.")
    return [("" if n else "Needs", line) for n, line in enumerate(lines) if line]


def _requests(reading: Reading) -> str:
    reads, size = reading.reads_in_flight, format_bytes(reading.request_bytes)
    if (ranges := reading.requests_per_read) == 1:
        return f"up to {size} a request, {reads:,} in flight"
    return f"{counted(reads, 'object')} in flight, each in ranges of {size}, {ranges} at once"


def _memory(workload: Workload, plan: Plan) -> str:
    memory = read_memory(workload, plan)
    most = least = format_bytes(memory.size_bytes)
    if not plan.reading.objects:
        most = format_bytes(replace(memory, kept_bytes=None).size_bytes)
    text = f"up to about {most} a rank for its reads"
    return text if least == most else f"{text}, or {least} on ext4, XFS, Btrfs, tmpfs or NFS"


def _generated(plan: Plan) -> str:
    written = plan.generated_bytes
    if written is None or abs(written - plan.dataset_bytes) <= _SAME_SIZE * plan.dataset_bytes:
        return ""
    return f" nominal; datagen writes about {format_bytes(written)}"


def result_rows(result: Result) -> list[Row]:
    keys = modified_keys(result.workload, result.accelerator_type)
    rows = _figures(result.train, "", ", on a modified workload" if keys else "")
    if keys:
        rows.append(("Modified", ", ".join(keys)))
    if operations := result.evidence and result.evidence.operations:
        rows += _operations(operations)
    arguments = result.loader.arguments if result.loader else {}
    flags = (flag_of(name, value) for name, value in arguments.items())
    rows.append(("Loader", " ".join([result.plan.reading.loader, *flags])))
    if (loader := result.loader) and loader.cores_needed is not None:
        rows.append(
            (
                "Loader's CPU",
                f"{three_digits(loader.cores_needed)} cores needed for each accelerator",
            )
        )
    if result.eval:
        rows += _figures(result.eval, "Eval ")
    if result.checkpoint:
        rows += training_rows(result.checkpoint)
    if result.calibration:
        rows.append(("Calibration", f"AU {result.calibration.au_percent:.2f}% on null://"))
    if result.steps_are_sampled:
        kept = "a sample, with the slowest steps; the figures are of all (--keep-all-steps)"
        rows.append(("Step records", kept))
    if result.retries:
        rows.append(("Retries", f"{counted(result.retries, 'request')} had to be repeated"))
    return rows


def heading(model: str, accelerator: str | None, ranks: int) -> str:
    return (
        f"{model}, {counted(ranks, f'{accelerator} accelerator' if accelerator else 'accelerator')}"
    )


def _loader(workload: Workload, plan: Plan) -> str:
    reading = plan.reading
    text = reading.loader
    if reading.fetching != "pool":
        text += f", with {counted(reading.workers, 'worker')}"
    if asked := unmodelled_loader(workload):
        text += f"; note: {asked} has no model, and this one stands in"
    return text


def _operations(operations: Operations) -> list[Row]:
    parts = (
        ("open", operations.open),
        ("first byte", operations.first_byte),
        ("each further request", operations.transfer),
    )
    files = counted(round(operations.files_per_s), "file")
    rates = f"{three_digits(operations.per_s)} a second, on {files} a second"
    times = ", ".join(f"{name} {format_seconds(each.mean_s)}" for name, each in parts if each)
    return [("Operations", rates), ("Mean times", times)]


def _figures(figures: Figures, prefix: str, caveat: str = "") -> list[Row]:
    rows = []
    if figures.au_percent is not None:
        verdict = "meets" if figures.meets_au_bar else "is below"
        spread = f" ± {figures.au_stdev_percent:.2f}" if len(figures.epochs) > 1 else ""
        rows.append(
            (
                f"{prefix}AU",
                f"{figures.au_percent:.2f}%{spread}, which {verdict} "
                f"the bar of {figures.au_bar_percent:g}%{caveat}",
            )
        )
    if (busy := figures.busy_percent) is not None:
        verdict = "meets" if busy >= figures.au_bar_percent else "is below"
        row = ("Busy", f"{busy:.2f}% of the time, which {verdict} the bar")
        rows.insert(int(busy > (figures.au_percent or 0)), row)
    read = format_bytes(figures.bytes_read)
    if figures.samples_per_s and figures.read_bytes_per_s is not None:
        samples = three_digits(figures.samples_per_s)
        rate = f"{format_rate(figures.read_bytes_per_s)} read, {samples} samples/s"
        rows.append((f"{prefix}Throughput", rate))
    if figures.bytes_per_s:
        derived = f"{format_rate(figures.bytes_per_s)}: samples/s times the configured size"
        rows.append((f"{prefix}DLIO's figure", derived))
    fewest, most = min(figures.steps_by_rank), max(figures.steps_by_rank)
    steps = f"{most:,} on every rank" if fewest == most else f"{fewest:,} to {most:,} a rank"
    return [
        *rows,
        (f"{prefix}Really read", read),
        (f"{prefix}Steps", f"{steps}, with {counted(len(figures.epochs), 'epoch')} finished"),
    ]
