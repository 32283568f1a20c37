"""One rank: an accelerator that serves its share of the requests on schedule."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.requests import Request
from raydlio.kinds.kvcache.store import ChunkStore, Traffic
from raydlio.kinds.kvcache.workers import Workers
from raydlio.metrics.reads import ReadCounters, ReadLog
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import Recorder, StorageMeter
from raydlio.storage.base import Lane, StorageOptions

_ADMITTED = 32  # The requests that an accelerator works on at once. The others queue.
_SAMPLED_OPERATIONS = 25_000


class Served(NamedTuple):
    """One request. The five stages add up to its time to first token."""

    start_s: float
    """When it was scheduled to arrive."""
    ttft_s: float
    """Of an unserved request, how long it had waited."""
    input_tokens: int
    served: bool = False
    hit_tokens: int = 0
    memory_tokens: int = 0
    """The part of the hits that the memory tier held."""
    queue_s: float = 0.0
    lookup_s: float = 0.0
    read_s: float = 0.0
    accelerator_wait_s: float = 0.0
    prefill_s: float = 0.0
    write_wait_s: float = 0.0
    """After its first token, for room in the write buffer. It holds up later requests."""


@dataclass(frozen=True, kw_only=True)
class RankRecord:
    requests: list[Served]
    traffic: Traffic
    reads: ReadCounters
    writes: ReadCounters
    duration_s: float
    """Until the last write was complete."""
    cpu_s: float
    bytes_from_storage: int | None
    retries: int


def serve(
    context: RankContext, folder: str, plan: KvCachePlan, requests: Sequence[Request]
) -> RankRecord:
    direct = bool(plan.direct)
    options = StorageOptions(
        direct=direct,
        direct_writes=direct,
        drops_written=not direct,
        shared_names=True,
        largest_file_bytes=plan.chunk_bytes,
    )
    storage = context.open_storage(folder, options)
    context.state[Workers] = workers = Workers(context.activity)
    reads, writes = (ReadLog(_SAMPLED_OPERATIONS // plan.ranks, (context.rank,)) for _ in range(2))
    with ExitStack() as stack:
        for log in (reads, writes):
            stack.enter_context(Recorder(log, samples_host=False))
        stack.callback(workers.stop)
        store = ChunkStore(storage, plan, workers, (reads, writes))
        server = _Server(context, plan, workers, store)
        context.activity.begin("serving", 0, workers.lanes, folder)
        context.activity.writers = store.writer_lanes
        meter, retries = StorageMeter(storage), storage.retries
        context.meet()
        origin, cpu_s = perf_counter(), time.process_time()
        store.give_up_at = origin + (plan.give_up_s or math.inf)
        served = server.run(requests, origin)
        store.drain()
        duration_s, cpu_s = perf_counter() - origin, time.process_time() - cpu_s
    traffic = store.traffic
    return RankRecord(
        requests=served,
        traffic=replace(
            traffic,
            written=[(chunk, at - origin) for chunk, at in traffic.written],
            evicted=[(chunk, at - origin) for chunk, at in traffic.evicted],
        ),
        reads=reads.counters(origin),
        writes=writes.counters(origin),
        duration_s=duration_s,
        cpu_s=cpu_s,
        bytes_from_storage=meter.bytes_from_storage(traffic.read * plan.chunk_bytes),
        retries=storage.retries - retries,
    )


class _Server:
    def __init__(
        self, context: RankContext, plan: KvCachePlan, workers: Workers, store: ChunkStore
    ) -> None:
        self._activity, self._plan = context.activity, plan
        self._workers, self._store = workers, store
        self._admitted = workers.pool("request", _ADMITTED)
        self._lock = threading.Lock()
        self._memory: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._accelerator_free_at = 0.0

    def run(self, requests: Sequence[Request], origin: float) -> list[Served]:
        answers = []
        for request in requests:
            self._workers.rest_until(origin + request.at_s)
            answers.append(self._admitted.submit(self._serve, request, origin))
        return list(map(self._workers.result, answers))

    def _serve(self, lane: Lane, request: Request, origin: float) -> Served:
        plan, chunks = self._plan, request.chunks
        due, admitted = origin + request.at_s, perf_counter()
        if admitted > self._store.give_up_at:
            return Served(
                request.at_s, admitted - due, request.input_tokens, queue_s=admitted - due
            )
        with self._lock:
            held = next((i for i, c in enumerate(chunks) if c not in self._memory), len(chunks))
        stored = self._store.stored_prefix(chunks[held:])
        looked_up = perf_counter()
        hits = held + self._store.read_prefix(chunks[held : held + stored])
        loaded = perf_counter()
        # The last token is always computed, since its output is the first token of the answer.
        new_tokens = max(1, request.input_tokens - hits * plan.chunk_tokens)
        prefill_s = new_tokens / plan.prefill_tokens_per_s
        with self._lock:
            first_token = max(loaded, self._accelerator_free_at) + prefill_s
            self._accelerator_free_at = first_token
        self._workers.rest_until(first_token)
        self._remember(chunks)
        computed = perf_counter()
        self._store.write_behind(chunks[hits:])
        with self._lock:
            self._activity.done += 1
        return Served(
            start_s=request.at_s,
            ttft_s=first_token - due,
            input_tokens=request.input_tokens,
            served=True,
            hit_tokens=hits * plan.chunk_tokens,
            memory_tokens=held * plan.chunk_tokens,
            queue_s=admitted - due,
            lookup_s=looked_up - admitted,
            read_s=loaded - looked_up,
            accelerator_wait_s=max(0.0, first_token - prefill_s - loaded),
            prefill_s=prefill_s,
            write_wait_s=perf_counter() - computed,
        )

    def _remember(self, chunks: Sequence[int]) -> None:
        if room := self._plan.memory_bytes // self._plan.chunk_bytes:
            with self._lock:
                for chunk in reversed(chunks):
                    self._memory[chunk] = None
                    self._memory.move_to_end(chunk)
                while len(self._memory) > room:
                    self._memory.popitem(last=False)
