"""MLPerf Storage's parameter and size rules for checkpointing."""

from __future__ import annotations

from collections.abc import Iterator

from raydlio.config.workload import Workload
from raydlio.results.rules import (
    CLOSED_PLACES,
    RuleFinding,
    RulesVerdict,
    changed_keys,
    of_any_run,
    preset_of,
    verdict_of,
)

_JUDGED_BY_VALUE = {
    "checkpoint.mode",
    "checkpoint.num_checkpoints_write",
    "checkpoint.num_checkpoints_read",
    "model.parallelism.data",
}
_SUBSET_RANKS = 8
_CHECKPOINTS = 10


def judge_checkpoint(
    workload: Workload, ranks: int, *, location: str, completed: bool, restores_as_dlio: bool = True
) -> RulesVerdict:
    found = list(of_any_run(workload, location, completed))
    preset = preset_of(workload)
    if preset and preset.workflow.train:
        found.append(("INVALID", f"{preset.preset_name} is not a checkpointing model"))
    elif preset:
        found.append(_processes(workload, preset, ranks))
        found += changed_keys(workload, preset, CLOSED_PLACES, set(), skipped=_JUDGED_BY_VALUE)
        found += checkpoint_counts(workload)
        if not restores_as_dlio:
            found.append(("INVALID", "the ranks do not each load what they saved"))
    return verdict_of(found)


def _processes(workload: Workload, preset: Workload, ranks: int) -> RuleFinding:
    shape, copies = preset.model.parallelism, workload.model.parallelism.data
    one_copy = shape.tensor * shape.pipeline
    full = one_copy * shape.data
    multiple = max(one_copy, _SUBSET_RANKS)
    processes = f"{ranks:,} process{'' if ranks == 1 else 'es'}"
    if copies not in (shape.data, -1) and copies * one_copy != ranks:
        return "INVALID", f"model.parallelism.data={copies} is not an allowed override"
    if ranks == full:
        return "CLOSED", f"{processes} make the full job"
    if ranks == _SUBSET_RANKS and copies == shape.data:
        return "CLOSED", f"{processes} make a subset run, which later v3 rules allow only for 8b"
    allowed = f"CLOSED takes {' or '.join(map(str, sorted({_SUBSET_RANKS, full})))}"
    if ranks % multiple == 0:
        return "OPEN", f"the run has {processes}, and {allowed}"
    return "INVALID", f"the run has {processes}; {allowed}, and OPEN a multiple of {multiple}"


def checkpoint_counts(workload: Workload) -> Iterator[RuleFinding]:
    """Saving and loading may be two runs, so that caches can be cleared in between."""
    checkpoint = workload.checkpoint
    counts = {"write": checkpoint.num_checkpoints_write, "read": checkpoint.num_checkpoints_read}
    for name, count in counts.items():
        if count > 0 and count != _CHECKPOINTS:
            key = f"checkpoint.num_checkpoints_{name}"
            yield "OPEN", f"{key} is {count}, and CLOSED takes {_CHECKPOINTS} or 0"
