"""What set the time to first token, and the reasons to distrust it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low

from raydlio.kinds.kvcache.figures import STAGES
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.rank import RankRecord
from raydlio.kinds.kvcache.result import KvCacheFigures
from raydlio.metrics.hosts import HostFacts
from raydlio.metrics.latency import Histogram
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import Diagnosis, ResultWarning
from raydlio.runner.transfer_diagnosis import BUSY_CPU_SHARE
from raydlio.units import counted, format_bytes, format_rate, format_seconds

_BUSY_ACCELERATOR_PERCENT = 70
_SLOW_HOST_FACTOR = 2.0
_CONTENTION_FACTOR = 2.0
_FEWEST_READS = 20
_FEWEST_REQUESTS = 100
_EVICTED_SHARE = 0.25


def writes_fell_behind(plan: KvCachePlan, figures: KvCacheFigures) -> bool:
    """The last request's chunks are always written after it, so a short tail is no backlog."""
    is_late = (figures.write_backlog_s or 0) > max(1.0, plan.duration_s / 10)
    return is_late or figures.unwritten_chunks > 0


def diagnose(
    plan: KvCachePlan,
    figures: KvCacheFigures,
    records: Sequence[RankRecord],
    hosts: Sequence[HostFacts],
) -> Diagnosis:
    stages, busy = figures.mean_stage_s or {}, figures.accelerator_busy_percent or 0
    by_host: dict[HostFacts, list[RankRecord]] = defaultdict(list)
    for host, record in zip((h for h in hosts for _ in range(h.ranks)), records, strict=True):
        by_host[host].append(record)
    cpu, busiest = max(
        (sum(record.cpu_s for record in own) / host.cpus / (figures.duration_s or 1), host.name)
        for host, own in by_host.items()
    )
    times = ", ".join(f"{format_seconds(stages[key])} {name}" for key, name in STAGES.items())
    facts = (
        f"The mean request spent {times}.",
        f"The accelerators were {busy:.0f}% busy, and the ranks used {cpu:.0%} of the CPUs of "
        f"{busiest}.",
    )

    def found(bottleneck: str, summary: str, step: str, host: str | None = None) -> Diagnosis:
        return Diagnosis(bottleneck, facts, summary, step, host)

    if (cached := figures.cached_percent or 0) > 100 * MAX_CACHED_SHARE:
        summary = f"The clients' memory served {cached:.0f}% of the bytes: the storage is untested."
        return found("unknown", summary, "Put the cache on a real device.")
    loading_s, behind = stages["lookup_s"] + stages["read_s"], writes_fell_behind(plan, figures)
    if busy >= _BUSY_ACCELERATOR_PERCENT and stages["accelerator_wait_s"] > loading_s:
        summary = "Requests waited for the accelerators' prefill, more than for the storage."
        return found("accelerator", summary, "Add accelerators, to put more load on the storage.")
    computing_s = stages["accelerator_wait_s"] + stages["prefill_s"]
    if not behind and loading_s < computing_s and figures.reading_beat_recomputing is not False:
        summary = "The storage kept up: prefill took most of the time to first token."
        return found("none", summary, "Raise the load, or search for its limit with find-max.")
    if cpu >= BUSY_CPU_SHARE:
        summary = "The clients' CPUs were full, so the storage may be faster."
        return found("client_cpu", summary, "Put fewer ranks on a host, or add hosts.", busiest)
    if slow := _slow_host(by_host):
        summary = f"Chunks took over twice as long to read on {slow} as on the median host."
        return found("straggler", summary, f"Check the link, mount or endpoint of {slow}.", slow)
    more = "Add bandwidth. If the hosts' own links are full, add hosts."
    if behind:
        rate = format_rate(figures.write_bytes_per_s or 0)
        summary = f"New chunks came faster than the storage took them, which was at {rate}."
        return found("storage_bandwidth", summary, more)
    if stages["lookup_s"] > stages["read_s"]:
        summary = "Looking chunks up took longer than reading them."
        return found("storage_metadata", summary, "Check the metadata service and its load.")
    reads_s = sorted(read.duration_s for record in records for read in record.reads.sample)
    if len(reads_s) < _FEWEST_READS:
        return found("unknown", "Too few chunks were read to show a limit.", "Run for longer.")
    best_s, usual_s = reads_s[len(reads_s) // 50], reads_s[len(reads_s) // 2]
    took = f"A chunk took {format_seconds(usual_s)} to read, and {format_seconds(best_s)} at best"
    if usual_s > _CONTENTION_FACTOR * best_s:
        return found("storage_bandwidth", f"{took}: transfers slowed each other down.", more)
    step = f"Try --concurrency {4 * plan.concurrency}. If that gains nothing, add bandwidth."
    return found("storage_latency", f"{took}: reads were slow even at quiet times.", step)


def _slow_host(by_host: dict[HostFacts, list[RankRecord]]) -> str | None:
    merged = {
        h.name: Histogram.merged(r.reads.histogram for r in own) for h, own in by_host.items()
    }
    times = {
        name: reads.typical_s() or 0.0
        for name, reads in merged.items()
        if reads.counts.sum() >= _FEWEST_READS
    }
    slowest = max(times, key=times.__getitem__, default=None)
    is_slow = slowest and times[slowest] > _SLOW_HOST_FACTOR * median_low(times.values())
    return slowest if is_slow else None


def warnings_of(plan: KvCachePlan, figures: KvCacheFigures) -> Iterator[ResultWarning]:
    if plan.scale < 1:
        text = f"--scale shrank each chunk to {format_bytes(plan.chunk_bytes)}, so the real model"
        yield ResultWarning("scaled", f"{text} would ask far more of the storage.")
    if not (reuse := figures.reuse):
        return
    if figures.unserved_requests:
        yield ResultWarning(
            "overloaded",
            f"{figures.unserved_requests:,} of {plan.requests:,} requests were still queued after "
            f"{format_seconds(plan.give_up_s or 0)}, and were dropped. The true times to first "
            "token are longer than those shown. Lower the load.",
        )
    if figures.unwritten_chunks:
        yield ResultWarning(
            "write_backlog",
            f"{figures.unwritten_chunks:,} chunks still awaited their write after "
            f"{format_seconds(plan.give_up_s or 0)}, and were dropped. Lower the load.",
        )
    elif writes_fell_behind(plan, figures):
        yield ResultWarning(
            "write_backlog",
            f"Writing went on for {format_seconds(figures.write_backlog_s or 0)} after the last "
            "request, so this load cannot be kept up.",
        )
    if (figures.cached_percent or 0) > 100 * MAX_CACHED_SHARE:
        yield ResultWarning(
            "page_cache",
            f"{figures.cached_percent:.0f}% of the bytes read came from the clients' memory, not "
            "from storage. Put the cache on a real device.",
            flatters=True,
        )
    elif figures.bytes_read and figures.cached_percent is None:
        yield ResultWarning(
            "cache_unknown",
            "This filesystem does not tell which bytes came from a cache of its own on the "
            "clients, and no setting of raydlio rules that out. If it is a mounted bucket, give "
            "the bucket's URI instead.",
        )
    if reuse.not_visible or figures.half_written_chunks:
        yield ResultWarning(
            "not_visible",
            f"{counted(reuse.not_visible, 'chunk')} had been written and could not be found, and "
            f"{counted(figures.half_written_chunks, 'look-up')} saw a half-written file. All were "
            "misses. Check the clients' caching of names and sizes (NFS: lookupcache=positive).",
        )
    if reuse.evicted > _EVICTED_SHARE * reuse.repeated:
        yield ResultWarning(
            "small_capacity",
            f"{reuse.evicted / reuse.repeated:.0%} of the repeated chunks had been evicted, so "
            "the storage was asked for fewer reads and more writes. Raise --capacity.",
        )
    if not figures.bytes_read:
        yield ResultWarning(
            "no_reads",
            "No chunk was read, so only writing was measured. Traces of Azure and BurstGPT do not "
            "say which prompts repeat; Mooncake's does.",
            flatters=True,
        )
    if plan.requests < _FEWEST_REQUESTS:
        yield ResultWarning(
            "few_requests",
            f"With {counted(plan.requests, 'request')}, the p99 is just the slowest. Run longer.",
        )
