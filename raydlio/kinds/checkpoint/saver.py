"""Writes one rank's files of a checkpoint, on a thread that the watchdog can follow."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

from raydlio.dataset.writer import watched
from raydlio.errors import StorageError
from raydlio.kinds.checkpoint.content import CheckpointContent, blocks
from raydlio.kinds.checkpoint.figures import Overlap
from raydlio.kinds.checkpoint.plan import Layout, checkpoint_name
from raydlio.kinds.checkpoint.recipe import MARKER_NAME, Marker
from raydlio.metrics.reads import ReadLog
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank import limits
from raydlio.rank.context import RankContext
from raydlio.rank.storage import FLUSH_PATIENCE
from raydlio.storage.base import Chunk, Lane, Storage
from raydlio.units import MIB
from raydlio.workspace.proof import MOVE_AWAY, checked_last

_MAX_GENERATORS = 4
_SLOWEST_FLUSH_BYTES_PER_S = 10 * MIB
_WAKE_S = 0.5
_AFTER_EVERY_STEP = 2**31


@dataclass(frozen=True, kw_only=True)
class FinishedSaves:
    """One rank's records of the checkpoints that all ranks have finished since the last task."""

    records: list[RankTransfer]
    overlaps: list[Overlap]
    pause_s: float = 0.0
    """How long the task that returns this took."""


class Saver:
    def __init__(
        self,
        context: RankContext,
        storage: Storage,
        layout: Layout,
        marker: Marker,
        writes_markers: bool,
    ) -> None:
        self._context, self._storage = context, storage
        self._marker, self._writes_markers = marker, writes_markers
        self._files = layout.files(context.rank)
        cores = limits.cores_per_rank(context.local_ranks)
        self._generators = min(_MAX_GENERATORS, max(1, cores - 1))  # One core is the writer's.
        self.lane = Lane(0)
        self.files_written = ReadLog(0, (0,))
        """Each file counts as one request, since buffers take its chunks at once."""
        self.epochs_trained = 0
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._written: tuple[RankTransfer, Overlap] | None = None
        self._finished = FinishedSaves(records=[], overlaps=[])

    def files(self, epoch: int, step: int) -> list[CheckpointContent]:
        name, seed = checkpoint_name(epoch, step), self._marker.seed
        return [
            CheckpointContent(seed, f"{name}/{file.name}", file.size_bytes) for file in self._files
        ]

    def require_absent(self, files: list[CheckpointContent]) -> None:
        """The folder was cleared before the run, which may be hours ago."""
        for file in files:
            with self._busy(file.key):
                if self._storage.exists(file.key):
                    raise self._appeared(file.key)

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` on a new thread. `wait` and `take_finished` raise its error."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=run, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        activity = self._context.activity
        activity.state = "saving a checkpoint"
        while self._thread and self._thread.is_alive():
            # An operation under way has a deadline of its own, which the lane gives the watchdog.
            if self.lane.busy_since:
                activity.rest(2 * _WAKE_S)
            self._thread.join(_WAKE_S)
        self._raise_error()

    def write(self, epoch: int, step: int, files: list[CheckpointContent]) -> None:
        started_unix_s, began, retries = time.time(), perf_counter(), self._storage.retries
        generating_s, created, cpu_before_s = 0.0, 0.0, time.process_time()

        def take(size_bytes: int) -> Iterator[Chunk]:
            nonlocal generating_s, created
            created = perf_counter()
            while size_bytes:
                asked = perf_counter()
                block = next(stream)
                generating_s += perf_counter() - asked
                size_bytes -= len(block)
                yield block

        with contextlib.closing(blocks(files, self._generators)) as stream:
            for file in files:
                with self._busy(file.key):
                    opened = perf_counter()
                    chunks = watched(take(file.size_bytes), self.lane)
                    chunks = checked_last(chunks, partial(self._before_closing, file))
                    self._storage.write(file.key, chunks, sync=self._marker.fsync)
                    self.lane.finish(0)
                row = (opened, max(opened, created), perf_counter(), file.size_bytes, 0, file.key)
                self.files_written.append(row)
        self.files_written.fold()
        own_s = perf_counter() - began
        record = RankTransfer(
            rank=self._context.rank,
            operation="save",
            name=checkpoint_name(epoch, step),
            started_unix_s=started_unix_s,
            own_s=own_s,
            duration_s=own_s,
            bytes=sum(file.size_bytes for file in files),
            retries=self._storage.retries - retries,
            client_s=generating_s,
            cpu_s=time.process_time() - cpu_before_s,
        )
        self._written = record, Overlap((epoch, step), max((epoch, step), self._current_step()))

    def record_last(self, duration_s: float | None = None) -> str:
        """Record the last save, which every rank has now finished. Returns its name, if any."""
        if not self._written:
            return ""
        (record, overlap), self._written = self._written, None
        self._finished.records.append(replace(record, duration_s=duration_s or record.own_s))
        self._finished.overlaps.append(overlap)
        return record.name

    def write_marker(self, name: str) -> None:
        if name and self._writes_markers:
            with self._busy(name):
                if self._storage.exists(key := f"{name}/{MARKER_NAME}"):
                    raise self._appeared(key)
                self._marker.save(self._storage, name)

    def take_finished(self, pause_s: float = 0.0) -> FinishedSaves:
        self._raise_error()
        finished, self._finished = self._finished, FinishedSaves(records=[], overlaps=[])
        return replace(finished, pause_s=pause_s)

    def _before_closing(self, file: CheckpointContent) -> None:
        is_renamed = not self._storage.writes_in_place
        if is_renamed and self._storage.size(file.key) is not None:
            raise self._appeared(file.key)
        # An fsync, or the end of an upload, shows no progress: start its clock late.
        longest_s = FLUSH_PATIENCE * self._context.stall_timeout_s
        self.lane.patience_s = min(longest_s, file.size_bytes / _SLOWEST_FLUSH_BYTES_PER_S)
        self.lane.unsynced_bytes = file.size_bytes

    def _appeared(self, key: str) -> StorageError:
        return StorageError(
            f"{self._storage.uri(key)} has appeared since this run began", MOVE_AWAY
        )

    def _raise_error(self) -> None:
        if self._error:
            self.lane.busy_since = perf_counter()  # So that the report names the lane's file.
            raise self._error

    def _current_step(self) -> tuple[int, int]:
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
            self.lane.busy_since = self.lane.patience_s = self.lane.unsynced_bytes = 0
