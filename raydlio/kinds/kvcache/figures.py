"""From the engines' records to a run's figures. Request n is served by engine n modulo those."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from raydlio.analysis.warnings import cached_share
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.prompt_files import Found
from raydlio.kinds.kvcache.rank import RankRecord, Served
from raydlio.kinds.kvcache.requests import Schedule
from raydlio.kinds.kvcache.result import KvCacheFigures, Reuse, TimeToFirstToken
from raydlio.kinds.kvcache.traces import BLOCK_TOKENS
from raydlio.metrics.latency import Histogram
from raydlio.metrics.reads import reads_table

if TYPE_CHECKING:
    import pyarrow as pa

STAGES = {
    "queue_s": "queueing",
    "lookup_s": "look-ups",
    "read_s": "reading",
    "accelerator_wait_s": "waiting for the accelerator",
    "prefill_s": "prefill",
}
_WRITING_S = 1.5  # A chunk is due this long after it was computed. No user answers sooner.
_CLOCK_SLACK_S = 0.1  # The ranks leave the barrier, from which they count, a moment apart.


def time_to_first_token(times_s: Sequence[float]) -> TimeToFirstToken:
    p50, p90, p99 = np.percentile(times_s, [50, 90, 99], method="inverted_cdf").tolist()
    return TimeToFirstToken(
        mean_s=fmean(times_s), p50_s=p50, p90_s=p90, p99_s=p99, max_s=float(max(times_s))
    )


def figures_of(
    plan: KvCachePlan, schedule: Schedule, records: Sequence[RankRecord]
) -> KvCacheFigures:
    rows = list(_in_order(records))
    served = [row for row in rows if row.served]
    tokens, hits = sum(r.input_tokens for r in served), sum(r.hit_tokens for r in served)
    in_memory = sum(row.memory_tokens for row in served)
    read = sum(record.traffic.read for record in records) * plan.chunk_bytes
    written = sum(len(record.traffic.written) for record in records) * plan.chunk_bytes
    serving_s = max(plan.duration_s, *(row.start_s + row.ttft_s for row in rows))
    duration_s = max(serving_s, *(record.duration_s for record in records))
    load_s = sum(r.lookup_s + r.read_s for r in served if r.hit_tokens > r.memory_tokens)
    spared_s = sum(row.spared_s for row in served)
    speedup = spared_s / load_s if load_s else None
    break_even = read / spared_s if spared_s else plan.break_even_bytes_per_s
    return KvCacheFigures(
        requests=len(served),
        unserved_requests=len(rows) - len(served),
        input_tokens=tokens,
        hit_tokens=hits,
        memory_hit_tokens=in_memory,
        bytes_read=read,
        bytes_written=written,
        evicted_chunks=sum(len(record.traffic.evicted) for record in records),
        half_written_chunks=sum(record.traffic.half_written for record in records),
        unwritten_chunks=sum(record.traffic.unwritten for record in records),
        duration_s=duration_s,
        write_backlog_s=duration_s - serving_s,
        requests_per_s=len(served) / serving_s,
        hit_percent=100 * hits / tokens if tokens else None,
        read_bytes_per_s=read / serving_s,
        write_bytes_per_s=written / duration_s,
        ttft=time_to_first_token([row.ttft_s for row in rows]),
        mean_stage_s={stage: fmean(getattr(row, stage) for row in rows) for stage in STAGES},
        load_bytes_per_s=speedup and speedup * break_even,
        reading_speedup=speedup,
        reading_beat_recomputing=None if speedup is None else speedup > 1,
        break_even_bytes_per_s=break_even,
        accelerator_busy_percent=100 * sum(r.prefill_s for r in rows) / serving_s / plan.engines,
        cached_percent=_cached_percent(plan, records),
        reuse=_reuse(plan, schedule, records),
        read_latency=Histogram.merged(record.reads.histogram for record in records).latency(),
        write_latency=Histogram.merged(record.writes.histogram for record in records).latency(),
    )


def requests_table(plan: KvCachePlan, records: Sequence[RankRecord]) -> pa.Table:
    import pyarrow as pa

    rows = list(_in_order(records))
    ranks = pa.array(np.arange(len(rows)) % len(records) * plan.tensor_parallel, pa.int32())
    columns = dict(zip(Served._fields, map(list, zip(*rows, strict=True)), strict=True))
    return pa.table({"rank": ranks, **columns})


def operations_table(plan: KvCachePlan, records: Sequence[RankRecord]) -> pa.Table:
    import pyarrow as pa

    tables = []
    for name in ("read", "write"):
        samples = (getattr(record, f"{name}s").sample for record in records)
        table = reads_table(
            [(rank, row) for rank, own in zip(plan.leaders, samples, strict=True) for row in own]
        )
        tables.append(table.append_column("operation", pa.repeat(name, len(table))))
    return pa.concat_tables(tables).sort_by("start_s")


def _in_order(records: Sequence[RankRecord]) -> Iterator[Served]:
    for number in range(sum(len(record.requests) for record in records)):
        yield records[number % len(records)].requests[number // len(records)]


def _cached_percent(plan: KvCachePlan, records: Sequence[RankRecord]) -> float | None:
    share = cached_share((r.traffic.read * plan.chunk_bytes, r.bytes_from_storage) for r in records)
    return None if share is None else 100 * share


def _reuse(plan: KvCachePlan, schedule: Schedule, records: Sequence[RankRecord]) -> Reuse:
    """All of a request's misses get the cause of its first missed chunk."""
    written: dict[int, float] = {}
    evicted: dict[int, float] = {}
    for record in records:
        for first, events in ((written, record.traffic.written), (evicted, record.traffic.evicted)):
            for file, at_s in events:
                first[file] = min(first.get(file, at_s), at_s)
    counts: Counter[str] = Counter()
    rows, files, size = _in_order(records), plan.prompt_files(), plan.chunk_tokens
    computed: dict[int, float] = {}
    for request, repeated, row in zip(schedule.requests, schedule.repeated, rows, strict=True):
        hits, asked_s = row.hit_tokens // size, row.start_s + row.queue_s
        found = Found(hits, row.matched_tokens // size)
        # An overtaken request has extra hits, which cancel the misses of the one that passed it.
        cause = "being_written" if row.served else "unserved"
        if row.served and hits < repeated:
            lacking = files.lacking(request, found, repeated)
            loaded_s = asked_s + row.lookup_s + row.read_s
            if any(_is_before(evicted, loaded_s + _CLOCK_SLACK_S, file) for file in lacking):
                cause = "evicted"
            elif all(_is_before(written, asked_s - _CLOCK_SLACK_S, file) for file in lacking):
                cause = "not_visible"
        counts.update({"hit": hits, cause: repeated - hits})
        if row.served:
            # The times leave out all waits for the storage, so that slower storage owes no less.
            owed = files.find(request, partial(_is_before, computed, row.start_s - _WRITING_S))
            due = min(owed.hits, hits if cause == "evicted" else repeated)
            counts.update({"due": due, "late": max(0, due - hits)})
            for file in files.to_write(request, found):
                computed.setdefault(file, row.start_s + row.accelerator_wait_s + row.prefill_s)
    blocks, total = schedule.repeated_blocks, sum(schedule.repeated)
    if files.has_windows or BLOCK_TOKENS % size:  # Then blocks do not translate into hits.
        blocks = None
    return Reuse(
        repeated=total,
        hit=counts["hit"],
        being_written=counts["being_written"],
        evicted=counts["evicted"],
        not_visible=counts["not_visible"],
        unserved=counts["unserved"],
        due=counts["due"],
        late=counts["late"],
        repeated_blocks=blocks,
        partial=None if blocks is None else blocks * (BLOCK_TOKENS // size) - total,
    )


def _is_before(times_s: dict[int, float], moment_s: float, file: int) -> bool:
    return times_s.get(file, math.inf) <= moment_s
