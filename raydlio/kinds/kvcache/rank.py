"""One engine: its first rank, which serves its share of the requests on schedule."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

from raydlio.kinds.kvcache.order_of_use import OwnFiles, Uses
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.prefill import Prefill
from raydlio.kinds.kvcache.requests import Request
from raydlio.kinds.kvcache.store import ChunkStore, Traffic
from raydlio.kinds.kvcache.workers import Workers
from raydlio.metrics.reads import ReadCounters, ReadLog
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import Recorder, StorageMeter
from raydlio.rank.storage import FLUSH_PATIENCE
from raydlio.storage.base import Lane, StorageOptions

_ADMITTED = 32  # The requests that an engine works on at once. The others queue.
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
    behind_writes_s: float = 0.0
    """The part of `lookup_s` that was a wait for threads that were writing."""
    matched_tokens: int = 0
    """The hits, and any further tokens that lacked only their last sliding window."""
    spared_s: float = 0.0
    """The prefill of the tokens that were read from the storage."""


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
    context: RankContext,
    folder: str,
    plan: KvCachePlan,
    prefill: Prefill,
    requests: Sequence[Request],
    uses: Uses,
) -> RankRecord | None:
    """An engine's other ranks have nothing to do, and return None."""
    if context.rank not in plan.leaders:
        context.activity.begin("serving")
        context.meet()
        return None
    direct = bool(plan.direct)
    options = StorageOptions(
        direct=direct,
        direct_writes=direct,
        drops_written=not direct,
        drops_small_files=True,
        shared_names=True,
        largest_file_bytes=plan.chunk_bytes,
    )
    storage = context.open_storage(folder, options)
    context.state[Workers] = workers = Workers(context.activity)
    reads, writes = (
        ReadLog(_SAMPLED_OPERATIONS // plan.engines, (context.rank,)) for _ in range(2)
    )
    with ExitStack() as stack:
        for log in (reads, writes):
            stack.enter_context(Recorder(log, samples_host=False))
        stack.callback(workers.stop)
        own = OwnFiles(plan.prompt_files(), requests, uses)
        longest_s = FLUSH_PATIENCE * context.stall_timeout_s
        store = ChunkStore(storage, plan, workers, (reads, writes), own, longest_s)
        server = _Server(context, plan, prefill, workers, store)
        context.activity.begin("serving", 0, workers.lanes, folder)
        context.activity.writers = store.writer_lanes
        meter, retries = StorageMeter(storage), storage.retries
        context.meet()
        origin, cpu_s = perf_counter(), time.process_time()
        store.start(origin)
        served = server.run(requests, origin)
        store.drain()
        duration_s, cpu_s = perf_counter() - origin, time.process_time() - cpu_s
    traffic = store.traffic
    return RankRecord(
        requests=served,
        traffic=replace(
            traffic,
            written=[(file, at - origin) for file, at in traffic.written],
            evicted=[(file, at - origin) for file, at in traffic.evicted],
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
        self,
        context: RankContext,
        plan: KvCachePlan,
        prefill: Prefill,
        workers: Workers,
        store: ChunkStore,
    ) -> None:
        self._activity, self._plan = context.activity, plan
        self._workers, self._store = workers, store
        self._prefill, self._files = prefill, plan.prompt_files()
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
        files, tokens, size = self._files, request.input_tokens, self._plan.chunk_tokens
        due, admitted = origin + request.at_s, perf_counter()
        if admitted > self._store.give_up_at:
            return Served(
                request.at_s, admitted - due, request.input_tokens, queue_s=admitted - due
            )
        wanted = files.to_look_up(request)
        with self._lock:
            held = {file for file in wanted if file in self._memory}
        stored, behind_writes_s = self._store.look_up([f for f in wanted if f not in held])
        looked_up = perf_counter()
        found = files.find(request, (held | stored).__contains__)
        needed = [file for file in files.to_read(request.chunks, found.hits) if file not in held]
        if len(read := self._store.read(needed)) < len(needed):
            found = files.find(request, (held | read).__contains__)
        loaded = perf_counter()
        hit_tokens = found.hits * size
        memory_tokens = min(hit_tokens, files.find(request, held.__contains__).hits * size)
        # The last token is always computed, since its output is the first token of the answer.
        prefill_s = self._prefill.seconds(tokens, min(hit_tokens, tokens - 1))
        with self._lock:
            first_token = max(loaded, self._accelerator_free_at) + prefill_s
            self._accelerator_free_at = first_token
        self._workers.rest_until(first_token)
        new = files.to_write(request, found)
        self._remember(files.to_read(request.chunks, found.hits) + new)
        computed = perf_counter()
        self._store.write_behind(new)
        with self._lock:
            self._activity.done += 1
        return Served(
            start_s=request.at_s,
            ttft_s=first_token - due,
            input_tokens=request.input_tokens,
            served=True,
            hit_tokens=hit_tokens,
            memory_tokens=memory_tokens,
            queue_s=admitted - due,
            lookup_s=looked_up - admitted,
            read_s=loaded - looked_up,
            accelerator_wait_s=max(0.0, first_token - prefill_s - loaded),
            prefill_s=prefill_s,
            write_wait_s=perf_counter() - computed,
            behind_writes_s=behind_writes_s,
            matched_tokens=found.matched * size,
            spared_s=self._prefill.seconds(hit_tokens, memory_tokens),
        )

    def _remember(self, files: Sequence[int]) -> None:
        plan = self._plan
        if room := plan.tensor_parallel * plan.memory_bytes // plan.chunk_bytes:
            with self._lock:
                for file in reversed(files):
                    self._memory[file] = None
                    self._memory.move_to_end(file)
                while len(self._memory) > room:
                    self._memory.popitem(last=False)
