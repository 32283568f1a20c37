"""How each engine spreads a request's files over its threads. That sets the storage's depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from raydlio.kinds.kvcache.layouts import VLLM_STEP_TOKENS
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.workers import LanePool, Workers


class Queue(NamedTuple):
    """One thread works through each batch, a file at a time."""

    pool: LanePool
    batches: int | None = None
    """A request's files are divided into this many, or else into batches of `batch_files`."""
    batch_files: int = 1
    waits_for_writes: bool = False
    """Whether its batches queue with the writes, for the same threads."""

    def split(self, files: Sequence[int]) -> list[Sequence[int]]:
        size = -(-len(files) // self.batches) if self.batches else self.batch_files
        return [files[start : start + size] for start in range(0, len(files), size or 1)]


class EngineThreads(NamedTuple):
    look_ups: Queue
    reads: Queue
    writes: Queue


def engine_threads(plan: KvCachePlan, workers: Workers) -> EngineThreads:
    size_bytes, writers = plan.chunk_bytes, plan.write_concurrency
    if plan.layout == "lmcache":
        # Its workers share out each batch of look-ups or writes. Each read has a thread of its own.
        look_ups, writes = workers.shared_pools("worker", writers, [0, size_bytes])
        reads = workers.pool("reader", plan.concurrency, size_bytes)
        return EngineThreads(
            Queue(look_ups, writers, waits_for_writes=True), Queue(reads), Queue(writes, writers)
        )
    # vLLM gives all that a request reads to one thread, and has one thread for all look-ups.
    threads = plan.concurrency + writers
    reads, writes = workers.shared_pools("worker", threads, [size_bytes] * 2, take_sides=True)
    step_files = -(-VLLM_STEP_TOKENS // plan.chunk_tokens) * max(1, plan.windows.count(None))
    return EngineThreads(
        Queue(workers.pool("look-up", 1), 1), Queue(reads, 1), Queue(writes, None, step_files)
    )
