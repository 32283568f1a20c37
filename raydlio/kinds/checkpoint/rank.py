"""The ranks' side of the timed saves, alone or during training.

`loader` has the timed load, and `folder_tasks` the untimed work that comes before both.
"""

from __future__ import annotations

from functools import partial
from time import perf_counter

from raydlio.kinds.checkpoint.folder_tasks import begin_after_sleep, storage_of
from raydlio.kinds.checkpoint.layout import checkpoint_name
from raydlio.kinds.checkpoint.recipe import Marker
from raydlio.kinds.checkpoint.saver import FinishedSaves as FinishedSaves
from raydlio.kinds.checkpoint.saver import Saver, Share
from raydlio.metrics.reads import ReadCounters, ReadLog
from raydlio.metrics.transfers import Operation
from raydlio.rank.context import RankContext


def set_up_saves(context: RankContext, marker: Marker, share: Share) -> None:
    context.state[Saver] = Saver(context, storage_of(context), marker, share)


def save(context: RankContext, number: int, after_s: float, background: bool) -> FinishedSaves:
    """One checkpoint of a run without training. The pause is that of a background save's copy."""
    saver: Saver = context.state[Saver]
    begin_after_sleep(context, "checkpoint save", number, [saver.lane], after_s)
    saver.lane.reset()
    pause_s = 0.0
    if background:
        context.meet()
        began = perf_counter()
        saver.copy_off_accelerator()
        pause_s = perf_counter() - began
    _save_and_wait(context, 1, number)
    return saver.take_finished(pause_s)


def _save_and_wait(context: RankContext, epoch: int, step: int) -> None:
    saver: Saver = context.state[Saver]
    name = checkpoint_name(epoch, step)
    saver.require_absent(name)
    stages = [partial(saver.write, epoch, step)]
    if saver.is_dcp:  # Its ranks exchange their plans, and then what they have written.
        stages = [partial(saver.prepare, name), *stages, partial(saver.write_indexes, name)]

    context.meet()
    began = perf_counter()
    for stage in stages:
        saver.start(stage)
        saver.wait()
        context.meet()
    saver.record_last(duration_s=perf_counter() - began)

    saver.write_marker(name)
    context.meet()  # Or waiting for the marker would count against the next step.


def _save_in_background(context: RankContext, epoch: int, step: int) -> None:
    """Returns after the copy, which first waits for any rank that is busy with the previous one.

    Only here do the ranks learn that all have saved that one, so its index is written now.
    """
    saver: Saver = context.state[Saver]
    saver.wait()
    context.meet()
    previous, name = saver.record_last(), checkpoint_name(epoch, step)
    saver.copy_off_accelerator()

    def work() -> None:
        saver.conclude(previous)
        saver.require_absent(name)
        saver.prepare(name)
        saver.write(epoch, step)

    saver.start(work)


def join_training(context: RankContext, background: bool) -> None:
    """Give the step loop its way to save."""
    saver: Saver = context.state[Saver]
    context.activity.side_lanes = [(storage_of(context).root, saver.lane)]
    save_checkpoint = _save_in_background if background else _save_and_wait
    context.save_checkpoint = partial(save_checkpoint, context)


def after_epoch(context: RankContext, epoch: int, step: int | None) -> FinishedSaves:
    """Save, if a step is given to name the checkpoint by, and return the saves so far."""
    saver: Saver = context.state[Saver]
    saver.epochs_trained = epoch
    if step is None:
        return saver.take_finished()
    began = perf_counter()
    context.save_checkpoint(epoch, step)
    return saver.take_finished(pause_s=perf_counter() - began)


def finish(context: RankContext) -> FinishedSaves:
    """Returns once every rank has finished its last background save."""
    saver: Saver = context.state[Saver]
    began = perf_counter()
    saver.wait()
    context.meet()
    saver.conclude(saver.record_last())
    return saver.take_finished(pause_s=perf_counter() - began)


def requests_of(context: RankContext, operation: Operation) -> ReadCounters:
    """Over all saves, or all loads."""
    log: ReadLog = (
        context.state[Saver].files_written if operation == "save" else context.state[ReadLog]
    )
    return log.counters(0.0)
