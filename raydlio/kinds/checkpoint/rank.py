"""The ranks' side of checkpointing: the timed save and the timed load.

`folder_tasks` has the untimed work that comes before them.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

from raydlio.errors import DatasetError, NotFoundError
from raydlio.kinds.checkpoint.content import CheckpointContent
from raydlio.kinds.checkpoint.folder_tasks import storage_of
from raydlio.kinds.checkpoint.plan import Layout
from raydlio.kinds.checkpoint.recipe import Marker
from raydlio.kinds.checkpoint.saver import FinishedSaves as FinishedSaves
from raydlio.kinds.checkpoint.saver import Saver
from raydlio.metrics.reads import ReadCounters, ReadLog
from raydlio.metrics.transfers import Operation, RankTransfer
from raydlio.rank.bulk_reading import timed_load
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane

_SAVE_AGAIN = "The storage, or another program, changed the checkpoint. Save it again."


def set_up_saves(
    context: RankContext, layout: Layout, marker: Marker, writes_markers: bool
) -> None:
    context.state[Saver] = Saver(context, storage_of(context), layout, marker, writes_markers)


def save(context: RankContext, number: int, after_s: float) -> FinishedSaves:
    """One checkpoint of a run without training."""
    saver: Saver = context.state[Saver]
    _begin(context, "checkpoint save", number, [saver.lane], after_s)
    saver.lane.reset()
    _save_and_wait(context, 1, number)
    return saver.take_finished()


def _save_and_wait(context: RankContext, epoch: int, step: int) -> None:
    saver: Saver = context.state[Saver]
    files = saver.files(epoch, step)
    saver.require_absent(files)

    context.meet()
    began = perf_counter()
    saver.start(partial(saver.write, epoch, step, files))
    saver.wait()
    context.meet()
    name = saver.record_last(duration_s=perf_counter() - began)

    saver.write_marker(name)
    context.meet()  # Or waiting for the marker would count against the next step.


def _save_in_background(context: RankContext, epoch: int, step: int) -> None:
    """Returns at once, unless a rank is still busy with the previous checkpoint."""
    saver: Saver = context.state[Saver]
    saver.wait()
    context.meet()
    previous, files = saver.record_last(), saver.files(epoch, step)

    def work() -> None:
        saver.write_marker(previous)
        saver.require_absent(files)
        saver.write(epoch, step, files)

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
    saver.write_marker(saver.record_last())
    return saver.take_finished(pause_s=perf_counter() - began)


@dataclass(frozen=True, kw_only=True)
class Load:
    """One load, as the driver sends it to every rank."""

    number: int
    name: str
    seed: str | None
    """None for a checkpoint that raydlio did not save, whose content cannot be checked."""
    threads: int
    request_bytes: int
    """A multiple of the alignment that O_DIRECT needs."""
    evict: bool
    after_s: float


def load(context: RankContext, order: Load, sizes: Mapping[str, int]) -> RankTransfer:
    """Read these files, whose sizes are given by key, in parallel ranges. Checks every byte."""
    storage = storage_of(context)
    lanes = [Lane(order.request_bytes) for _ in range(order.threads)]
    checking_s = dict.fromkeys(lanes, 0.0)
    log: ReadLog = context.state.setdefault(ReadLog, ReadLog(0, (0,)))
    for lane in lanes:
        lane.reset(log.append)

    def read(part: tuple[CheckpointContent, int, int], lane: Lane) -> None:
        content, offset, stop = part
        lane.opened_at = perf_counter()
        with storage.open(content.key, lane) as source:
            for view in source.chunks(offset, stop):
                if order.seed is not None:
                    asked = perf_counter()
                    if (at := content.first_damage(offset, view)) is not None:
                        raise source.damaged(f"the bytes at offset {at:,} are not those saved")
                    checking_s[lane] += perf_counter() - asked
                offset += len(view)

    _begin(context, "checkpoint load", order.number, lanes, order.after_s)
    try:
        for key in sizes if order.evict else ():
            storage.evict(key, lanes[0])
        read_all = partial(for_each, _ranges(order, sizes), read, context.activity)
        record = timed_load(context, storage, order.name, read_all)
    except (DatasetError, NotFoundError) as error:
        raise DatasetError(error.message, _SAVE_AGAIN) from None
    log.fold()
    return replace(record, client_s=sum(checking_s.values()) / order.threads)


def requests_of(context: RankContext, operation: Operation) -> ReadCounters:
    """Over all saves, or all loads."""
    log: ReadLog = (
        context.state[Saver].files_written if operation == "save" else context.state[ReadLog]
    )
    return log.counters(0.0)


def _ranges(order: Load, sizes: Mapping[str, int]) -> Iterator[tuple[CheckpointContent, int, int]]:
    """Each thread takes one contiguous share of each file, as in DLIO."""
    for key, size in sizes.items():
        content = CheckpointContent(order.seed or "", key, size)
        share = -(-size // (order.threads * order.request_bytes)) * order.request_bytes
        for start in range(0, size, share):
            yield content, start, min(size, start + share)


def _begin(
    context: RankContext, phase: str, number: int, lanes: list[Lane], after_s: float
) -> None:
    """Tell the watchdog of the phase, and sleep for the time between two checkpoints."""
    context.activity.begin(phase, 0, lanes, storage_of(context).root)
    context.activity.step = number
    context.activity.plan_sleep(after_s)
    time.sleep(after_s)
