"""`plan`: the steps, sizes and bandwidth of a run, without starting anything."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from raydlio.commands.kind_choice import is_kvcache
from raydlio.config.locations import PathLike, data_location, is_object_location, reads_files
from raydlio.config.workload import Workload
from raydlio.dataset.own.inspection import training_workload
from raydlio.dataset.size import generated_bytes, require_modest_spread
from raydlio.errors import UsageError
from raydlio.formats.registry import open_format
from raydlio.kinds.checkpoint.plan import CheckpointPlan, full_ranks, plan_checkpoint
from raydlio.kinds.kvcache.driver import cache_location
from raydlio.kinds.kvcache.models import MODELS
from raydlio.kinds.kvcache.plan import KvCacheOptions, KvCachePlan, plan_kvcache
from raydlio.kinds.training.plan import Plan, plan_training
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.runner.hosts import local_memory_bytes, planned_hosts, stated_memory_bytes


class CacheSettings(KvCacheOptions, total=False):
    """The settings of `kvcache` that a workload lacks."""

    cache_dir: PathLike | None
    duration: float | str | None
    rate: float | None
    speedup: float | None


class PlanOptions(CacheSettings, LaunchOptions, total=False):
    """The settings of `kvcache`, and the cluster's."""


def plan(
    workload: Workload | None = None,
    *,
    model: str | None = None,
    accelerator_type: str | None = None,
    params: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    step_time: float | None = None,
    num_accelerators: int | None = None,
    num_processes: int | None = None,
    client_host_memory_in_gb: float | None = None,
    data_dir: PathLike | None = None,
    **options: Unpack[PlanOptions],
) -> Plan | CheckpointPlan | KvCachePlan:
    """Give a workload, or a `model`: a preset, or a model of `kvcache` with its settings.

    `data_dir` then matters only for its kind of storage. With neither, one rank is started to
    inspect the files there, as for `run`.
    """
    given: dict[str, Any] = dict(options)
    of_cache = {name: given.pop(name) for name in CacheSettings.__annotations__ if name in given}
    launch = Launch(**given)
    of_workload = {
        "config": workload,
        "accelerator_type": accelerator_type,
        "params": params,
        "batch_size": batch_size,
        "step_time": step_time,
        "num_processes": num_processes,
        "client_host_memory_in_gb": client_host_memory_in_gb,
        "data_dir": data_dir,
    }
    if workload is not None and (model or accelerator_type):
        raise UsageError("both a workload and a preset are given", "Use one of them.")
    if is_kvcache(model, of_cache, of_workload):
        return plan_cache(launch, model, num_accelerators, **of_cache)
    if accelerator_type and not model:
        raise UsageError("accelerator_type chooses among presets", "Add the model.")
    workload = training_workload(
        Workload.preset(model, accelerator_type) if model else workload,
        data_dir,
        launch,
        batch_size=batch_size,
        step_time=step_time,
        params=params,
    )
    ranks = num_processes if num_accelerators is None else num_accelerators
    return plan_workload(workload, launch, ranks, client_host_memory_in_gb, data_dir)


def plan_cache(
    launch: Launch,
    model: str | None,
    num_accelerators: int | None = None,
    cache_dir: PathLike | None = None,
    **settings: Any,
) -> KvCachePlan:
    if model is None:
        raise UsageError("--model is missing", f"Choose from {', '.join(MODELS)}.")
    objects = cache_dir is not None and is_object_location(cache_location(cache_dir))
    return plan_kvcache(
        launch, model=model, num_accelerators=num_accelerators, objects=objects, **settings
    )[0]


def plan_workload(
    workload: Workload,
    launch: Launch,
    ranks: int | None,
    host_memory_gib: float | None = None,
    data_dir: PathLike | None = None,
) -> Plan | CheckpointPlan:
    if workload.workflow.checkpoint and not workload.workflow.train:
        ranks = launch.ranks(ranks, "--num-processes", full_ranks(workload))
        return plan_checkpoint(workload, planned_hosts(launch, ranks))
    open_format(workload)
    require_modest_spread(workload.dataset)
    hosts = planned_hosts(launch, launch.ranks(ranks, "--num-accelerators"))
    location = data_location(workload, data_dir)
    planned = plan_training(
        workload,
        hosts,
        objects=location.is_object,
        direct=location.direct,
        total_memory_bytes=stated_memory_bytes(host_memory_gib, len(hosts))
        or local_memory_bytes(launch, hosts),
    )
    if workload.dataset.read_only or not reads_files(workload, location.uri):
        return planned
    return replace(planned, generated_bytes=generated_bytes(workload))
