"""Refusing a mix's job that cannot run, before the jobs ahead of it have."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raydlio.commands.plan import plan_cache
from raydlio.config.locations import NULL, checkpoint_location, data_location
from raydlio.dataset.own.inspection import with_glob
from raydlio.dataset.own.read_only import data_read
from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.checkpoint.driver import Checkpointing, configured
from raydlio.kinds.checkpoint.plan import full_ranks
from raydlio.kinds.model_load.driver import ModelLoad
from raydlio.kinds.training.driver import Training
from raydlio.launch.options import Launch
from raydlio.results.outside import DataRead
from raydlio.runner.hosts import planned_hosts
from raydlio.studies.job_file import JobSpec


class Needs(NamedTuple):
    read: Sequence[DataRead] = ()
    leases: Sequence[tuple[str, str, bool]] = ()
    """For each, what it covers, where, and whether it is for writing."""


def check_jobs(jobs: Sequence[JobSpec], launch: Launch) -> list[DataRead]:
    """Returns the data that they read. The ranks would refuse a clash too, but much later."""
    needs = [_check_job(job, launch) for job in jobs]
    leases = [(job, *lease) for job, own in zip(jobs, needs, strict=True) for lease in own.leases]
    for (first, *thing, writes), (second, *other, also) in itertools.combinations(leases, 2):
        if thing == other and (writes or also) and thing[1] != NULL:
            raise ConfigError(
                f"{second.where}: the jobs {first.name} and {second.name} both use the "
                f"{' in '.join(thing)}, and {(first if writes else second).name} writes there",
                "Give each a folder of its own.",
            )
    return [data for own in needs for data in own.read]


def _check_job(job: JobSpec, launch: Launch) -> Needs:
    """Plans the job as its verb would, which touches neither the cluster nor the storage."""
    placement = {k: v for k, v in job.arguments.items() if k in Launch.__dataclass_fields__}
    own = {k: v for k, v in job.arguments.items() if k not in placement}
    if "hosts" in placement:
        placement["hostfile"] = None
    try:
        return CHECKS[job.kind](job, replace(launch, **placement), own)
    except UsageError as error:
        raise ConfigError(f"{job.where}: the job {job.name}: {error.message}", error.hint) from None


def _training(job: JobSpec, launch: Launch, own: dict[str, Any]) -> Needs:
    assert job.workload
    hosts = planned_hosts(launch, launch.ranks(own.get("num_accelerators"), "--num-accelerators"))
    workload = job.workload.with_step(own.get("batch_size"), own.get("step_time"))
    if "steps" in own:
        steps = launch.ranks(own["steps"], "--steps")
        workload = workload.override({"train.total_training_steps": steps})
    workload = with_glob(workload, own.get("data_dir"))
    if "loader" in own and "data_dir" not in own:  # A loader is checked by its job alone.
        return Needs()
    data = data_location(workload, own.get("data_dir"))
    if "loader" in own:
        return Needs(data_read(workload, data.uri, is_listed=True))
    Training(workload, hosts, data, own.get("client_host_memory_in_gb"))
    if not workload.workflow.checkpoint:
        return Needs(data_read(workload, data.uri))
    saves = checkpoint_location(workload, own.get("checkpoint_folder")).uri
    return Needs(data_read(workload, data.uri), [("checkpoints", saves, True)])


def _checkpoint(job: JobSpec, launch: Launch, own: dict[str, Any]) -> Needs:
    assert job.workload
    writes, reads = own.get("num_checkpoints_write"), own.get("num_checkpoints_read")
    workload = configured(job.workload, writes, reads, own.get("subset", False))
    ranks = launch.ranks(own.get("num_processes"), "--num-processes", full_ranks(workload))
    folder = checkpoint_location(workload, own.get("checkpoint_folder"))
    planned = Checkpointing(workload, planned_hosts(launch, ranks), folder)
    saves = bool(planned.plan.num_checkpoints_write)
    return Needs(planned.data_read(), [("checkpoints", folder.uri, saves)])


def _kvcache(job: JobSpec, launch: Launch, own: dict[str, Any]) -> Needs:
    plan_cache(launch, **own)
    return Needs()


def _model_load(job: JobSpec, launch: Launch, own: dict[str, Any]) -> Needs:
    planned = {k: v for k, v in own.items() if k not in ("keep", "scaling", "probe")}
    loading = ModelLoad(launch=launch, **planned)
    return Needs(loading.data_read(), [("model", loading.location, "model" in own)])


CHECKS: dict[str, Callable[[JobSpec, Launch, dict[str, Any]], Needs]] = {
    "training": _training,
    "checkpoint": _checkpoint,
    "kvcache": _kvcache,
    "model-load": _model_load,
}
"""For each kind that a mix may have."""
