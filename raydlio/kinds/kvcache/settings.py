"""The settings of `kvcache`, and of a search for its highest request rate."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from raydlio.config.locations import NULL, PathLike, normalize_location
from raydlio.config.models.presets import PRESETS
from raydlio.config.models.settings import ModelSettings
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
from raydlio.kinds.kvcache.assumed_reuse import DEFAULT_SHARE
from raydlio.kinds.kvcache.layouts import VLLM_BLOCK_STEP, CacheLayout
from raydlio.runner.settings import RunSettings, SearchSettings, probe_option
from raydlio.storage.registry import storage_class

Seed = Annotated[int, Range(ge=-LARGEST, le=LARGEST)]
Share = Annotated[float, Range(ge=0, le=1)]
ChunkTokens = Annotated[int, Range(ge=1, le=65_536)]
EngineSize = Annotated[int, Range(ge=1, le=255)]  # LMCache has one byte for it.


class KvCacheSettings(RunSettings, ModelSettings, group="KV cache"):
    model: PathLike = option(
        f"the served model's config.json, a folder with one, or one of {', '.join(PRESETS)}",
        flags="--* -m",
        metavar="MODEL",
    )
    cache_dir: PathLike | None = option(
        "a folder or s3://bucket/prefix that all hosts share; only a plan can do without",
        default=None,
        metavar="D",
    )
    num_accelerators: HowMany | None = option(
        "simulated accelerators in all", default=None, flags="--* -na"
    )
    tensor_parallel: EngineSize = option(
        "accelerators that serve as one engine, each with its share of the heads",
        default=1,
        metavar="T",
    )
    duration: WithUnit[Duration | None] = option(
        "the time over which requests arrive (default: 60, or the trace's)", default=None
    )
    rate: Factor | None = option(
        "requests a second, in all (default: 1 an engine)", default=None, metavar="R"
    )
    trace: PathLike | None = option(
        "replay a trace of Mooncake, Qwen-Bailian, Azure or BurstGPT, gzipped or not",
        default=None,
        metavar="FILE",
    )
    speedup: Factor | None = option("replay the trace this many times as fast", default=None)
    reuse: Share | None = option(
        "the share of the tokens that repeat, for a trace that does not say "
        f"(default: {DEFAULT_SHARE})",
        default=None,
        metavar="SHARE",
    )
    capacity: WithUnit[Size | None] = option(
        "the most that the cache holds (default: half the free space, or 1TiB on an object store)",
        default=None,
    )
    memory: WithUnit[Size] = option("each accelerator's memory tier", default=0)
    layout: CacheLayout = option("the engine whose files and requests to make", default="lmcache")
    chunk_tokens: ChunkTokens | None = option(
        "tokens in a chunk (default: lmcache 256, vllm 64)", default=None, metavar="N"
    )
    kv_dtype: Literal["bf16", "fp16", "fp8"] = option("the type of the cache", default="bf16")
    concurrency: InFlight | None = option(
        "an engine's threads for reading, and again for writing (default: the engine's own)",
        default=None,
    )
    o_direct: bool = option(
        "bypass the page cache, as LMCache does with use_odirect; vllm always does", default=False
    )
    prefill_rate: Factor | None = option(
        "tokens that an accelerator computes a second, in a prompt of any length "
        "(default: an H100's, with attention)",
        default=None,
        metavar="TOKENS",
    )
    scale: Fraction = option("shrink the chunks, to try things out", default=1.0, metavar="SHARE")
    seed: Seed = option("the seed of the conversations, or of --reuse", default=0)
    probe: bool = probe_option()

    def check(self) -> None:
        super().check()
        if self.trace and self.rate is not None:
            hint = "Leave out --rate, and use --speedup."
            raise SettingError("rate", "a trace sets its own rate", hint)
        if self.speedup is not None and not self.trace:
            hint = "Set the load with --rate."
            raise SettingError("speedup", "--speedup goes with --trace", hint)
        if self.reuse is not None and not self.trace:
            hint = "Leave it out: the default conversations have their own prefixes."
            raise SettingError("reuse", "--reuse goes with --trace", hint)
        if self.layout == "vllm" and (self.chunk_tokens or 0) % VLLM_BLOCK_STEP:
            problem = f"vLLM's blocks are a multiple of {VLLM_BLOCK_STEP} tokens"
            hint = f"{self.chunk_tokens} is not. Give --chunk-tokens as 16, 64 or 256, say."
            raise SettingError("chunk_tokens", problem, hint)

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
