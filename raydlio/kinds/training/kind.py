"""The training benchmark, as the verbs and the studies know it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import checkpoint_location, reads_files
from raydlio.config.settings import verb
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import WorkloadSettings
from raydlio.dataset.own.inspection import own_workload
from raydlio.dataset.recipe import DatasetRecipe
from raydlio.dataset.size import generated_bytes, require_modest_spread
from raydlio.errors import ConfigError, UsageError
from raydlio.formats.registry import open_format
from raydlio.kinds.training.driver import Training
from raydlio.kinds.training.fitting import TrainingPart
from raydlio.kinds.training.memory import HostMemory
from raydlio.kinds.training.plan import (
    NeededDataset,
    needed_dataset,
    plan_training,
    read_memory,
    require_metric_window,
)
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.search import Accelerators, TrainingSweeper
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.kinds.training.sizing import sizing
from raydlio.kinds.training.soak import for_duration
from raydlio.kinds.training.user_loader.arguments import flag_of, shown
from raydlio.kinds.training.user_loader.driver import LoaderTraining
from raydlio.kinds.training.view.run import during, view
from raydlio.kinds.training.view.summary import plan_summary
from raydlio.rank.patience import PATIENCE
from raydlio.runner.benchmark import Benchmark, Planned
from raydlio.runner.hosts import local_memory_bytes, stated_memory_bytes
from raydlio.runner.job import Job
from raydlio.units import format_seconds


def _job(settings: TrainingSettings) -> Job[Result]:
    workload, hosts = settings.chosen, settings.planned_hosts()
    soak: dict[str, Any] = {
        "duration_s": settings.duration,
        "goes_on": settings.on_error == "continue",
    }
    if settings.loader is not None:
        loader = settings.loader, settings.loader_arguments
        data = settings.loader_data
        return LoaderTraining(*loader, workload, hosts, data, probes=settings.probe, **soak)
    saves = workload.workflow.checkpoint
    return Training(
        workload,
        hosts,
        settings.data,
        settings.client_host_memory_in_gb,
        checkpoint_location(workload, settings.checkpoint_folder) if saves else None,
        calibrates=settings.calibrate,
        probes=settings.probe,
        **soak,
    )


def _with_own_data(settings: TrainingSettings, stack: contextlib.ExitStack) -> TrainingSettings:
    """With no workload and no loader, one rank looks at the files in `data_dir`."""
    if settings.names_workload or settings.loader is not None:
        return settings
    changed, ranks = settings.changed, settings.num_accelerators
    return settings.with_workload(own_workload(changed, settings.data_dir, settings, ranks, stack))


def _plan(settings: TrainingSettings) -> Planned:
    if isinstance(job := settings.loader and _job(settings), LoaderTraining):
        text = f"{job.workload.model.name} on {job.ranks:,} ranks, whose loader decides the reads"
        arguments = shown(settings.loader_arguments).items()
        text += "".join(f"\n  {flag_of(name, value)}" for name, value in arguments)
        return Planned(job.plan, text)
    workload, hosts, data = settings.chosen, settings.planned_hosts(), settings.data
    open_format(workload)
    require_modest_spread(workload.dataset)
    stated_bytes = stated_memory_bytes(settings.client_host_memory_in_gb, len(hosts))
    memory_bytes = stated_bytes or local_memory_bytes(settings, hosts)
    needed = needed_dataset(workload, sum(host.ranks for host in hosts), memory_bytes or 0)
    workload = _large_enough(workload, hosts, needed)
    if settings.duration:
        steps = plan_training(workload, hosts).steps_per_epoch
        workload = for_duration(workload, steps, settings.duration)
    plan = plan_training(
        workload,
        hosts,
        objects=data.is_object,
        direct=data.direct,
        total_memory_bytes=memory_bytes,
    )
    plan = replace(plan, needed_dataset=needed)
    if not workload.dataset.read_only and reads_files(workload, data.uri):
        plan = replace(plan, generated_bytes=generated_bytes(workload))
    notes = list(workload.notes)
    if settings.duration:
        length = format_seconds(settings.duration)
        notes.append(f"--duration ends it after about {length}, in fewer epochs on slow storage.")
    if settings.on_error == "continue":
        longest = format_seconds(PATIENCE * float(settings.stall_timeout))
        notes.append(f"It would go on past failed reads, and past stalls of up to {longest}.")
    try:
        require_metric_window(workload, plan)
        known = hosts if memory_bytes and reads_files(workload, data.uri) else ()
        read_memory(workload, plan).require_room(
            [HostMemory(host.name, host.ranks, (memory_bytes or 0) / len(hosts)) for host in known]
        )
    except ConfigError as error:
        notes.append(f"`run` would refuse this, since {error.message}. {error.hint}")
    return Planned(plan, plan_summary(workload, plan), notes)


def _large_enough(
    workload: Workload, hosts: Sequence[HostPlan], needed: NeededDataset | None
) -> Workload:
    """With the dataset that the ranks need, and a note, if its own could not be planned."""
    try:
        plan_training(workload, hosts)
    except ConfigError as error:
        if not needed:
            raise
        files = {"num_files_train": needed.num_files_train, "num_files_eval": needed.num_files_eval}
        note = (
            f"`run` would refuse this: {error.message}. The plan is for the dataset that it needs."
        )
        return replace(workload.override({"dataset": files}), notes=(*workload.notes, note))
    return workload


def _recognises(given: Mapping[str, Any]) -> bool:
    with contextlib.suppress(UsageError):
        named = WorkloadSettings.among(given)
        if named.names_workload:
            return not named.chosen.only_checkpoints
        return "data_dir" in given or "loader" in given
    return False


TRAINING = Benchmark(
    "training",
    Result,
    view,
    verb="run",
    summary="run the training benchmark",
    settings=TrainingSettings,
    job=_job,
    place="data_dir",
    plan=_plan,
    load=Accelerators,
    sweeper=TrainingSweeper,
    part=TrainingPart,
    recipes=[DatasetRecipe],
    during=during,
    sizing=sizing,
    meets_bar=lambda result: bool(result.train.meets_bar),
    recognises=_recognises,
    is_default=True,
    complete=_with_own_data,
)


@verb(TrainingSettings)
def run(settings: TrainingSettings) -> Result:
    """Train on the dataset and save the result.

    With no workload, the files in `data_dir` (a folder or a glob) are inspected and only read.
    `batch_size` and `step_time` are then needed; they also change a given workload.

    A `loader` gets `loader_args` as keywords. raydlio's readers then read `data_dir`, if it is
    given, to tell the storage from the loader.

    A run that fails raises `RunError`, and Ctrl-C raises `Interrupted`; each holds the saved
    `result`. A `UsageError` means that no timing began.
    """
    return TRAINING.run(settings)
