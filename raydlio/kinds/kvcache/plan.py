"""What a KV cache run will do, from its settings alone."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import is_object_location
from raydlio.config.models.description import Model
from raydlio.errors import SettingError, UsageError
from raydlio.kinds.kvcache.layouts import (
    CHUNK_TOKENS,
    CacheLayout,
    default_threads,
    file_name,
    parts_of,
)
from raydlio.kinds.kvcache.prefill import Prefill
from raydlio.kinds.kvcache.prompt_files import PromptFiles, with_a_perfect_cache
from raydlio.kinds.kvcache.recipe import LARGEST_PIECE_BYTES
from raydlio.kinds.kvcache.requests import Schedule, conversations, schedule_of
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.kinds.kvcache.traces import read_trace
from raydlio.runner.hosts import planned_hosts
from raydlio.storage.base import ALIGNMENT
from raydlio.units import GIB, format_bytes

DURATION_S = 60.0
RATE_PER_ENGINE = 1.0
MARKER_BYTES = ALIGNMENT
"""The share of the capacity that is kept for the record of the run's lease."""
OBJECT_CAPACITY_BYTES = 1024 * GIB
"""The default on an object store, which has no free space to go by and bills what it holds."""

_LEAST_PATIENCE_S = 10.0


@dataclass(frozen=True, kw_only=True)
class KvCachePlan:
    model: str
    ranks: int
    """Accelerators."""
    hosts: tuple[HostPlan, ...]
    tensor_parallel: int = 1
    """The accelerators of one engine. The first of them does its I/O."""
    layout: CacheLayout
    trace: str | None
    speedup: float
    seed: int
    reuse: float | None = None
    """For a trace with no prefixes, the share of its tokens that was to repeat."""
    requests: int
    duration_s: float
    """The time over which the requests arrive."""
    requests_per_s: float
    give_up_s: float | None
    """From the start. A request that is still waiting then is left unserved."""
    input_tokens: int
    reusable_tokens: int
    """The hits of a perfect cache."""
    reusable_bytes: int | None = None
    """What it reads for those. None in a result of release 0.2."""
    distinct_bytes: int
    """What the run writes if nothing is evicted."""
    capacity_bytes: int | None
    """None until the free space is known."""
    memory_bytes: int
    """Each accelerator's memory tier."""
    scale: float
    chunk_tokens: int
    chunk_bytes: int
    """Of each of a chunk's files."""
    windows: tuple[int | None, ...] = (None,)
    """For each of a chunk's files, the sliding window of its layers, if the engine heeds it."""
    request_bytes: int
    concurrency: int
    """An engine's threads for reading."""
    write_concurrency: int
    prefill_tokens_per_s: float
    """Of each accelerator."""
    counts_attention: bool = False
    """Whether prefill slows from that rate as a prompt grows."""
    break_even_bytes_per_s: float
    """An engine that reads its chunks faster than this beats recomputing them."""
    direct: bool | None = None
    """Whether chunks move with O_DIRECT. None until the storage has been tried."""

    def key(self, file: int) -> str:
        parts = len(self.windows)
        return file_name(self.layout, self.model, *divmod(file, parts), parts)

    def prompt_files(self) -> PromptFiles:
        return PromptFiles(self.chunk_tokens, self.windows)

    @property
    def piece_bytes(self) -> int:
        """Of the noise that a file's bytes are made from."""
        return min(self.chunk_bytes, LARGEST_PIECE_BYTES)

    @property
    def engines(self) -> int:
        return self.ranks // self.tensor_parallel

    @property
    def leaders(self) -> range:
        """Each engine's first rank."""
        return range(0, self.ranks, self.tensor_parallel)

    @property
    def files_per_engine(self) -> int | None:
        """How many each may keep on the storage, those being written included."""
        if self.capacity_bytes is None:
            return None
        return (self.capacity_bytes - MARKER_BYTES) // self.engines // self.chunk_bytes

    @property
    def least_bytes(self) -> int:
        return MARKER_BYTES + self.engines * len(self.windows) * self.chunk_bytes

    @property
    def buffer_bytes(self) -> int:
        """The most that an engine's files in flight take. Each is one request, and so is whole."""
        threads = self.concurrency + self.write_concurrency
        both_ways = 2 if self.layout == "vllm" else 1  # Each of its threads reads and writes.
        moved_bytes = self.distinct_bytes + (self.reusable_bytes or 0)
        return min(both_ways * threads * self.chunk_bytes, moved_bytes)


def prefill_of(settings: KvCacheSettings) -> Prefill:
    model = settings.described(settings.model)
    if settings.kv_dtype == "fp8":
        model = replace(model, kv_item_bytes=1)
    return Prefill(model, settings.tensor_parallel, settings.prefill_rate)


def plan_kvcache(settings: KvCacheSettings) -> tuple[KvCachePlan, Schedule]:
    prefill, layout, size = prefill_of(settings), settings.layout, settings.tensor_parallel
    ranks = settings.ranks(settings.num_accelerators, "--num-accelerators")
    _require_divisible(prefill.model, ranks, size)
    require_whole_engines(hosts := planned_hosts(settings, ranks), size)
    objects = settings.cache_dir is not None and is_object_location(settings.location())
    chunk_tokens = settings.chunk_tokens or CHUNK_TOKENS[layout]
    speedup, limit_s, capacity_bytes = settings.speedup or 1.0, settings.duration, settings.capacity
    if trace := settings.trace:
        schedule = read_trace(trace, speedup, limit_s, chunk_tokens, settings.reuse, settings.seed)
        duration_s = schedule.duration_s
    else:
        rate = settings.rate or RATE_PER_ENGINE * ranks / size
        duration_s = limit_s = limit_s or DURATION_S
        schedule = schedule_of(conversations(rate, duration_s, settings.seed, chunk_tokens))
    token_bytes, windows = parts_of(prefill.model, layout, size)
    files = PromptFiles(chunk_tokens, windows)
    schedule.repeated, distinct_files = with_a_perfect_cache(schedule.requests, files)
    chunk_bytes = _whole_blocks(token_bytes * chunk_tokens * settings.scale)
    readers, writers = default_threads(layout, token_bytes * chunk_tokens)
    reads = sum(map(files.count_to_read, schedule.repeated))
    # With no hit in the schedule, one chunk at the start of a prompt stands for them.
    spared_s = sum(prefill.seconds(hits * chunk_tokens) for hits in schedule.repeated)
    break_even = reads / spared_s if reads else len(windows) / prefill.seconds(chunk_tokens)
    plan = KvCachePlan(
        model=prefill.model.name,
        ranks=ranks,
        hosts=hosts,
        tensor_parallel=size,
        layout=layout,
        trace=os.fspath(trace) if trace else None,
        speedup=speedup,
        seed=settings.seed,
        reuse=schedule.reuse,
        requests=len(schedule.requests),
        duration_s=duration_s,
        requests_per_s=len(schedule.requests) / (duration_s or 1),
        give_up_s=limit_s and limit_s + max(limit_s, _LEAST_PATIENCE_S),
        input_tokens=sum(request.input_tokens for request in schedule.requests),
        reusable_tokens=sum(schedule.repeated) * chunk_tokens,
        reusable_bytes=reads * chunk_bytes,
        distinct_bytes=distinct_files * chunk_bytes,
        capacity_bytes=capacity_bytes,
        memory_bytes=settings.memory,
        scale=settings.scale,
        chunk_tokens=chunk_tokens,
        chunk_bytes=chunk_bytes,
        windows=windows,
        request_bytes=chunk_bytes,
        concurrency=settings.concurrency or readers,
        write_concurrency=settings.concurrency or writers,
        prefill_tokens_per_s=prefill.tokens_per_s,
        counts_attention=not settings.prefill_rate,
        break_even_bytes_per_s=break_even * chunk_bytes,
    )
    if capacity_bytes is not None and capacity_bytes < plan.least_bytes:
        raise UsageError(
            f"--capacity is {format_bytes(capacity_bytes)}, too little for a chunk of "
            f"{format_bytes(len(windows) * chunk_bytes)} from each engine",
            f"Give over {format_bytes(plan.least_bytes)}, or shrink the chunks with --scale.",
        )
    if capacity_bytes is None and objects:
        plan = replace(plan, capacity_bytes=max(OBJECT_CAPACITY_BYTES, plan.least_bytes))
    return plan, schedule


def require_whole_engines(hosts: Sequence[HostPlan], size: int) -> None:
    if host := next((host for host in hosts if host.ranks % size), None):
        raise SettingError(
            "tensor_parallel",
            f"an engine of {size} accelerators must lie on one host, and {host.name} has "
            f"{host.ranks}",
            f"Give each host a multiple of {size}, as in --hosts a:{size},b:{size}.",
        )


def _require_divisible(model: Model, accelerators: int, size: int) -> None:
    model.require_heads_split(size)
    if accelerators % size:
        raise SettingError(
            "tensor_parallel",
            f"--num-accelerators is {accelerators}, which does not make whole engines of {size}",
            f"It counts all accelerators: give a multiple of {size}.",
        )


def _whole_blocks(size_bytes: float) -> int:
    return math.ceil(size_bytes / ALIGNMENT) * ALIGNMENT
