"""Codes and settings, as a reader who has not seen the manual would say them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from raydlio.results.base import ResultWarning
from raydlio.results.figures import AU, Quantity
from raydlio.results.summary import Summary
from raydlio.results.view import setting_text
from raydlio.units import GIB, KIB, format_bytes, format_rate

AU_IN_FULL = "Accelerator utilization (AU)"
_CAUSES = {
    "none": "Nothing, at this load",
    "unknown": "Not shown to be the storage",
    "storage_bandwidth": "The storage's bandwidth",
    "storage_latency": "The storage's latency",
    "storage_metadata": "The storage's file look-ups",
    "storage_errors": "The storage, which failed requests",
    "storage_outage": "An outage of the storage",
    "storage_slowdown": "The storage, which slowed down during the run",
    "checkpoints": "The saves, for which training stands still",
    "first_batch": "Epochs too short to hide the wait for their first batch",
    "client_cpu": "The clients' CPUs, not the storage",
    "loader_cpu": "The loader's CPU time",
    "loader_waits": "The loader, which waited with CPU to spare",
    "barrier": "The clients' network, not the storage",
    "straggler": "One slow client",
    "accelerator": "The accelerators, not the storage",
}
_SEARCH_LIMITS = {
    "dataset": "The test's data, which was too small for more",
    "max_accelerators": "The most accelerators allowed",
    "max_load": "The highest load allowed",
    "time": "The time budget, which ended the search",
    "clients": "The clients, not the storage",
}
_CAVEATS = {
    "page_cache": "The clients' memory served reads",
    "cache_unknown": "The clients' cache could not be checked",
    "shared_cache": "Replicas shared a host's cache",
    "storage_cache": "The storage's own cache served reads",
    "shrunk": "Samples were shrunk to fit the budget",
    "unsized": "The data, of unknown size, may fit in the storage's own cache",
    "scaled": "The model was scaled down",
    "short_run": "The runs were short",
    "metadata_warmed": "The files were looked up before the timing",
    "client_bound": "The clients' CPUs were busy",
    "fsync_ignored": "Writes may have ended in the clients' cache",
    "unsynced": "Saves were not synced, and may have ended in the clients' cache",
    "null_storage": "No real storage was used",
    "samples_repeated": "Some samples were read twice",
    "shared_hosts": "Other work ran on the clients",
    "no_reads": "Nothing was read",
    "few_requests": "There were few requests",
    "write_backlog": "The writes fell behind",
    "oversleep": "The clients overslept their compute time",
    "client_busy": "Other programs kept the clients busy",
    "low_priority": "The benchmark gave way to other programs",
    "clients_paused": "The clients stood still",
    "outage": "The storage stopped answering",
    "slowdown": "The storage slowed down",
    "failed_requests": "Requests failed",
    "failed_trial": "Requests failed under a trial's load",
}
_AMPLE_BYTES = 1024 * GIB
_IN_BYTES = re.compile(r"bytes|(transfer|chunk|block|buffer|file|part)_size$")


def cause_text(bottleneck: str) -> str:
    return _CAUSES.get(bottleneck) or bottleneck.replace("_", " ").capitalize()


def limit_text(limited_by: str | None, *bottlenecks: str) -> str:
    """`limited_by` is what ended a search. Empty if there is neither that nor a diagnosis."""
    is_named = limited_by == "clients" and bottlenecks and bottlenecks[0] != "unknown"
    if limited_by in _SEARCH_LIMITS and not is_named:
        return _SEARCH_LIMITS[limited_by]
    if not bottlenecks:
        return cause_text(limited_by) if limited_by else ""
    first, *others = map(cause_text, bottlenecks)
    text = "; also ".join([first, *map(in_sentence, others)])
    return text.replace(", not the storage", "") if others else text


def limit_of(summary: Summary) -> str:
    found = summary.diagnosis
    return limit_text(summary.limited_by, *((found.bottleneck, *found.also) if found else ()))


def caveat_text(warning: ResultWarning) -> str:
    return _CAVEATS.get(warning.code) or warning.message.partition(". ")[0].rstrip(".")


def caveats_of(summary: Summary) -> Iterator[tuple[str, bool]]:
    """Each with whether it flatters the storage. No size is named, so that parts can share one."""
    yield from ((caveat_text(warning), warning.flatters) for warning in summary.warnings)
    if summary.status != "completed":
        return
    if summary.is_uneven:
        yield "Some runs fell short", False
    if summary.data_bytes and summary.data_bytes < _AMPLE_BYTES:
        yield "The data was small enough to fit in a storage system's own cache", False


def label_of(quantity: Quantity) -> str:
    return AU_IN_FULL if quantity.key == AU.key else quantity.label


def in_sentence(text: str) -> str:
    return text[:1].lower() + text[1:]


def setting_shown(key: str, value: Any) -> str:
    """Rounded, and in its unit. The CSV and the JSON have it exactly."""
    if type(value) not in (int, float):
        return setting_text(value)
    if _IN_BYTES.search(key) and value >= KIB:
        return format_rate(value) if key.endswith("_per_s") else format_bytes(value)
    if isinstance(value, int):
        return str(value) if "seed" in key else f"{value:,}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
