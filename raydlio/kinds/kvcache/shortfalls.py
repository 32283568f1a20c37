"""The ways in which a KV cache run falls short, and the reasons to distrust its figures."""

from __future__ import annotations

from collections.abc import Iterator

from raydlio.analysis.warnings import cache_unknown, page_cache
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.result import KvCacheFigures
from raydlio.results.base import ResultWarning
from raydlio.units import counted, format_bytes, format_seconds

_FEWEST_REQUESTS = 100
_EVICTED_SHARE = 0.25
_MOST_LATE_SHARE = 0.1
_FEWEST_LATE = 8


def shortfalls(plan: KvCachePlan, figures: KvCacheFigures) -> list[str]:
    """Those that no time to first token makes up for: a miss or a dropped request is quick."""
    reuse = figures.reuse
    found = {
        "requests were dropped": figures.unserved_requests,
        "the writes fell behind": writes_fell_behind(plan, figures),
    }
    if reuse and misses_too_many(figures):
        found[
            f"{reuse.late / reuse.due:.0%} of the chunks that should have been stored were missed"
        ] = True
    return [text for text, holds in found.items() if holds]


def misses_too_many(figures: KvCacheFigures) -> bool:
    reuse = figures.reuse
    return bool(reuse and reuse.late > max(_FEWEST_LATE, _MOST_LATE_SHARE * reuse.due))


def writes_fell_behind(plan: KvCachePlan, figures: KvCacheFigures) -> bool:
    """The last request's chunks are always written after it, so a short tail is no backlog."""
    is_late = (figures.write_backlog_s or 0) > max(1.0, plan.duration_s / 10)
    return is_late or figures.unwritten_chunks > 0


def warnings_of(plan: KvCachePlan, figures: KvCacheFigures) -> Iterator[ResultWarning]:
    if plan.scale < 1:
        text = f"--scale shrank each file to {format_bytes(plan.chunk_bytes)}, so the real model"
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
            f"{figures.unwritten_chunks:,} files still awaited their write after "
            f"{format_seconds(plan.give_up_s or 0)}, and were dropped. Lower the load.",
        )
    elif writes_fell_behind(plan, figures):
        yield ResultWarning(
            "write_backlog",
            f"Writing went on for {format_seconds(figures.write_backlog_s or 0)} after the last "
            "request, so this load cannot be kept up.",
        )
    may_bypass = plan.layout == "lmcache" and not plan.direct
    bypass = "LMCache uses the page cache unless it has use_odirect: add --o-direct for that."
    advice = f"{bypass} If the warning stays, put" if may_bypass else "Put"
    advice += " the cache on a real device."
    if cached := page_cache((figures.cached_percent or 0) / 100, advice):
        yield cached
    elif figures.bytes_read and figures.cached_percent is None:
        advice = bypass if may_bypass else "No setting of raydlio rules that out."
        yield cache_unknown(f"{advice} If it is a mounted bucket, give the bucket's URI instead.")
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
        cause = "No repeated chunk was found in time."
        if not reuse.repeated:
            cause = "No prompt came twice in so few requests."
            if plan.reuse == 0:
                cause = "With --reuse 0, no prompt repeats."
        elif figures.memory_hit_tokens:
            cause = "The memory tier held the repeated chunks: lower --memory."
        text = f"No chunk was read, so only writing was measured. {cause}"
        yield ResultWarning("no_reads", text, flatters=True)
    if plan.requests < _FEWEST_REQUESTS:
        yield ResultWarning(
            "few_requests",
            f"With {counted(plan.requests, 'request')}, the p99 is just the slowest. Raise "
            "--duration, or a search's --trial-seconds.",
        )
