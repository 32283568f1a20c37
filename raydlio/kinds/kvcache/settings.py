"""The settings of `kvcache`, and of a search for its highest request rate."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from raydlio.config.locations import NULL, PathLike, normalize_location
from raydlio.config.settings import option
from raydlio.config.value_types import (
    LARGEST,
    Duration,
    Factor,
    Fraction,
    HowMany,
    InFlight,
    Range,
    Size,
    WithUnit,
)
from raydlio.errors import SettingError
from raydlio.kinds.kvcache.models import MODELS
from raydlio.runner.settings import RunSettings, SearchSettings, probe_option
from raydlio.storage.registry import storage_class

CacheLayout = Literal["lmcache", "vllm"]
Seed = Annotated[int, Range(ge=-LARGEST, le=LARGEST)]


class KvCacheSettings(RunSettings, group="KV cache"):
    model: str = option(f"the served model: {', '.join(MODELS)}", flags="--* -m")
    cache_dir: PathLike | None = option(
        "a folder or s3://bucket/prefix that all hosts share; only a plan can do without",
        default=None,
        metavar="D",
    )
    num_accelerators: HowMany | None = option(
        "simulated accelerators in all", default=None, flags="--* -na"
    )
    duration: WithUnit[Duration | None] = option(
        "the time over which requests arrive (default: 60, or the trace's)", default=None
    )
    rate: Factor | None = option(
        "requests a second, in all (default: 1 an accelerator)", default=None, metavar="R"
    )
    trace: PathLike | None = option(
        "replay a trace of Mooncake, Azure or BurstGPT", default=None, metavar="FILE"
    )
    speedup: Factor | None = option("replay the trace this many times as fast", default=None)
    capacity: WithUnit[Size | None] = option(
        "the most that the cache holds (default: half the free space, or 1TiB on an object store)",
        default=None,
    )
    memory: WithUnit[Size] = option("each accelerator's memory tier", default=0)
    layout: CacheLayout = option("the engine whose names the chunks have", default="lmcache")
    concurrency: InFlight | None = option(
        "chunks in flight on each accelerator (default: lmcache 4, vllm 16)", default=None
    )
    prefill_rate: Factor | None = option(
        "tokens that an accelerator computes a second (default: an H100's)",
        default=None,
        metavar="TOKENS",
    )
    scale: Fraction = option("shrink the chunks, to try things out", default=1.0, metavar="SHARE")
    seed: Seed = option("the seed of the conversations", default=0)
    probe: bool = probe_option()

    def check(self) -> None:
        super().check()
        if self.trace and self.rate is not None:
            hint = "Leave out --rate, and use --speedup."
            raise SettingError("rate", "a trace sets its own rate", hint)
        if self.speedup is not None and not self.trace:
            hint = "Set the load with --rate."
            raise SettingError("speedup", "--speedup goes with --trace", hint)

    def location(self) -> str:
        if self.cache_dir is None:
            hint = "Name a folder on the storage to be measured."
            raise SettingError("cache_dir", "--cache-dir is missing", hint)
        return cache_location(self.cache_dir)


class RateSearchSettings(KvCacheSettings, SearchSettings, group="KV cache"):
    ttft: WithUnit[Duration] = option("the bar for the p99 time to first token")

    left_out: ClassVar = {
        "rate": "It searches for that number. Bound it with --max-load.",
        "speedup": "It searches for that number. Bound the requests a second with --max-load.",
        "duration": "Set the length of a trial with --trial-seconds.",
    }


def cache_location(cache_dir: PathLike) -> str:
    storage_class(location := normalize_location(cache_dir))
    if location == NULL:
        raise SettingError("cache_dir", "null:// keeps no chunks to read", "Use a real storage.")
    return location
