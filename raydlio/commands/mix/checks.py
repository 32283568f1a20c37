"""Refusing a mix's job that cannot run, before the jobs ahead of it have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raydlio.commands.job_file import JobSpec
from raydlio.commands.plan import plan_cache
from raydlio.config.locations import checkpoint_location, data_location
from raydlio.dataset.own.inspection import with_glob
from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.checkpoint.job import Checkpointing, configured
from raydlio.kinds.checkpoint.plan import full_ranks
from raydlio.kinds.model_load.job import ModelLoad
from raydlio.kinds.training.job import Training
from raydlio.launch.options import Launch
from raydlio.runner.hosts import planned_hosts


def check_job(job: JobSpec, launch: Launch) -> None:
    """Plans the job as its verb would, which touches neither the cluster nor the storage."""
    placement = {k: v for k, v in job.arguments.items() if k in Launch.__dataclass_fields__}
    own = {k: v for k, v in job.arguments.items() if k not in placement}
    if "hosts" in placement:
        placement["hostfile"] = None
    try:
        CHECKS[job.kind](job, replace(launch, **placement), own)
    except UsageError as error:
        raise ConfigError(f"{job.where}: the job {job.name}: {error.message}", error.hint) from None


def _training(job: JobSpec, launch: Launch, own: dict[str, Any]) -> None:
    assert job.workload
    hosts = planned_hosts(launch, launch.ranks(own.get("num_accelerators"), "--num-accelerators"))
    workload = job.workload.with_step(own.get("batch_size"), own.get("step_time"))
    if "steps" in own:
        steps = launch.ranks(own["steps"], "--steps")
        workload = workload.override({"train.total_training_steps": steps})
    if "loader" not in own:  # That is imported and checked by the job alone.
        workload = with_glob(workload, own.get("data_dir"))
        data = data_location(workload, own.get("data_dir"))
        Training(workload, hosts, data, own.get("client_host_memory_in_gb"))


def _checkpoint(job: JobSpec, launch: Launch, own: dict[str, Any]) -> None:
    assert job.workload
    writes, reads = own.get("num_checkpoints_write"), own.get("num_checkpoints_read")
    workload = configured(job.workload, writes, reads, own.get("subset", False))
    ranks = launch.ranks(own.get("num_processes"), "--num-processes", full_ranks(workload))
    folder = checkpoint_location(workload, own.get("checkpoint_folder"))
    Checkpointing(workload, planned_hosts(launch, ranks), folder)


def _kvcache(job: JobSpec, launch: Launch, own: dict[str, Any]) -> None:
    plan_cache(launch, **own)


def _model_load(job: JobSpec, launch: Launch, own: dict[str, Any]) -> None:
    planned = {k: v for k, v in own.items() if k not in ("keep", "scaling", "probe")}
    ModelLoad(launch=launch, **planned)


CHECKS: dict[str, Callable[[JobSpec, Launch, dict[str, Any]], None]] = {
    "training": _training,
    "checkpoint": _checkpoint,
    "kvcache": _kvcache,
    "model-load": _model_load,
}
"""For each kind that a mix may have."""
