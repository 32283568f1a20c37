"""What saved checkpoints say about those of a larger job."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from raydlio.config.host_plan import HostPlan
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.kinds.checkpoint.choice import layout_of
from raydlio.kinds.checkpoint.figures import TrainingCheckpointFigures
from raydlio.kinds.checkpoint.plan import CheckpointPlan, plan_checkpoint
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.checkpoint.view import RESTART, STALL
from raydlio.results.base import Outcome
from raydlio.results.figures import LOAD_RATE, SAVE_RATE, Quantity
from raydlio.results.sizing import Checkpoints, Span, workload_of
from raydlio.results.summary import Summary
from raydlio.units import counted

_MOST_LAID_OUT = 1024
"""Beyond so many ranks, each further one is taken to read what the last ones did."""
_IN_THE_BACKGROUND = "It saves in the background, so training stands still for only a part of that."


def sizing(summary: Summary, found: Sequence[Outcome], accelerators: int) -> Iterator[Checkpoints]:
    workload = workload_of(summary)
    plans = (each.plan for each in found if isinstance(each, CheckpointResult))
    plan = next(plans, None) or _plan_again(summary, workload)
    read_bytes, in_background = plan.restore_bytes or plan.checkpoint_bytes, plan.copy_bytes
    save = _rate(summary, SAVE_RATE, None if in_background else STALL, plan.checkpoint_bytes, plan)
    load = _rate(summary, LOAD_RATE, RESTART, read_bytes, plan)
    grown = plan.full_ranks / plan.ranks / plan.scale
    sizes, notes = _sizes(
        workload, accelerators, plan.checkpoint_bytes * grown, read_bytes * grown, plan.like
    )
    is_same = accelerators == plan.ranks == plan.full_ranks and plan.scale == 1
    subjects = (score.subject.partition(", ")[0] for score in summary.scores if score.subject)
    yield Checkpoints(
        model=next(subjects, workload.model.name),
        save_bytes=sizes[0],
        restore_bytes=sizes[1],
        save_bytes_per_s=save,
        load_bytes_per_s=load,
        is_as_measured=is_same and sizes[1] == read_bytes,
        notes=(*notes, *[_IN_THE_BACKGROUND] * bool(in_background)),
    )


def of_training(
    summary: Summary, saves: TrainingCheckpointFigures, accelerators: int
) -> Iterator[Checkpoints]:
    """Of the checkpoints that a training run saved. Nothing tells what limited them."""
    if not (score := summary.score(SAVE_RATE.key)):
        return
    workload, size_bytes = workload_of(summary), saves.bytes / saves.scale
    sizes, notes = _sizes(workload, accelerators, size_bytes, size_bytes)
    yield Checkpoints(
        model=workload.model.name,
        save_bytes=sizes[0],
        restore_bytes=sizes[1],
        save_bytes_per_s=Span.of(score)._replace(high=None),
        load_bytes_per_s=None,
        is_as_measured=accelerators == summary.ranks and saves.scale == 1,
        notes=(*notes, *[_IN_THE_BACKGROUND] * saves.background),
    )


def _plan_again(summary: Summary, workload: Workload) -> CheckpointPlan:
    if summary.settings.get("like"):
        raise UsageError("the folders of its runs are missing")
    return plan_checkpoint(workload, [HostPlan("", summary.ranks or 1)])


def _rate(
    summary: Summary, rate: Quantity, time: Quantity | None, moved_bytes: int, plan: CheckpointPlan
) -> Span | None:
    """From the time where there is one, so that the two pages show the same time."""
    if (score := time and summary.score(time.key)) and score.mean:
        found = Span.of(score).dividing(moved_bytes / (plan.scale if score.projected else 1))
    elif (score := summary.score(rate.key)) and score.mean:
        found = Span.of(score)
    else:
        return None
    is_limit = summary.diagnosis and summary.diagnosis.bottleneck == "storage_bandwidth"
    return found if is_limit else found._replace(high=None)


def _sizes(
    workload: Workload, ranks: int, saved_bytes: float, read_bytes: float, like: str | None = None
) -> tuple[tuple[int, int], list[str]]:
    """What so many ranks save and restore, and notes. The given bytes are those of the measured
    job at its full size, which stand in where the model cannot be laid out again."""
    split = workload.model.parallelism
    copy = split.tensor * split.pipeline
    job = max(-(-ranks // copy) * copy, copy)
    notes = []
    if job != ranks:
        notes.append(f"This is for {counted(job, 'rank')}: a copy of the model takes {copy:,}.")
    if like:
        notes.append("These are the sizes of the measured job, since --like gives no others.")
        return (round(saved_bytes), round(read_bytes)), notes

    def laid_out(count: int) -> tuple[int, int]:
        changes = {"checkpoint.scale": 1, "checkpoint.mode": "default"}
        whole = workload.override(changes | {"model.parallelism.data": count // copy})
        layout = layout_of(whole, count, rereads=True)
        return layout.totals().size_bytes, layout.restore_bytes(count)

    group = copy * max(1, workload.checkpoint.shard_group)
    most = max(_MOST_LAID_OUT // (2 * group), 1) * 2 * group
    try:
        if job <= most:
            return laid_out(job), notes
        half, last = laid_out(most // 2), laid_out(most)
    except UsageError as error:
        notes.append(f"These are the sizes of the measured job, since {error.message}.")
        return (round(saved_bytes), round(read_bytes)), notes
    saved, read = (
        b + max(0, b - a) * (job - most) // (most // 2) for a, b in zip(half, last, strict=True)
    )
    return (saved, read), notes
