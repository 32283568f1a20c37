"""One rank's part in one trial, counted as MLPerf's engine counts it."""

from __future__ import annotations

import contextlib
import queue
import time
from concurrent.futures import wait
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from raydlio.kinds.kvcache.mlperf.pattern import (
    GENERATION_S,
    LONGEST_TOKENS,
    MlperfOption,
    Turn,
    turns,
)
from raydlio.kinds.kvcache.mlperf.tiers import PIECE_BYTES, Tiers
from raydlio.kinds.kvcache.workers import Workers
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import StorageMeter
from raydlio.storage.base import Lane, StorageOptions

_MAX_THREADS = 500
_JOIN_S = 2.0  # The engine waits this long for each thread in turn, and counts what ends meanwhile.
_PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "p999": 99.9, "p9999": 99.99}


@dataclass(frozen=True, kw_only=True)
class RankTrial:
    option: int
    trial: int
    rank: int
    elapsed_s: float
    counts: dict[str, int]
    """MLPerf's, which include the work that ended after `elapsed_s`."""
    io_s: float
    latency_ms: dict[str, dict[str, float]]
    bytes_in_time: int
    """What the rank really read from and wrote to the storage within `elapsed_s`."""
    tokens_in_time: int
    bytes_from_storage: int | None


def pause(context: RankContext, seconds: float) -> None:
    context.activity.plan_sleep(seconds)
    time.sleep(seconds)


def run_trial(
    context: RankContext, folder: str, option: MlperfOption, number: int, room_bytes: int
) -> RankTrial:
    options = StorageOptions(
        timed_writes=True, largest_file_bytes=LONGEST_TOKENS * option.token_bytes
    )
    storage = context.open_storage(folder, options)
    context.state[Workers] = workers = Workers(context.activity)
    try:
        tiers = Tiers(storage, option, room_bytes, workers)
        engine, threads = _Engine(option, tiers, workers), min(option.users, _MAX_THREADS)
        pool = workers.pool("request", threads, PIECE_BYTES)
        context.activity.begin(f"option {option.number}", 0, workers.lanes, folder)
        meter = StorageMeter(storage)
        context.meet()
        engine.origin = origin = perf_counter()
        loops = [pool.submit(engine.serve) for _ in range(threads)]
        for turn in turns(option, context.rank):
            workers.rest_until(origin + min(turn.at_s, option.duration_s))
            if turn.at_s >= option.duration_s:
                break
            engine.waiting.put(turn)
            context.activity.done = int(turn.at_s)
        elapsed_s, tokens = perf_counter() - origin, tiers.counts["tokens"]
        moved_bytes = sum(lane.bytes_read for lane in workers.lanes)
        for loop in loops:
            wait([loop], _JOIN_S)
            workers.check()
        counts = {**tiers.counts, **tiers.entries()}
        times_s = {name: each[:] for name, each in list(tiers.times_s.items())}
        workers.stop()
        while not workers.stop(1.0):  # The next trial must find the storage quiet.
            pass
    finally:
        workers.stop()
    return RankTrial(
        option=option.number,
        trial=number,
        rank=context.rank,
        elapsed_s=elapsed_s,
        counts=counts,
        io_s=sum(times_s.get("storage_io", ())),
        latency_ms={name: _spread_ms(each) for name, each in times_s.items() if each},
        bytes_in_time=moved_bytes,
        tokens_in_time=tokens,
        bytes_from_storage=meter.bytes_from_storage(counts.get("storage_bytes_read", 0)),
    )


def _spread_ms(times_s: list[float]) -> dict[str, float]:
    values = 1000 * np.percentile(times_s, list(_PERCENTILES.values()))
    spread = dict(zip(_PERCENTILES, values.tolist(), strict=True))
    return {"mean": 1000 * sum(times_s) / len(times_s), **spread}


class _Engine:
    def __init__(self, option: MlperfOption, tiers: Tiers, workers: Workers) -> None:
        self._option, self._tiers, self._workers = option, tiers, workers
        self.waiting: queue.PriorityQueue[Turn] = queue.PriorityQueue()
        self.origin = 0.0

    def serve(self, lane: Lane) -> None:
        while (left_s := self.origin + self._option.duration_s - perf_counter()) > 0:
            self._workers.check()
            with contextlib.suppress(queue.Empty):
                self._answer(lane, self.waiting.get(timeout=min(left_s, 0.5)))

    def _answer(self, lane: Lane, turn: Turn) -> None:
        tiers, talk, io_s = self._tiers, turn.conversation, 0.0
        tiers.count(misses=int(turn.asks_for_prefix))
        for other in range(1, talk.turns + 1 if turn.number > 1 else 0):
            if other != turn.number:
                took_s = tiers.read(lane, talk.key(other))
                tiers.count(turn_hits=int(took_s is not None), turn_misses=int(took_s is None))
                io_s += took_s or 0.0
        key, size_bytes = talk.key(turn.number), turn.context_tokens * self._option.token_bytes
        io_s += tiers.write(lane, key, size_bytes)
        for _ in range(turn.decode_reads):
            self._workers.check()
            io_s += tiers.read(lane, key) or 0.0
        generation_s = turn.output_tokens * GENERATION_S[self._option.generation]
        self._workers.rest_until(perf_counter() + generation_s)
        tiers.count(requests=1, tokens=turn.output_tokens)
        tiers.times_s["storage_io"].append(io_s)
        tiers.times_s["generation"].append(generation_s)
        tiers.times_s["end_to_end"].append(perf_counter() - self.origin - turn.at_s)
