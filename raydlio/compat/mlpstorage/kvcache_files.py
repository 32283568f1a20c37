"""A results folder that also holds the files of mlpstorage's KV cache benchmark."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from raydlio.config.environment import Environment
from raydlio.kinds.kvcache.mlperf.rank import RankTrial
from raydlio.kinds.kvcache.mlperf.result import MlperfKvCacheResult, OptionFigures
from raydlio.results.base import Record
from raydlio.results.folder import ResultsFolder, to_json
from raydlio.units import GIB

_OF_REQUESTS = ("end_to_end", "storage_io", "generation")
_NO_LATENCY = dict.fromkeys(("mean", "p50", "p95", "p99", "p999", "p9999"), 0.0)


class KvCacheFolder(ResultsFolder):
    def __init__(self, parent: str, environment: Environment, args: Mapping[str, Any]) -> None:
        super().__init__(parent, "", environment)
        self._args = args

    def save(self, result: Record) -> None:
        super().save(result)
        assert isinstance(result, MlperfKvCacheResult)
        stamp = self.path.rpartition("/")[2]
        files = {f"kv_cache_{stamp}_metadata.json": self._metadata(result, stamp)}
        for part in result.rank_trials:
            folder = f"option_{part.option}/trial_{part.trial}/rank_{part.rank}"
            files[f"{folder}/kvcache_results_{stamp}.json"] = {"summary": _rank_summary(part)}
        files["summary.json"] = {
            "schema_version": "1.0",
            "run_datetime": stamp,
            "npernode": max((host.ranks for host in result.hosts), default=0),
            "host_count": len(result.hosts),
            "total_ranks": result.ranks,
            "trials_per_option": result.trials_per_option,
            "partial_failure": result.status != "completed",
            "options": {str(each.option.number): _option(each, result) for each in result.options},
        }
        for name, document in files.items():
            self.write(name, to_json(document).encode())

    def _metadata(self, result: MlperfKvCacheResult, stamp: str) -> dict[str, Any]:
        began, ended = map(datetime.fromisoformat, (result.started_at, result.ended_at))
        return {
            "benchmark_type": "kv_cache",
            "model": self._args["model"],
            "command": "run",
            "num_processes": result.ranks,
            "args": dict(self._args),
            "run_datetime": stamp,
            "runtime": (ended - began).total_seconds(),
            "result_dir": self.path,
            "status": result.status,
            "verification": result.rules.category.lower(),
        }


def _option(found: OptionFigures, result: MlperfKvCacheResult) -> dict[str, Any]:
    return {
        "option": found.option.number,
        "rank_count": result.ranks,
        "trial_count": found.trials,
        "partial_failure": found.trials < result.trials_per_option,
        "missing_files": [],
        "cpu_tier_ranks": list(found.memory_only_ranks),
        "aggregated_avg_throughput_tokens_per_sec": found.tokens_per_s,
        "aggregated_storage_throughput_tokens_per_sec": found.storage_tokens_per_s,
        "aggregated_read_bandwidth_gbps": found.read_bytes_per_s / GIB,
        "aggregated_write_bandwidth_gbps": found.write_bytes_per_s / GIB,
        "aggregated_p95_latency_ms": 1000 * found.p95_s,
        "aggregated_device_read_p95_ms": 1000 * found.device_read_p95_s,
        "aggregated_device_write_p95_ms": 1000 * found.device_write_p95_s,
    }


def _rank_summary(part: RankTrial) -> dict[str, Any]:
    def count(name: str) -> int:
        return part.counts.get(name, 0)

    hits, writes = count("hits"), count("writes")
    stats: dict[str, float] = {
        "cache_hit_rate": hits / (hits + count("misses") or 1),
        "cache_hits": hits,
        "cache_misses": count("misses"),
        "prefill_writes": writes,
        "decode_reads": hits,
        "read_iops": hits,
        "write_iops": writes,
    }
    totals = {"read": 0, "written": 0}
    for tier in ("gpu", "cpu", "storage"):
        stats[f"{tier}_entries"] = count(f"{tier}_entries")
        for verb, done in (("read", "read"), ("write", "written")):
            totals[done] += (size_bytes := count(f"{tier}_bytes_{done}"))
            stats[f"tier_{tier}_kv_bytes_{done}_gb"] = size_bytes / GIB
            stats[f"tier_{tier}_{verb}_bandwidth_gbps"] = size_bytes / GIB / part.elapsed_s
    stats["read_write_ratio"] = totals["read"] / (totals["written"] or 1)
    latency = part.latency_ms | {"storage_read_device": part.latency_ms.get("storage_read", {})}
    for name in sorted(latency.keys() - set(_OF_REQUESTS)):
        stats |= {f"{name}_{key}_ms": ms for key, ms in latency[name].items() if key != "mean"}
    return {
        "total_requests": count("requests"),
        "total_tokens": count("tokens"),
        "elapsed_time": part.elapsed_s,
        "requests_per_second": count("requests") / part.elapsed_s,
        "total_storage_io_time": part.io_s,
        "avg_throughput_tokens_per_sec": count("tokens") / part.elapsed_s,
        "storage_throughput_tokens_per_sec": count("tokens") / part.io_s if part.io_s else 0.0,
        **{f"{name}_latency_ms": latency.get(name, _NO_LATENCY) for name in _OF_REQUESTS},
        "cache_stats": stats,
        "multi_turn_stats": {
            "cache_hits": count("turn_hits"),
            "cache_misses": count("turn_misses"),
            "hit_rate": count("turn_hits") / (count("turn_hits") + count("turn_misses") or 1),
        },
    }
