"""DLIO's result files, each as its name and its text."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from raydlio.compat.dlio.metrics import dlio_metric
from raydlio.compat.dlio.rank_files import rank_records, timestamp
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.training.result import Result
from raydlio.metrics.hosts import HostFacts
from raydlio.results.files import DLIO_SUMMARY
from raydlio.units import GIB


def figure_files(
    result: Result | CheckpointResult, workload: Workload
) -> Iterator[tuple[str, str]]:
    """The summary comes last, and only if the run completed: scripts take it to mean that."""
    if result.status != "completed":
        return
    summary = _summary(result, workload)
    for record in rank_records(result, workload):
        host, stats = record.host, json.dumps(record.stats, indent=4)
        output = {
            "host_memory_GB": host.mlperf_memory_bytes / GIB,
            "host_cpu_count": host.cpus,
            "host_processor_name": host.processor,
            "potential_caching": _may_cache(result, workload, host),
            "host_cpuinfo": host.cpuinfo,
            "host_meminfo": host.meminfo,
            **record.series,
            "hostname": host.hostname,
        }
        # Indenting the millions of steps of a long run would take minutes.
        yield f"{record.rank}_output.json", json.dumps(output)
        yield f"{record.rank}_per_epoch_stats.json", stats
        if record.rank == 0:
            yield "per_epoch_stats.json", stats
    yield DLIO_SUMMARY, json.dumps(summary, indent=4)


def config_files(workload: Workload, name: str, folder: str) -> Iterator[tuple[str, str]]:
    """What Hydra keeps of a run. `name` is that of `workload=NAME`."""
    import yaml

    overrides = [f"workload={name}"]
    overrides += [f"++workload.{key}={value}" for key, value in override_texts(workload).items()]
    documents = {
        "config.yaml": {"workload": drop_unset(workload.to_dict())},
        "overrides.yaml": overrides,
        "hydra.yaml": {"hydra": {"run": {"dir": folder}, "overrides": {"task": overrides}}},
    }
    for file, document in documents.items():
        yield file, yaml.safe_dump(document, sort_keys=False)


def override_texts(workload: Workload) -> dict[str, str]:
    """Each override as it would be typed, with secrets masked."""
    return {
        key: json.dumps(value) if isinstance(value, list | dict | None) else str(value)
        for key, value in workload.overrides.items()
    }


def drop_unset(section: dict[str, Any]) -> dict[str, Any]:
    """DLIO acts on a key's presence, so the unset ones are left out."""
    kept = {
        name: drop_unset(value) if isinstance(value, dict) else value
        for name, value in section.items()
    }
    return {name: value for name, value in kept.items() if value not in (None, [], {})}


def _summary(result: Result | CheckpointResult, workload: Workload) -> dict[str, Any]:
    hosts, dataset = result.hosts, workload.dataset
    return {
        "start": timestamp(result.started_at),
        "num_accelerators": result.plan.ranks,
        "num_hosts": len(hosts),
        "hostname": hosts[0].hostname,
        "metric": dlio_metric(result),
        "num_files_train": dataset.num_files_train,
        "num_files_eval": dataset.num_files_eval,
        "num_samples_per_file": dataset.num_samples_per_file,
        "host_cpu_count": [host.cpus for host in hosts],
        "host_processor_name": hosts[0].processor,
        "potential_caching": [_may_cache(result, workload, host) for host in hosts],
        "host_cpuinfo": hosts[0].cpuinfo,
        "host_meminfo": hosts[0].meminfo,
        "host_memory_GB": [host.mlperf_memory_bytes / GIB for host in hosts],
        "data_size_per_host_GB": _share_bytes(result, workload, hosts[0]) / GIB,
        "epochs": result.plan.epochs if isinstance(result, Result) else 0,
        "end": timestamp(result.ended_at),
    }


def _share_bytes(result: Result | CheckpointResult, workload: Workload, host: HostFacts) -> float:
    dataset = workload.dataset
    samples = host.ranks * dataset.num_samples_per_file * dataset.num_files_train
    return samples // result.plan.ranks * dataset.sample_bytes


def _may_cache(result: Result | CheckpointResult, workload: Workload, host: HostFacts) -> int:
    return int(host.mlperf_memory_bytes > _share_bytes(result, workload, host))
