"""Saving one rank's part of each checkpoint, while training waits or beside it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import perf_counter

from raydlio.dataset.writer import watched
from raydlio.errors import StorageError
from raydlio.kinds.checkpoint.content import CheckpointContent, blocks
from raydlio.kinds.checkpoint.figures import Overlap
from raydlio.kinds.checkpoint.folder_tasks import FLUSH_PATIENCE, storage_of
from raydlio.kinds.checkpoint.marker import NAME, Marker
from raydlio.kinds.checkpoint.plan import Layout, checkpoint_name
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank import limits
from raydlio.rank.context import RankContext
from raydlio.storage.base import Chunk, Lane
from raydlio.units import MIB

_MAX_GENERATORS = 4
_SLOWEST_FLUSH_BYTES_PER_S = 10 * MIB
_WAKE_S = 0.5
_AFTER_EVERY_STEP = 2**31


@dataclass(frozen=True, kw_only=True)
class FinishedSaves:
    """What a rank hands over of the checkpoints that all ranks have finished since it last did."""

    records: list[RankTransfer]
    overlaps: list[Overlap]
    pause_s: float = 0.0
    """How long the task that returns this took."""


class Saver:
    def __init__(self, context: RankContext, layout: Layout, marker: Marker, marks: bool) -> None:
        """`marks` says whether this is a rank that writes the markers."""
        self._context, self._marker, self._marks = context, marker, marks
        self._storage = storage_of(context)
        self._files = layout.files(context.rank)
        cores = limits.cores_per_rank(context.local_ranks)
        self._generators = min(_MAX_GENERATORS, max(1, cores - 1))  # One core is the writer's.
        self.lane = Lane(0)
        self.epochs_trained = 0
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._written: tuple[RankTransfer, Overlap] | None = None
        self._saved = FinishedSaves(records=[], overlaps=[])

    def save(self, epoch: int, step: int) -> None:
        """Return once every rank has finished."""
        contents = self._contents(epoch, step)
        self._require_absent(contents)
        self._context.meet()
        began = perf_counter()
        self._start(epoch, step, contents)
        self._wait()
        self._context.meet()
        self._mark(self._count(duration_s=perf_counter() - began))
        self._context.meet()  # Or waiting for the marker would count against the next step.

    def save_in_background(self, epoch: int, step: int) -> None:
        """Return at once, unless a rank is still busy with the checkpoint before."""
        self._wait()
        self._context.meet()
        self._start(epoch, step, self._contents(epoch, step), True, self._count())

    def finish(self) -> None:
        """Return once every rank has finished its background save."""
        self._wait()
        self._context.meet()
        self._mark(self._count())

    def hand_over(self, pause_s: float = 0.0) -> FinishedSaves:
        self._raise_error()
        saved, self._saved = self._saved, FinishedSaves(records=[], overlaps=[])
        return replace(saved, pause_s=pause_s)

    def _contents(self, epoch: int, step: int) -> list[CheckpointContent]:
        name, seed = checkpoint_name(epoch, step), self._marker.seed
        return [
            CheckpointContent(seed, f"{name}/{file.name}", file.size_bytes) for file in self._files
        ]

    def _require_absent(self, contents: list[CheckpointContent]) -> None:
        """The folder was cleared before the run, which may be hours ago."""
        for content in contents:
            with self._busy(content.key):
                exists = self._storage.exists(content.key)
            self._refuse_if(exists, content.key)

    def _refuse_if(self, exists: bool, key: str) -> None:
        if exists:
            raise StorageError(
                f"{self._storage.uri(key)} has appeared since this run began",
                "Another program writes there. Move that file away, or use another folder.",
            )

    def _start(
        self,
        epoch: int,
        step: int,
        contents: list[CheckpointContent],
        check: bool = False,
        done: str = "",
    ) -> None:
        def work() -> None:
            try:
                self._mark(done)
                if check:
                    self._require_absent(contents)
                record = self._write(checkpoint_name(epoch, step), contents)
                self._written = record, Overlap((epoch, step), max((epoch, step), self._position()))
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=work, name="checkpoint", daemon=True)
        self._thread.start()

    def _wait(self) -> None:
        activity = self._context.activity
        activity.state = "saving a checkpoint"
        while self._thread and self._thread.is_alive():
            # An operation under way has a deadline of its own, which the lane gives the watchdog.
            if self.lane.busy_since:
                activity.rest(2 * _WAKE_S)
            self._thread.join(_WAKE_S)
        self._raise_error()

    def _raise_error(self) -> None:
        if self._error:
            self.lane.busy_since = perf_counter()  # So that the report names the lane's file.
            raise self._error

    def _write(self, name: str, contents: list[CheckpointContent]) -> RankTransfer:
        started_unix_s, began, retries = time.time(), perf_counter(), self._storage.retries
        client_s, cpu_before_s = 0.0, time.process_time()

        def chunks(size_bytes: int) -> Iterator[Chunk]:
            nonlocal client_s
            while size_bytes:
                asked = perf_counter()
                block = next(stream)
                client_s += perf_counter() - asked
                size_bytes -= len(block)
                yield block

        def patiently(content: CheckpointContent) -> Iterator[Chunk]:
            yield from watched(chunks(size_bytes := content.size_bytes), self.lane)
            if not self._storage.writes_in_place:  # It is about to take its name.
                self._refuse_if(self._storage.size(content.key) is not None, content.key)
            # An fsync, or the end of an upload, shows no progress: start its clock late.
            longest_s = FLUSH_PATIENCE * self._context.stall_timeout_s
            self.lane.busy_since += min(longest_s, size_bytes / _SLOWEST_FLUSH_BYTES_PER_S)

        with contextlib.closing(blocks(contents, self._generators)) as stream:
            for content in contents:
                with self._busy(content.key):
                    sync = self._marker.fsync
                    self._storage.write(content.key, patiently(content), sync=sync)
        own_s = perf_counter() - began
        return RankTransfer(
            rank=self._context.rank,
            operation="save",
            name=name,
            started_unix_s=started_unix_s,
            own_s=own_s,
            duration_s=own_s,
            bytes=sum(content.size_bytes for content in contents),
            retries=self._storage.retries - retries,
            client_s=client_s,
            cpu_s=time.process_time() - cpu_before_s,
        )

    def _count(self, duration_s: float | None = None) -> str:
        """Record the last save, which every rank has now finished, and return its name."""
        if not self._written:
            return ""
        (record, overlap), self._written = self._written, None
        self._saved.records.append(replace(record, duration_s=duration_s or record.own_s))
        self._saved.overlaps.append(overlap)
        return record.name

    def _mark(self, name: str) -> None:
        if name and self._marks:
            with self._busy(name):
                self._refuse_if(self._storage.exists(key := f"{name}/{NAME}"), key)
                self._marker.save(self._storage, name)

    def _position(self) -> tuple[int, int]:
        """The last training step that has begun."""
        activity = self._context.activity
        if activity.phase == "train":
            return activity.epoch, activity.step
        return self.epochs_trained, _AFTER_EVERY_STEP

    @contextlib.contextmanager
    def _busy(self, key: str) -> Iterator[None]:
        self.lane.key, self.lane.busy_since = key, perf_counter()
        try:
            yield
        finally:
            self.lane.busy_since = 0.0


def set_up(context: RankContext, layout: Layout, marker: Marker, marks: bool) -> None:
    context.state[Saver] = Saver(context, layout, marker, marks)


def save(context: RankContext, number: int, after_s: float) -> FinishedSaves:
    """One checkpoint of a run without training."""
    saver: Saver = context.state[Saver]
    saver.lane.reset()
    context.activity.begin("checkpoint save", 0, [saver.lane], storage_of(context).root)
    context.activity.step = number
    context.activity.plan_sleep(after_s)
    time.sleep(after_s)
    saver.save(1, number)
    return saver.hand_over()


def join_training(context: RankContext, background: bool) -> None:
    saver: Saver = context.state[Saver]
    context.activity.side_lanes = [(storage_of(context).root, saver.lane)]
    context.save_checkpoint = saver.save_in_background if background else saver.save


def after_epoch(context: RankContext, epoch: int, step: int | None) -> FinishedSaves:
    """Save, if a step is given to name the checkpoint by, and hand over the records."""
    saver: Saver = context.state[Saver]
    saver.epochs_trained = epoch
    if step is None:
        return saver.hand_over()
    began = perf_counter()
    context.save_checkpoint(epoch, step)
    return saver.hand_over(perf_counter() - began)


def finish(context: RankContext) -> FinishedSaves:
    saver: Saver = context.state[Saver]
    began = perf_counter()
    saver.finish()
    return saver.hand_over(perf_counter() - began)
