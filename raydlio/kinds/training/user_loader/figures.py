"""What a user's loader cost, and whether it or the storage is the limit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raydlio.analysis.judge import of_outages
from raydlio.kinds.training.figures import Figures
from raydlio.kinds.training.user_loader import advice
from raydlio.results.base import Diagnosis
from raydlio.results.incidents import Outage
from raydlio.units import counted, format_rate, format_seconds, three_digits

_BUSY_SHARE = 0.6
_LONG_START_S = 1.0


@dataclass(frozen=True, kw_only=True)
class OwnReaders:
    """The same steps on the same data, read by raydlio's own readers afterwards."""

    au_percent: float
    read_bytes_per_s: float
    steps: int
    diagnosis: Diagnosis


@dataclass(frozen=True, kw_only=True)
class LoaderFigures:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    """The keywords that its function was given, with secrets masked."""
    workers: int = 0
    """The most worker processes that one rank had at work."""
    cpu_s: float = 0.0
    """Of all ranks and their workers."""
    first_batch_s: float | None = None
    """The mean wait for an epoch's first batch."""
    first_batch_cpu_s: float | None = None
    """The CPU time until then, of one rank and its workers."""
    cores_used: float | None = None
    cores_queued: float | None = None
    """Ready to run, with no CPU free."""
    cores_needed: float | None = None
    """To make a batch in each step's compute time. All three are for each accelerator, and count
    from each epoch's first batch on."""
    own_readers: OwnReaders | None = None
    sustained_percent: float | None = None
    """In a trial: of the batches that the steps need, how many it makes once its prefetch is used
    up. None if it made no rank wait for long."""
    memory_bytes: int | None = None
    """In a trial: the most that a rank and its workers held at its end."""


def diagnose(
    train: Figures,
    loader: LoaderFigures,
    step_s: float,
    cores: float,
    outages: Sequence[Outage],
    keywords: advice.Keywords,
    *,
    has_data: bool,
    start_counts: bool,
) -> Diagnosis:
    """`cores` are those that each rank's host has for it. `start_counts` in Busy, or does not."""
    used, needed, own = loader.cores_used or 0.0, loader.cores_needed, loader.own_readers
    workers = f" and {counted(loader.workers, 'worker')}" if loader.workers else ""
    evidence = [
        f"The loader{workers} used {three_digits(used)} cores an accelerator, "
        f"of {cores:.3g} that the hosts have for each."
    ]
    if needed is not None:
        evidence.append(
            f"A batch takes {format_seconds(needed * step_s)} of CPU, and a step "
            f"{format_seconds(step_s)}."
        )
    if (loader.first_batch_s or 0) >= _LONG_START_S:
        evidence.append(
            f"An epoch's first batch took {format_seconds(loader.first_batch_s or 0)}, with "
            f"{format_seconds(loader.first_batch_cpu_s or 0)} of CPU. "
            + ("Busy counts that; AU does not." if start_counts else "A trial leaves that out.")
        )
    if (sustained := loader.sustained_percent) is not None and sustained < train.au_bar_percent:
        evidence.append(
            f"With its prefetch used up, it made {sustained:.0f}% of the batches that the steps "
            "need."
        )
    if own:
        evidence.append(
            f"raydlio's own readers reached an AU of {own.au_percent:.1f}% on the same data, at "
            f"{format_rate(own.read_bytes_per_s)}."
        )
    if train.meets_bar:
        return Diagnosis("none", tuple(evidence), "The loader kept the accelerators busy.")
    elapsed_s, first_s = sum(epoch.duration_s for epoch in train.epochs), loader.first_batch_s or 0
    lost_s = elapsed_s * (1 - (train.busy_percent or 0) / 100)
    if sum(outage.duration_s for outage in outages) >= lost_s / 2:
        found = of_outages(outages)
        summary = f"{found.summary} raydlio cannot see whether the loader waited for the storage."
        return Diagnosis("loader_waits", (*found.evidence, *evidence), summary, found.next_step)
    share = min(train.au_percent or 0, sustained or 100) / 100
    more = advice.for_waiting(keywords, loader.workers, share)
    if own and own.diagnosis.blames_storage:
        summary = f"The storage is the limit, also without the loader. {own.diagnosis.summary}"
        facts = (*evidence, *own.diagnosis.evidence)
        if not own.diagnosis.settings:  # Any would be those of raydlio's own readers.
            more = advice.Advice(own.diagnosis.next_step, {})
        return Diagnosis(
            own.diagnosis.bottleneck, facts, summary, more.text, settings=more.settings
        )
    is_start = start_counts and first_s * len(train.epochs) >= lost_s / 2
    if train.meets_au_bar and is_start:
        summary = (
            f"Each epoch waits {format_seconds(first_s)} for its first batch, while the loader "
            f"uses {format_seconds(loader.first_batch_cpu_s or 0)} of CPU. The later batches "
            "came in time."
        )
        step = "Run longer epochs, or keep the loader's workers from one epoch to the next."
        return Diagnosis("first_batch", tuple(evidence), summary, step)
    is_fed = bool(own and own.diagnosis.bottleneck == "none")
    wanted = used + (loader.cores_queued or 0.0)
    if needed and wanted >= _BUSY_SHARE * min(max(1, loader.workers), cores) * (1 - share):
        summary = (
            f"The loader's CPU is the limit{', not the storage' * is_fed}: it would need "
            f"{three_digits(needed)} cores for each accelerator."
        )
        more = advice.for_cpu(keywords, loader.workers, needed, cores)
        return Diagnosis("loader_cpu", tuple(evidence), summary, more.text, settings=more.settings)
    if is_fed:
        summary = "The storage can feed these accelerators. The loader waits, with CPU to spare."
        step = f"{more.text} If that does not help, look for what else it waits on."
        return Diagnosis("loader_waits", tuple(evidence), summary, step, settings=more.settings)
    summary = "The loader waits, with CPU to spare: for the storage, or for something of its own."
    step = more.text
    if not has_data:
        step += " With --data-dir, raydlio reads the same data itself to tell the storage's part."
    return Diagnosis("unknown", tuple(evidence), summary, step, settings=more.settings)
