"""From what one system gave a job to what a larger job needs. Everything scales linearly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from raydlio.commands.size.result import (
    Basis,
    Bound,
    CheckpointSize,
    Range,
    TransferTime,
    WorkloadSize,
)
from raydlio.results.sizing import Checkpoints, Reads, Span
from raydlio.results.summary import Summary
from raydlio.results.troubles import troubles

_NOT_THE_STORAGE = ("page_cache", "null_storage")
_ROUNDING = 1e-9
_LATENCY = "Each accelerator waits for its own reads, so more systems {} not feed it."


class Job(NamedTuple):
    name: str
    results_path: str
    summary: Summary

    @property
    def unmeasured(self) -> list[str]:
        """Why its figures are not the storage's at all."""
        found = (each for each in self.summary.warnings if each.code in _NOT_THE_STORAGE)
        return [f"The storage was not measured. {each.message}" for each in found]

    @property
    def doubts(self) -> list[str]:
        warnings = self.summary.warnings
        found = (*(each for each in warnings if each.flatters), *troubles(warnings))
        uneven = [f"{self.summary.shortfall}."] * self.summary.is_uneven
        return [*dict.fromkeys(each.message for each in found), *uneven]


def workload_size(
    job: Job, reads: Reads, accelerators: int, per_host: int | None, ceiling: Span | None
) -> WorkloadSize:
    diagnosis, unmeasured = job.summary.diagnosis, job.unmeasured
    fed, doubts = None if unmeasured else reads.fed, unmeasured or job.doubts
    required = reads.bytes_per_s and reads.bytes_per_s * accelerators
    needed = fed and reads.kept_busy and reads.kept_busy.dividing(accelerators)
    if not (fed or unmeasured):
        doubts.append("No accelerator got any data.")
    elif fed and reads.waits_alone and diagnosis:
        will = "may" if reads.is_shrunk else "would"
        doubts.append(f"{_LATENCY.format(will)} {diagnosis.next_step}".strip())
        needed = needed if reads.is_shrunk else None
    if any(not score.confirmed for score in job.summary.scores):
        doubts.append("The search's answer passed only a short trial.")
    fewest = required / ceiling.high if required and ceiling and ceiling.high else None
    systems, bound, ends = _count(needed, fewest)
    each_host = per_host or (reads.most_on_a_host if fed else None)
    hosts = each_host and _rounded_up(accelerators / each_host)
    is_most = not (per_host or reads.hosts_were_full) and (hosts or 0) > 1
    measured = {
        "measured_bytes_per_s": None if unmeasured else reads.measured_bytes_per_s,
        "measured_operations_per_s": None if unmeasured else reads.measured_operations_per_s,
        "accelerators_fed": fed and fed.value,
    }
    scaled = {
        "required_bytes_per_s": required,
        "required_operations_per_s": reads.operations_per_s
        and reads.operations_per_s * accelerators,
    }
    basis: dict[str, Basis] = {key: "measured" for key in measured if measured[key] is not None}
    basis |= {key: "extrapolated" for key in scaled if scaled[key] is not None}
    has_run = bool(fed and fed.low and accelerators <= fed.value)
    has_run = has_run and not (reads.is_shrunk or job.summary.short_runs)
    if has_run and systems:  # One system holds that many at the bar, which is below 100%.
        systems, bound, ends = 1, "", (1, 1)
    if systems:
        basis["systems"] = "measured" if has_run else "extrapolated"
    if hosts:
        is_seen = fed and accelerators <= reads.most_on_a_host and has_run and hosts == 1
        basis["client_hosts"] = "measured" if is_seen else "extrapolated"
    return WorkloadSize(
        name=job.name,
        workload=reads.workload,
        results_path=job.results_path,
        **measured,
        **scaled,
        au_bar_percent=reads.au_bar_percent,
        accelerators_fed_bound=_bound(fed) if fed else "",
        bottleneck=diagnosis.bottleneck if diagnosis else None,
        systems=systems,
        systems_bound=bound,
        systems_range=ends,
        client_hosts=hosts,
        client_hosts_bound="at most" if is_most else "",
        accelerators_per_host=each_host and min(each_host, accelerators),
        basis=basis,
        doubts=tuple(doubts),
    )


def _count(needed: Span | None, fewest: float | None) -> tuple[int | None, Bound, Range]:
    """`fewest` closes a range whose lower end is open."""
    if not needed:
        return None, "", (None, None)
    systems, bound = _rounded_up(needed.value), _bound(needed)
    low = needed.low or (fewest and min(fewest, needed.value))
    if systems == 1 and bound == "at most":
        bound, low = "", 1
    return systems, bound, (low and _rounded_up(low), needed.high and _rounded_up(needed.high))


def _rounded_up(amount: float) -> int:
    return max(1, math.ceil(amount * (1 - _ROUNDING)))


def _bound(amount: Span) -> Bound:
    return "at most" if amount.low is None else "at least" if amount.high is None else ""


def deciding(workloads: Sequence[WorkloadSize]) -> list[WorkloadSize]:
    """One for each workload, the most demanding first. Of several results of one workload, a limit
    that was found goes before a bound, and a close bound before a loose one."""

    def merit(each: WorkloadSize) -> tuple[bool, bool, int]:
        count = (each.systems or 0) * (-1 if each.systems_bound == "at most" else 1)
        return each.systems is not None, not each.systems_bound, count

    best = {
        (each.workload, f"{each.required_bytes_per_s or 0:.2g}"): each
        for each in sorted(workloads, key=merit)
    }
    return sorted(
        best.values(),
        key=lambda each: (
            each.systems or 0,
            not each.systems_bound,
            each.required_bytes_per_s or 0,
        ),
        reverse=True,
    )


def range_of_all(workloads: Sequence[WorkloadSize]) -> Range:
    """The range of the number of systems that is enough for every one of these workloads."""
    ranges = [each.systems_range for each in workloads if each.systems]
    highs = [high for _, high in ranges if high]
    low = max((low for low, _ in ranges if low), default=None)
    return low, max(highs) if highs and len(highs) == len(ranges) else None


def checkpoint_size(job: Job, saves: Checkpoints, systems: int) -> CheckpointSize:
    def time(size_bytes: int, rate: Span | None) -> TransferTime | None:
        if not rate or job.unmeasured:
            return None
        seconds = rate.dividing(size_bytes / systems)
        return TransferTime(
            bytes=size_bytes,
            measured_bytes_per_s=rate.value,
            one_system_s=size_bytes / rate.value,
            duration_s=seconds.value,
            duration_range_s=(seconds.low, seconds.high),
            bound="" if is_measured else _bound(seconds),
        )

    is_measured = saves.is_as_measured and systems == 1
    return CheckpointSize(
        name=job.name,
        model=saves.model,
        results_path=job.results_path,
        checkpoint_bytes=saves.save_bytes,
        systems=systems,
        save=time(saves.save_bytes, saves.save_bytes_per_s),
        restart=time(saves.restore_bytes, saves.load_bytes_per_s),
        basis="measured" if is_measured else "extrapolated",
        notes=saves.notes,
        doubts=tuple(job.unmeasured or job.doubts),
    )
