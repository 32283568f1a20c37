"""The reasons to distrust a figure that all kinds share. Each has a stable code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from raydlio.analysis.clients import crowded, others_fact
from raydlio.analysis.incidents import Incidents
from raydlio.metrics.health import named
from raydlio.metrics.operations import HostCpu
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import Diagnosis, ResultWarning
from raydlio.results.incidents import Incident
from raydlio.units import counted, format_seconds, format_share

_LISTED = 3
_OTHERS_OUTRANK = 0.1  # With less of a host's CPU time, the ranks wait mostly for each other.
_QUEUED_MATTERS = 0.05


def cached_share(reads: Iterable[tuple[int, int | None]]) -> float | None:
    """Of the bytes read, the share from the clients' memory. None if no rank could tell.

    `reads` has each rank's bytes, and how many the kernel fetched from storage.
    """
    known = [(size, fetched) for size, fetched in reads if size and fetched is not None]
    cached = sum(max(0, size - fetched) for size, fetched in known)
    return cached / sum(size for size, _ in known) if known else None


def page_cache(share: float | None, advice: str) -> ResultWarning | None:
    if share is None or share <= MAX_CACHED_SHARE:
        return None
    part = "All" if share >= 1 else f"At least {format_share(share)} of"
    text = f"{part} the bytes came from the clients' memory, not from storage."
    return ResultWarning("page_cache", f"{text} {advice}", flatters=True)


def cache_unknown(advice: str) -> ResultWarning:
    text = "This filesystem does not tell which bytes came from a cache on the clients."
    return ResultWarning("cache_unknown", f"{text} {advice}")


def of_incidents(incidents: Incidents) -> Iterator[ResultWarning]:
    if failed := incidents.failed_requests:
        yield ResultWarning("failed_requests", f"{failed}", flatters=bool(failed.skipped_samples))
    for code, found in (("outage", incidents.outages), ("slowdown", incidents.slowdowns)):
        if found:
            yield ResultWarning(code, _listed(code, found))


def of_clients(cpu: Sequence[HostCpu], diagnosis: Diagnosis | None) -> Iterator[ResultWarning]:
    """A busy host matters only if the run lacked what the other programs took."""
    causes = (diagnosis.bottleneck, *diagnosis.also) if diagnosis else ()
    if "client_cpu" in causes and diagnosis and diagnosis.evidence and (host := crowded(cpu)):
        text = "On idle hosts the figures may be higher."
        yield ResultWarning("client_busy", " ".join([*others_fact([host]), text]))
    outranked = [
        host
        for host in cpu
        if host.niceness > 0
        and host.others_share >= _OTHERS_OUTRANK
        and (host.queued_share >= _QUEUED_MATTERS or "client_cpu" in causes)
    ]
    if outranked:
        worst = max(outranked, key=lambda host: host.queued_share)
        yield ResultWarning(
            "low_priority",
            f"The ranks ran at nice {worst.niceness} on {named([h.host for h in outranked])}, and "
            f"gave way to other programs: one waited for a CPU {worst.queued_share:.0%} of the "
            "time. Start Ray with RAY_worker_niceness=0, and not under `nice`.",
        )


def _listed(code: str, incidents: tuple[Incident, ...]) -> str:
    longest = sorted(incidents, key=lambda each: -each.duration_s)[:_LISTED]
    text = " ".join(f"{each}." for each in sorted(longest, key=lambda each: each.start_s))
    if len(incidents) <= _LISTED:
        return text
    total = format_seconds(sum(each.duration_s for each in incidents))
    return (
        f"{counted(len(incidents), code)} took {total} in all; `{code}s` in result.json lists "
        f"them. The longest: {text}"
    )
