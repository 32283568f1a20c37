"""The plan of a training run. Its step counts are the only ones: no rank derives its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from raydlio.config.host_plan import HostPlan
from raydlio.config.workload import Workload
from raydlio.dataset.size import require_modest_spread
from raydlio.errors import ConfigError
from raydlio.kinds.training.memory import ReadMemory
from raydlio.kinds.training.read_plan import Reading, plan_reading
from raydlio.metrics.records import block_steps
from raydlio.units import counted

_METHOD = 3
_MOST_EVALUATIONS = 1_000_000  # The plan lists them.
FIRST_METHOD = "method 1 (samples in any order, and every file opened before the timing)"

MEMORY_MULTIPLE = 5  # So that the clients' page caches can hold little of the dataset.
MIN_STEPS_PER_EPOCH = 500


@dataclass(frozen=True, kw_only=True)
class NeededDataset:
    num_files_train: int
    num_files_eval: int
    dataset_bytes: int
    set_by: Literal["memory", "steps", "workload"]
    """One half of MLPerf's rule, or the steps that the workload asks for."""
    flag: str | None
    """That gives it to `datagen` and `run`. None for the user's own data."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    ranks: int
    hosts: tuple[HostPlan, ...]
    num_files_train: int
    batch_size: int
    epochs: int
    steps_per_epoch: int
    samples_left_out: int
    """Training samples that no rank reads in an epoch."""
    eval_steps: int
    eval_epochs: tuple[int, ...]
    dataset_bytes: int
    """The samples times their configured size."""
    generated_bytes: int | None = None
    """About what datagen writes. Only `plan` works it out, and not for the user's own data."""
    required_bytes_per_s: float | None
    """What all ranks together must read to keep AU at 100%. None without compute time."""
    min_num_files_train: int | None
    """By MLPerf Storage's sizing rule. None unless the hosts' memory is known."""
    needed_dataset: NeededDataset | None = None
    """What these ranks need, if the given dataset is smaller. Only `plan` works it out."""
    reading: Reading
    read_memory_bytes: int | None = None
    """About the most that each rank's reads take: before a run, if the storage can drop bytes."""
    method: int = 1
    """Rises whenever a change to raydlio's way of measuring moves the figures."""


def plan_training(
    workload: Workload,
    hosts: Sequence[HostPlan],
    *,
    objects: bool = False,
    direct: bool = False,
    total_memory_bytes: float | None = None,
    train_files: int | None = None,
    train_samples: int | None = None,
    eval_samples: int | None = None,
) -> Plan:
    """The sample counts are the workload's, unless the files themselves have been counted."""
    dataset, reader = workload.dataset, workload.reader
    if workload.workflow.generate_data:
        require_modest_spread(dataset)
    ranks = sum(host.ranks for host in hosts)
    if train_samples is None:
        train_samples = dataset.num_files_train * dataset.num_samples_per_file
    if eval_samples is None:
        eval_samples = dataset.num_files_eval * dataset.num_samples_per_file
    steps = _steps(workload, train_samples, ranks, reader.batch_size, "train")
    if (cap := workload.train.total_training_steps) > steps:
        raise ConfigError(
            f"train.total_training_steps is {cap:,}, but the dataset gives each of "
            f"{counted(ranks, 'rank')} only {counted(steps, 'step')} an epoch",
            f"Lower it, or use {_files_for(workload, cap * ranks * reader.batch_size):,} files.",
        )
    steps = cap if cap > 0 else steps
    eval_steps, eval_epochs = 0, range(0)
    if workload.workflow.evaluation:
        eval_steps = _steps(workload, eval_samples, ranks, reader.batch_size_eval, "eval")
        first, every = (
            workload.evaluation.eval_after_epoch,
            workload.evaluation.epochs_between_evals,
        )
        eval_epochs = range(max(first, 1), workload.train.epochs + 1, max(every, 1))
        if len(eval_epochs) > _MOST_EVALUATIONS:
            raise ConfigError(
                f"train.epochs gives {len(eval_epochs):,} evaluations",
                f"Keep it to {_MOST_EVALUATIONS:,}, or raise evaluation.epochs_between_evals.",
            )
    step_bytes = ranks * reader.batch_size * dataset.sample_bytes
    step_s = workload.train.computation_time.mean_s
    reading = plan_reading(workload, reader.batch_size, objects=objects, direct=direct)
    return Plan(
        ranks=ranks,
        hosts=tuple(hosts),
        num_files_train=train_files or dataset.num_files_train,
        batch_size=reader.batch_size,
        epochs=workload.train.epochs,
        steps_per_epoch=steps,
        samples_left_out=train_samples - steps * ranks * reader.batch_size,
        eval_steps=eval_steps,
        eval_epochs=tuple(eval_epochs),
        dataset_bytes=round((train_samples + eval_samples) * dataset.sample_bytes),
        required_bytes_per_s=step_bytes / step_s if step_s else None,
        min_num_files_train=(
            min_num_files_train(workload, ranks, total_memory_bytes) if total_memory_bytes else None
        ),
        reading=reading,
        read_memory_bytes=ReadMemory.at_best(
            workload, reading, steps * reader.batch_size
        ).size_bytes,
        method=_METHOD,
    )


def read_memory(workload: Workload, plan: Plan) -> ReadMemory:
    return ReadMemory.at_best(workload, plan.reading, plan.steps_per_epoch * plan.batch_size)


def describe_method(plan: Plan) -> str:
    if plan.method == 1:
        return FIRST_METHOD
    return f"method {plan.method} with the loader {plan.reading.loader}"


def au_bar_percent(workload: Workload) -> float:
    return round(100 * workload.metric.au, 6)


def metric_window(workload: Workload, steps: int) -> range:
    """The steps of an epoch, from 0, that count towards AU and throughput."""
    metric = workload.output.metric
    return range(metric.exclude_start_steps, steps - metric.exclude_end_steps)


def step_block(workload: Workload, plan: Plan) -> int:
    """How many steps in a row share four step records. 1 gives each step its own."""
    steps = plan.steps_per_epoch * plan.epochs + plan.eval_steps * len(plan.eval_epochs)
    return block_steps(plan.ranks * steps, workload.output.max_step_records)


def require_metric_window(workload: Workload, plan: Plan) -> None:
    if metric_window(workload, plan.steps_per_epoch):
        return
    metric = workload.output.metric
    needed = metric.exclude_start_steps + metric.exclude_end_steps + 1
    files = _files_for(workload, needed * plan.ranks * plan.batch_size)
    is_cut = 0 < workload.train.total_training_steps < needed
    how = "raise --steps, or train.total_training_steps" if is_cut else f"{files:,} files"
    raise ConfigError(
        f"the metric window is empty: an epoch has {counted(plan.steps_per_epoch, 'step')}, and "
        f"output.metric excludes the first {metric.exclude_start_steps} and the last "
        f"{metric.exclude_end_steps}",
        f"Run at least {needed} steps an epoch ({how}), or exclude fewer with "
        "output.metric.exclude_start_steps and exclude_end_steps.",
    )


def shuffle_seed(workload: Workload, epoch: int) -> int | None:
    """The seed of this epoch's order of files, or None to read them in the order of their names."""
    if workload.reader.file_shuffle == workload.reader.sample_shuffle == "off":
        return None
    return workload.train.seed + (epoch if workload.train.seed_change_epoch else 0)


def _steps(workload: Workload, samples: int, ranks: int, batch_size: int, phase: str) -> int:
    if samples < ranks * batch_size:
        enough = _files_for(workload, 2 * ranks * batch_size)
        raise ConfigError(
            f"too few samples for one {phase} step: {counted(ranks, 'rank')} with a batch of "
            f"{batch_size:,} need {ranks * batch_size:,}, and the dataset has {samples:,}",
            "Use fewer accelerators or a smaller batch."
            if workload.dataset.read_only
            else f"Set dataset.num_files_{phase} to {enough:,} "
            "or more, or use fewer accelerators or a smaller batch.",
        )
    return samples // batch_size // ranks


def _files_for(workload: Workload, samples: int) -> int:
    return math.ceil(samples / workload.dataset.num_samples_per_file)


@dataclass(frozen=True, kw_only=True)
class DatasetSize:
    num_files_train: int
    dataset_bytes: int
    set_by: Literal["memory", "steps"]
    """Which half of the rule asks for more files."""


def size_dataset(workload: Workload, ranks: int, total_memory_bytes: float) -> DatasetSize:
    """How large the dataset must be, by MLPerf Storage's rule."""
    dataset = workload.dataset
    file_bytes = dataset.num_samples_per_file * dataset.sample_bytes
    samples = MIN_STEPS_PER_EPOCH * ranks * workload.reader.batch_size
    for_memory = int(MEMORY_MULTIPLE * total_memory_bytes // file_bytes)
    for_steps = samples // dataset.num_samples_per_file
    files = max(for_memory, for_steps, 1)
    return DatasetSize(
        num_files_train=files,
        dataset_bytes=round(files * file_bytes),
        set_by="memory" if for_memory > for_steps else "steps",
    )


def needed_dataset(
    workload: Workload, ranks: int, total_memory_bytes: float
) -> NeededDataset | None:
    """By MLPerf Storage's rule, and for the workload's own steps. None if the dataset has that."""
    dataset, reader, metric = workload.dataset, workload.reader, workload.output.metric
    by_rule = size_dataset(workload, ranks, total_memory_bytes)
    window = metric.exclude_start_steps + metric.exclude_end_steps + 1
    steps = max(workload.train.total_training_steps, window)
    for_steps = _files_for(workload, steps * ranks * reader.batch_size)
    files = {"train": max(by_rule.num_files_train, for_steps), "eval": 0}
    if workload.workflow.evaluation:
        files["eval"] = _files_for(workload, window * ranks * reader.batch_size_eval)
    had = {"train": dataset.num_files_train, "eval": dataset.num_files_eval}
    if not (keys := [f"dataset.num_files_{k}={n}" for k, n in files.items() if n > had[k]]):
        return None
    train, evaluation = (max(files[phase], had[phase]) for phase in files)
    return NeededDataset(
        num_files_train=train,
        num_files_eval=evaluation,
        dataset_bytes=round(
            (train + evaluation) * dataset.num_samples_per_file * dataset.sample_bytes
        ),
        set_by="workload"
        if for_steps > by_rule.num_files_train or files["train"] < train
        else by_rule.set_by,
        flag=None if dataset.read_only else f"--params {' '.join(keys)}",
    )


def min_num_files_train(workload: Workload, ranks: int, total_memory_bytes: float) -> int:
    return size_dataset(workload, ranks, total_memory_bytes).num_files_train
