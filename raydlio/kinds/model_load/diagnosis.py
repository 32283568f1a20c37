"""What set the pace of a load. The shared judge says it, from the depth that the storage saw."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from raydlio.analysis.case import Advice, Case, Depth
from raydlio.analysis.judge import judge
from raydlio.analysis.probing import own_point
from raydlio.config.value_types import LARGEST
from raydlio.kinds.model_load.plan import ModelLoadPlan
from raydlio.kinds.model_load.rounds import TimedRound
from raydlio.kinds.model_load.strategies import BUFFERED_READ_BYTES, CACHED
from raydlio.metrics.probe import Probe
from raydlio.results.base import Diagnosis
from raydlio.runner.transfers import deeper_by, transfer_case
from raydlio.units import KIB, MIB

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_PROBE_BUFFERS_BYTES = 512 * MIB
_USUAL_READ_AHEAD_BYTES = 128 * KIB
_MUCH_OPENING = 0.2  # Of the time.
_OF_METADATA = "Check the storage's metadata service and its load, or use fewer and larger files."


def case_of(group: RankGroup, timed: TimedRound, probe: Probe | None) -> Case:
    plan, depth = timed.plan, _depth(timed.plan)
    is_cached = plan.strategy in CACHED
    best = None if plan.tries else Advice("--strategy best", {"strategy": "best"})
    advice = (lambda _: best) if is_cached else partial(Advice.flag, "concurrency")
    deeper = deeper_by(depth, advice, _PROBE_BUFFERS_BYTES)
    reads = [each.reads for each in timed.loads]
    case = transfer_case(group, timed.parts, reads, depth, deeper, probe)
    return replace(case, lookup_share=timed.opening_share, requests_are_alike=not is_cached)


def diagnose(case: Case, plan: ModelLoadPlan) -> Diagnosis:
    """A loader that maps or reads one file after another has no setting that hides slow opens."""
    found = judge(case)
    if plan.strategy not in CACHED:
        return found
    if found.bottleneck == "storage_metadata":
        return replace(found, next_step=_OF_METADATA, settings={})
    if found.bottleneck != "storage_latency" or not case.probe:
        return found
    # The probe opens a file for every few reads. So slow opens hold it far below the load's rate,
    # and look like latency.
    probe_was_slower = 2 * own_point(case, case.probe).bytes_per_s < case.bytes_per_s
    if not (probe_was_slower and case.lookup_share >= _MUCH_OPENING):
        return found
    fact = f"Looking files up and opening them took {case.lookup_share:.0%} of the time."
    summary = "The storage is slow to look files up and open them."
    return Diagnosis("storage_metadata", (fact,), summary, _OF_METADATA)


def _depth(plan: ModelLoadPlan) -> Depth:
    if plan.strategy == "mmap":  # The kernel reads two windows ahead, which PyTorch has it double.
        return Depth(2, 2 * (plan.read_ahead_bytes or _USUAL_READ_AHEAD_BYTES))
    if plan.strategy == "prefetch":
        files_a_rank = -(-(plan.files or 1) // plan.tensor_parallel)
        return Depth(min(plan.concurrency, files_a_rank), BUFFERED_READ_BYTES)
    requests = -(-(plan.model_bytes or LARGEST) // plan.request_bytes)  # A small model has few.
    return Depth(min(plan.concurrency, requests), plan.request_bytes)
