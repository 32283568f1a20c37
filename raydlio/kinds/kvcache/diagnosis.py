"""What set the time to first token. The shared judge says in what way the storage did."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

from raydlio.analysis.case import Advice, Case, Depth
from raydlio.analysis.incidents import find_incidents
from raydlio.analysis.judge import incident_cause, judge
from raydlio.kinds.kvcache.figures import STAGES
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.rank import RankRecord
from raydlio.kinds.kvcache.result import KvCacheFigures
from raydlio.kinds.kvcache.shortfalls import misses_too_many, writes_fell_behind
from raydlio.metrics.health import BUSY_SHARE
from raydlio.metrics.intervals import union
from raydlio.metrics.probe import Probe
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import Diagnosis
from raydlio.runner.recording import by_host
from raydlio.runner.transfers import deeper_by
from raydlio.units import GIB, format_seconds

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_BUSY_ACCELERATOR_PERCENT = 70
_PROBE_BUFFER_BYTES = 2 * GIB
_LOOKUPS_OF_AN_OBJECT = 3
"""Looking objects up takes as many round trips as reading them, so only far more is metadata."""


def case_of(
    group: RankGroup,
    plan: KvCachePlan,
    figures: KvCacheFigures,
    records: Sequence[RankRecord],
    probe: Probe | None,
    is_bucket: bool,
) -> Case:
    """Of the writes if they fell short or held up the look-ups, or if nothing was read."""
    reads_held = figures.reading_beat_recomputing is not False
    lags = writes_fell_behind(plan, figures) or misses_too_many(figures)
    stages, duration_s = figures.mean_stage_s or {}, figures.duration_s or 0.0
    behind_s = fmean(row.behind_writes_s for record in records for row in record.requests)
    held_up = behind_s > (stages["lookup_s"] + stages["read_s"]) / 2
    is_write = (lags and reads_held) or held_up or not figures.bytes_read
    if is_write:
        logs = [(len(record.traffic.written), record.writes) for record in records]
        spans = [(w.start_s, w.start_s + w.duration_s) for _, log in logs for w in log.sample]
        spans += [(0.0, duration_s)] * any(len(log.sample) < count for count, log in logs)
    else:
        logs = [(record.traffic.read, record.reads) for record in records]
        rows = (row for record in records for row in record.requests if row.served)
        spans = [(at := r.start_s + r.queue_s, at + r.lookup_s + r.read_s) for r in rows]
    elapsed_s = sum(end - start for start, end in union(spans))
    threads = plan.write_concurrency if is_write else plan.concurrency
    # The depth is what the requests had to give the threads, where that is less.
    loads = sum(row.hit_tokens > row.memory_tokens for r in records for row in r.requests)
    offered = threads if is_write else figures.bytes_read / plan.chunk_bytes / (loads or 1)
    if plan.layout == "vllm":
        offered = sum(log.histogram.total_s for _, log in logs) / plan.engines / (elapsed_s or 1)
    depth = Depth(max(1, min(threads, math.ceil(offered))), plan.request_bytes)
    can_deepen = offered > threads or (is_write and offered == threads)
    lookup_s = (stages["lookup_s"] - behind_s) / (_LOOKUPS_OF_AN_OBJECT if is_bucket else 1)
    record = group.operations
    full = [host for host in record.cpu if host.ranks_cores >= BUSY_SHARE * host.cpus]
    return Case(
        operation="write" if is_write else "read",
        hosts=by_host(
            group,
            [
                (rank, count * plan.chunk_bytes, log.histogram)
                for rank, (count, log) in zip(plan.leaders, logs, strict=True)
            ],
        ),
        ranks=plan.engines,
        depth=depth,
        elapsed_s=elapsed_s,
        lookup_share=0.0 if is_write else lookup_s / (lookup_s + stages["read_s"]),
        other_bytes_per_s=(figures.bytes_read if is_write else figures.bytes_written) / duration_s,
        cached_share=None if figures.cached_percent is None else figures.cached_percent / 100,
        shortage=f"The ranks used all the CPUs of {full[0].host}." if full else None,
        running_cores=sum(r.cpu_s for r in records) / (plan.engines * duration_s),
        deeper=deeper_by(
            depth,
            lambda count: Advice.flag("concurrency", count) if can_deepen else None,
            _PROBE_BUFFER_BYTES,
        ),
        incidents=find_incidents(record),
        cpu=record.cpu,
        probe=probe,
    )


def diagnose(plan: KvCachePlan, figures: KvCacheFigures, case: Case) -> Diagnosis:
    found, stages = settled(plan, figures, case) or judge(case), figures.mean_stage_s or {}
    times = ", ".join(f"{format_seconds(stages[key])} {name}" for key, name in STAGES.items())
    facts = (
        f"The mean request spent {times}.",
        f"The accelerators were {figures.accelerator_busy_percent:.0f}% busy.",
    )
    return replace(found, evidence=(*found.evidence, *facts))


def settled(plan: KvCachePlan, figures: KvCacheFigures, case: Case) -> Diagnosis | None:
    """The diagnosis, where the storage was not what the requests waited for."""
    stages, busy = figures.mean_stage_s or {}, figures.accelerator_busy_percent or 0
    if (case.cached_share or 0) > MAX_CACHED_SHARE or case.incidents.outages:
        return None
    loading_s = stages["lookup_s"] + stages["read_s"]
    lags = writes_fell_behind(plan, figures) or misses_too_many(figures)
    # Misses are recomputed, so storage whose writes lag also keeps the accelerators busy.
    if busy >= _BUSY_ACCELERATOR_PERCENT and stages["accelerator_wait_s"] > loading_s and not lags:
        summary = "Requests waited for the accelerators' prefill, more than for the storage."
        step = "Add accelerators, to put more load on the storage."
        return Diagnosis("accelerator", (), summary, step)
    kept_up = not lags and figures.reading_beat_recomputing is not False
    if kept_up and loading_s < stages["accelerator_wait_s"] + stages["prefill_s"]:
        summary = "The storage kept up: prefill took most of the time to first token."
        step = "Raise the load, or search for its limit with `raydlio find-max --ttft`."
        return incident_cause(case) or Diagnosis("none", (), summary, step)
    return None
