"""What a KV cache run will do, from its settings alone."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import is_object_location
from raydlio.errors import UsageError
from raydlio.kinds.kvcache.models import find_model
from raydlio.kinds.kvcache.requests import CHUNK_TOKENS, Schedule, conversations, schedule_of
from raydlio.kinds.kvcache.settings import CacheLayout, KvCacheSettings
from raydlio.kinds.kvcache.traces import read_trace
from raydlio.runner.hosts import planned_hosts
from raydlio.storage.base import ALIGNMENT
from raydlio.units import GIB, MIB, format_bytes

DURATION_S = 60.0
RATE_PER_ACCELERATOR = 1.0
MARKER_BYTES = ALIGNMENT
"""The share of the capacity that is kept for the record of the run's lease."""
OBJECT_CAPACITY_BYTES = 1024 * GIB
"""The default on an object store, which has no free space to go by and bills what it holds."""

_THREADS = {"lmcache": 4, "vllm": 16}
_PIECE_BYTES = 8 * MIB
BUFFERS_BYTES = 128 * MIB  # Of a rank's readers, and again of its writers.
_UPLOAD_BYTES = 80 * MIB  # What one multipart upload holds at most.
_LEAST_PATIENCE_S = 10.0


@dataclass(frozen=True, kw_only=True)
class KvCachePlan:
    model: str
    ranks: int
    hosts: tuple[HostPlan, ...]
    layout: CacheLayout
    trace: str | None
    speedup: float
    seed: int
    requests: int
    duration_s: float
    """The time over which the requests arrive."""
    requests_per_s: float
    give_up_s: float | None
    """From the start. A request that is still waiting then is left unserved."""
    input_tokens: int
    reusable_tokens: int
    """Those in full chunks that an earlier request had too: the hits of a perfect cache."""
    distinct_bytes: int
    """What the run writes if nothing is evicted."""
    capacity_bytes: int | None
    """None until the free space is known."""
    memory_bytes: int
    """Each accelerator's memory tier."""
    scale: float
    chunk_tokens: int
    chunk_bytes: int
    request_bytes: int
    concurrency: int
    """Chunks that a rank reads at once."""
    write_concurrency: int
    prefill_tokens_per_s: float
    break_even_bytes_per_s: float
    """An accelerator that reads its chunks faster than this beats recomputing them."""
    direct: bool | None = None
    """Whether chunks move with O_DIRECT. None until the storage has been tried."""

    def key(self, chunk: int) -> str:
        name = f"{chunk:016x}"
        if self.layout == "vllm":
            return f"{self.model}_r0/{name[:3]}/{name[3:5]}_g0/{name}.bin"
        return f"{self.model}@1@0@{name}@half.pt"

    @property
    def chunks_per_rank(self) -> int | None:
        """How many each rank may keep on the storage, those being written included."""
        if self.capacity_bytes is None:
            return None
        return (self.capacity_bytes - MARKER_BYTES) // self.ranks // self.chunk_bytes

    @property
    def least_bytes(self) -> int:
        return MARKER_BYTES + self.ranks * self.chunk_bytes


def plan_kvcache(settings: KvCacheSettings) -> tuple[KvCachePlan, Schedule]:
    served = find_model(settings.model)
    ranks = settings.ranks(settings.num_accelerators, "--num-accelerators")
    objects = settings.cache_dir is not None and is_object_location(settings.location())
    threads = settings.concurrency or _THREADS[settings.layout]
    prefill = settings.prefill_rate or served.prefill_tokens_per_s
    speedup, limit_s, capacity_bytes = settings.speedup or 1.0, settings.duration, settings.capacity
    if trace := settings.trace:
        schedule = read_trace(trace, speedup, limit_s)
        duration_s = schedule.duration_s
    else:
        rate = settings.rate or RATE_PER_ACCELERATOR * ranks
        duration_s = limit_s = limit_s or DURATION_S
        schedule = schedule_of(conversations(rate, duration_s, settings.seed))
    chunk_bytes = _whole_blocks(served.token_bytes * CHUNK_TOKENS * settings.scale)
    uploads = BUFFERS_BYTES // min(chunk_bytes, _UPLOAD_BYTES) + 1
    plan = KvCachePlan(
        model=served.name,
        ranks=ranks,
        hosts=planned_hosts(settings, ranks),
        layout=settings.layout,
        trace=os.fspath(trace) if trace else None,
        speedup=speedup,
        seed=settings.seed,
        requests=len(schedule.requests),
        duration_s=duration_s,
        requests_per_s=len(schedule.requests) / (duration_s or 1),
        give_up_s=limit_s and limit_s + max(limit_s, _LEAST_PATIENCE_S),
        input_tokens=sum(request.input_tokens for request in schedule.requests),
        reusable_tokens=sum(schedule.repeated) * CHUNK_TOKENS,
        distinct_bytes=schedule.distinct_chunks * chunk_bytes,
        capacity_bytes=capacity_bytes,
        memory_bytes=settings.memory,
        scale=settings.scale,
        chunk_tokens=CHUNK_TOKENS,
        chunk_bytes=chunk_bytes,
        request_bytes=min(chunk_bytes, _PIECE_BYTES, _whole_blocks(BUFFERS_BYTES / threads)),
        concurrency=threads,
        write_concurrency=min(threads, uploads) if objects else threads,
        prefill_tokens_per_s=prefill,
        break_even_bytes_per_s=prefill * chunk_bytes / CHUNK_TOKENS,
    )
    if capacity_bytes is not None and capacity_bytes < plan.least_bytes:
        raise UsageError(
            f"--capacity is {format_bytes(capacity_bytes)}, too little for a chunk of "
            f"{format_bytes(chunk_bytes)} from each accelerator",
            f"Give over {format_bytes(plan.least_bytes)}, or shrink the chunks with --scale.",
        )
    if capacity_bytes is None and objects:
        plan = replace(plan, capacity_bytes=max(OBJECT_CAPACITY_BYTES, plan.least_bytes))
    return plan, schedule


def _whole_blocks(size_bytes: float) -> int:
    return math.ceil(size_bytes / ALIGNMENT) * ALIGNMENT
