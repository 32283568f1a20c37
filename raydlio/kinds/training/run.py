"""`run`: the training benchmark."""

from __future__ import annotations

import contextlib
from typing import Unpack

from raydlio.config.locations import (
    PathLike,
    checkpoint_location,
    data_location,
)
from raydlio.config.workload import Workload
from raydlio.dataset.own.inspection import training_workload, with_glob
from raydlio.errors import UsageError
from raydlio.kinds.training.driver import Training
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.user_loader.driver import LoaderTraining
from raydlio.kinds.training.user_loader.sources import LoaderFunction
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.run import run_job


def run(
    workload: Workload | None = None,
    *,
    data_dir: PathLike | None = None,
    batch_size: int | None = None,
    step_time: float | None = None,
    steps: int | None = None,
    loader: str | LoaderFunction | None = None,
    num_accelerators: int | None = None,
    results_dir: PathLike | None = None,
    client_host_memory_in_gb: float | None = None,
    checkpoint_folder: PathLike | None = None,
    calibrate: bool = False,
    probe: bool = True,
    **options: Unpack[LaunchOptions],
) -> Result:
    """Train on the dataset and save the result.

    With no workload, the files in `data_dir` (a folder or a glob) are inspected and only read.
    `batch_size` and `step_time`, in seconds, are then needed; they also change a given workload.
    `steps` sets the steps of an epoch.

    `loader`, a function or "module:function", gives each rank's batches in place of raydlio's
    readers. Those then read `data_dir`, if it is given, to tell the storage from the loader.

    `calibrate` repeats the run briefly on null://. `probe` allows a few seconds of untimed reads
    after a run that waited for the storage, to tell its latency from its bandwidth.

    A run that fails raises `RunError`, and Ctrl-C raises `Interrupted`; each holds the saved
    `result`. A `UsageError` means that no timing began.
    """
    launch = Launch(**options)
    ranks = launch.ranks(num_accelerators, "--num-accelerators")
    params = {} if steps is None else {"train.total_training_steps": launch.ranks(steps, "--steps")}
    if loader is not None:
        if calibrate or checkpoint_folder:
            raise UsageError("--loader neither calibrates nor saves checkpoints", "Leave that out.")
        workload = (workload or Workload()).override(params).with_step(batch_size, step_time)
        data = None if data_dir is None else data_location(workload, data_dir)
        fed = LoaderTraining(
            loader, with_glob(workload, data_dir), planned_hosts(launch, ranks), data
        )
        fed.probes = probe
        return run_job(fed, launch, results_dir)
    with contextlib.ExitStack() as stack:
        workload = training_workload(
            workload,
            data_dir,
            launch,
            batch_size=batch_size,
            step_time=step_time,
            params=params,
            ranks=ranks,
            keep_cluster=stack,
        )
        saves = workload.workflow.checkpoint
        job = Training(
            workload,
            planned_hosts(launch, ranks),
            data_location(workload, data_dir),
            client_host_memory_in_gb,
            checkpoint_location(workload, checkpoint_folder) if saves else None,
        )
        job.calibrates, job.probes = calibrate, probe
        return run_job(job, launch, results_dir)
