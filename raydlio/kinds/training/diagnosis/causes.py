"""The causes that only training has. The shared judge finds all others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raydlio.analysis.case import Advice, Case
from raydlio.analysis.clients import client_cpu
from raydlio.analysis.judge import HELD_UP_PERCENT, incident_cause, judge, of_outages, together
from raydlio.analysis.probing import MOSTLY_OPENING
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.figures import TrainingCheckpointFigures
from raydlio.kinds.training.busy import TimeSpent
from raydlio.kinds.training.diagnosis.evidence import Calibration, Evidence, HostEvidence
from raydlio.kinds.training.figures import Figures
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import Diagnosis
from raydlio.units import counted, format_bytes, format_rate, format_seconds, three_digits


@dataclass(frozen=True, kw_only=True)
class TrainingCase:
    """All that is known of a completed run."""

    reads: Case
    workload: Workload
    train: Figures
    spent: TimeSpent
    evidence: Evidence
    hosts: Sequence[HostEvidence]
    calibration: Calibration | None = None
    saves: TrainingCheckpointFigures | None = None

    @property
    def allowed_s(self) -> float:
        """The time that may be lost within the bar."""
        return self.spent.elapsed_s * (1 - self.train.au_bar_percent / 100)

    @property
    def unread_s(self) -> float:
        """The time lost to sleeping too long and to the barrier, which no storage can win back."""
        loss, spent = self.evidence.loss, self.spent
        share = (loss.barrier_percent + loss.uneven_compute_percent) / 100
        return spent.overslept_s + share * (spent.elapsed_s - spent.paused_s)

    @property
    def data_s(self) -> float:
        """The time lost waiting for data."""
        return max(0.0, self.spent.lost_s - self.spent.paused_s - self.unread_s)


def diagnose(case: TrainingCase) -> Diagnosis:
    found = settled(case) or _judged(case)
    return replace(found, evidence=(*found.evidence, *_background(case)))


def settled(case: TrainingCase) -> Diagnosis | None:
    """The diagnosis, where it does not depend on what the storage could have given."""
    train, spent, reads = case.train, case.spent, case.reads
    if reads.incidents.failed_requests:
        return judge(reads)
    if not case.workload.train.computation_time.mean_s:
        summary = "Without compute time AU has no bar to meet, and only the throughput counts."
        return Diagnosis("unknown", (), summary, "Give a step its time, with --step-time 0.1.")
    if train.meets_bar:
        return _healthy(case)
    if train.meets_au_bar and spent.lost_s <= case.allowed_s:  # It went past a stall.
        return of_outages(reads.incidents.outages)
    if incident_cause(reads):
        return None
    if spent.paused_s > max(case.data_s, case.unread_s) and case.saves:
        return _saves(case, case.saves) if spent.lost_s - spent.paused_s <= case.allowed_s else None
    if train.meets_au_bar and spent.less_first_batches().busy_percent >= train.au_bar_percent:
        return _first_batch(case)
    if not case.evidence.latency:
        fact = "Nothing was read, and still the readers fell behind."
        return _of_clients(case) or client_cpu(fact, reads.cpu)
    return None


def _judged(case: TrainingCase) -> Diagnosis:
    own = _of_clients(case)
    found = judge(case.reads, own)
    if not own and found.bottleneck not in ("straggler", "storage_outage", "storage_slowdown"):
        found = (not case.reads.shortage and _slow_rank(case)) or found
    if not own and case.unread_s > case.allowed_s:
        also = _in_the_loop(case)
        if found.bottleneck == "unknown":
            found = replace(also, evidence=(*also.evidence, *found.evidence))
        elif also.bottleneck not in (found.bottleneck, *found.also):
            found = together(found, also)
    if case.saves and case.spent.paused_s > case.allowed_s and not incident_cause(case.reads):
        saves = _saves(case, case.saves)
        return (
            together(saves, found) if case.spent.paused_s > case.data_s else together(found, saves)
        )
    return found


def _healthy(case: TrainingCase) -> Diagnosis:
    accelerators = counted(case.reads.ranks, "accelerator")
    if case.evidence.latency is None:
        summary = f"With nothing to read, these clients kept {accelerators} busy."
        return Diagnosis("none", (), summary, "Run on real storage with --data-dir.")
    if (cached := case.evidence.cached_percent or 0) > 100 * MAX_CACHED_SHARE:
        summary = (
            f"The run meets the bar, but the clients' memory served {cached:.0f}% of the bytes."
        )
        step = "Keep the dataset on a real device."
        if not case.workload.reader.evict:
            step = "Keep it out of the page cache, with --params reader.evict=true."
        return Diagnosis("none", (), summary, step)
    summary, step = (
        f"The storage kept {accelerators} busy",
        "`raydlio find-max` finds how many it can feed.",
    )
    if outages := case.reads.incidents.outages:
        summary += f" for enough of the time, in spite of {counted(len(outages), 'outage')}"
        step = of_outages(outages).next_step
    return Diagnosis("none", (), f"{summary}.", step)


def _saves(case: TrainingCase, saves: TrainingCheckpointFigures) -> Diagnosis:
    spent, size_bytes = case.spent, sum(save.bytes for save in saves.saves)
    rate = format_rate(size_bytes / (sum(save.duration_s for save in saves.saves) or 1))
    fact = (
        f"{counted(len(saves.saves), 'checkpoint')} of {format_bytes(saves.bytes)} went at {rate}."
    )
    summary = (
        f"Saving checkpoints is the limit: training stood still for "
        f"{format_seconds(spent.paused_s)}, {spent.paused_s / spent.elapsed_s:.0%} of the time."
    )
    step = "Save less often. `raydlio checkpoint` finds what limits a save."
    if saves.background or len(saves.saves) < 2:
        return Diagnosis("checkpoints", (fact,), summary, step)
    advice = Advice.params({"checkpoint.background": "true"})
    step = f"Train while saving, with {advice.flags}. Or s{step[1:]}"
    return Diagnosis("checkpoints", (fact,), summary, step, settings=dict(advice.settings))


def _first_batch(case: TrainingCase) -> Diagnosis:
    spent, epochs = case.spent, len(case.train.epochs)
    summary = (
        f"An epoch of {format_seconds(spent.elapsed_s / epochs)} is too short to make up for the "
        f"{format_seconds(spent.first_batches_s / epochs)} that its first batch takes. The later "
        "batches came in time."
    )
    step = "Run longer epochs: give each accelerator more files, and leave out any --steps."
    return Diagnosis("first_batch", (), summary, step)


def _of_clients(case: TrainingCase) -> Diagnosis | None:
    """A cause on the clients that cost more than the storage can have."""
    if case.unread_s > case.data_s:
        return _in_the_loop(case)
    reader, busy_percent = case.workload.reader, max(case.spent.busy_percent, 1e-9)
    step_s = case.workload.train.computation_time.mean_s
    work_s = reader.preprocess_time.mean_s * reader.batch_size
    if (each_s := work_s / max(reader.read_threads, 1)) >= 0.5 * step_s * 100 / busy_percent:
        fact = (
            f"Preprocessing a batch takes {format_seconds(each_s)} of every reader, and a step "
            f"has {format_seconds(step_s)}."
        )
        threads = max(2 * reader.read_threads, int(1.5 * work_s / step_s) + 1)
        advice = Advice.params({"reader.read_threads": threads})
        step = f"Preprocess on more workers, with {advice.flags}."
        return replace(client_cpu(fact, (), step), settings=dict(advice.settings))
    halfway = min(case.train.au_bar_percent, (100 + busy_percent) / 2)
    if case.calibration and case.calibration.au_percent < halfway:
        fact = "Perfect storage would not win back half of the idle time."
        return client_cpu(fact, case.reads.cpu)
    return None


def _in_the_loop(case: TrainingCase) -> Diagnosis:
    """The ranks had their data, and slept too long or waited at the barrier."""
    loss, time, cpu = case.evidence.loss, case.workload.train.computation_time, case.reads.cpu
    if case.spent.overslept_s > case.unread_s / 2:
        fact = f"Sleeps ran {case.evidence.oversleep_percent:.1f}% over the compute time."
        return client_cpu(fact, cpu)
    if loss.uneven_compute_percent > loss.barrier_percent and not time.is_constant:
        return Diagnosis(
            "barrier",
            (f"Unequal compute times cost {loss.uneven_compute_percent:.1f} points of AU.",),
            "The compute time varies, so each step waits at the barrier for its slowest rank.",
            "Give train.computation_time less spread. No storage can raise this AU.",
        )
    queued_percent = 100 * max(host.cpu.loop_queued_cores or 0.0 for host in case.hosts)
    # One rank's wait for a CPU idles all the others, so a fraction of the loss explains it.
    if queued_percent >= (loss.barrier_percent + loss.uneven_compute_percent) / 4:
        fact = f"Step loops spent up to {queued_percent:.0f}% of their time waiting for a CPU."
        return client_cpu(fact, cpu)
    if loss.uneven_compute_percent > loss.barrier_percent:
        fact = f"Ranks that woke late cost {loss.uneven_compute_percent:.1f} points of AU."
        return client_cpu(fact, cpu)
    barrier_s = time.mean_s * loss.barrier_percent / max(case.train.au_percent or 0, 1e-9)
    return Diagnosis(
        "barrier",
        (f"The barrier took {format_seconds(barrier_s)} a step, even for the last to reach it.",),
        f"The barrier is too slow for steps of {format_seconds(time.mean_s)}.",
        "Put the barrier on a faster or quieter network with --interface, or use fewer hosts.",
    )


def _slow_rank(case: TrainingCase) -> Diagnosis | None:
    slow = case.evidence.slow_rank
    if not slow or slow.held_up_percent < HELD_UP_PERCENT:
        return None
    who = f"rank {slow.rank} on {slow.host}"
    if slow.slow_ranks > 1:
        who += f" and {counted(slow.slow_ranks - 1, 'other rank')}"
    facts = (
        f"A typical read took {format_seconds(slow.typical_s)} on rank {slow.rank}, and "
        f"{format_seconds(slow.median_rank_s)} on the median rank.",
        f"{slow.held_up_percent:.0f}% of the idle time was spent waiting for {who}.",
    )
    step = "Check where that rank's files lie, and its own path to the storage."
    if len(case.evidence.endpoints) > 1:
        step = f"Check that rank's endpoint, {slow.endpoint}, or run without it."
    summary = f"Slow reads of {who} kept the other ranks waiting."
    return Diagnosis("straggler", facts, summary, step, slow.host)


def _background(case: TrainingCase) -> list[str]:
    evidence, spent = case.evidence, case.spent
    shares = {
        "compute": spent.compute_s,
        "waiting for data": case.data_s,
        "the barrier and late wake-ups": min(case.unread_s, spent.lost_s - spent.paused_s),
    } | ({"checkpoints": spent.paused_s} if spent.paused_s else {})
    *first, last = (
        f"{100 * max(0, s) / spent.elapsed_s:.1f}% {name}" for name, s in shares.items()
    )
    facts = [f"The time was {', '.join(first)} and {last}."]
    if latency := evidence.latency:
        facts.append(
            f"A read of {format_bytes(evidence.mean_request_bytes or 0)} took "
            f"{format_seconds(latency.p50_s)} at the median and {format_seconds(latency.p99_s)} "
            f"at p99, with {three_digits(evidence.mean_reads_in_flight)} in flight on each rank."
        )
    if (evidence.open_percent or 0) >= 100 * MOSTLY_OPENING and not case.reads.incidents.outages:
        facts.append(f"Opening files took {evidence.open_percent:.0f}% of the reads' time.")
    if operations := evidence.operations:
        facts.append(f"The storage served {three_digits(operations.per_s)} operations a second.")
    if case.calibration:
        facts.append(f"On null:// these clients reach {case.calibration.au_percent:.1f}% AU.")
    return facts
