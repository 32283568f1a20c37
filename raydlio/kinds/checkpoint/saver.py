"""Writes one rank's files of a checkpoint, on a thread that the watchdog can follow."""

from __future__ import annotations

import contextlib
import posixpath
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import perf_counter

from raydlio.dataset.writer import watched
from raydlio.errors import StorageError
from raydlio.kinds.checkpoint.archives import INDEX_REQUEST_BYTES, UNFINISHED, write_sizes
from raydlio.kinds.checkpoint.content import BLOCK_BYTES, CheckpointContent, blocks, in_writes
from raydlio.kinds.checkpoint.figures import Overlap
from raydlio.kinds.checkpoint.layout import CheckpointFile, checkpoint_name
from raydlio.kinds.checkpoint.recipe import MARKER_NAME, Marker
from raydlio.metrics.reads import ReadLog
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank import limits
from raydlio.rank.context import RankContext
from raydlio.rank.storage import expect_sync
from raydlio.storage.base import Chunk, Lane, Storage
from raydlio.workspace.proof import MOVE_AWAY, checked_last

_MAX_GENERATORS = 4
_WAKE_S = 0.5
_AFTER_EVERY_STEP = 2**31


@dataclass(frozen=True, kw_only=True)
class FinishedSaves:
    """One rank's records of the checkpoints that all ranks have finished since the last task."""

    records: list[RankTransfer]
    overlaps: list[Overlap]
    pause_s: float = 0.0
    """How long the task that returns this took."""


@dataclass(frozen=True, kw_only=True)
class Share:
    """One rank's part in each save. One that only restores has no files."""

    files: Sequence[CheckpointFile]
    indexes: Sequence[CheckpointFile]
    """Those of DCP. Every rank looks for them, and one writes them."""
    writes_indexes: bool
    writes_markers: bool
    copy_s: float
    """For a save in the background."""


class Saver:
    def __init__(
        self, context: RankContext, storage: Storage, marker: Marker, share: Share
    ) -> None:
        self._context, self._storage, self._marker, self._share = context, storage, marker, share
        self.is_dcp = bool(share.indexes)
        self._own_indexes = share.indexes if share.writes_indexes else ()
        self._buffer_bytes = storage.buffer_bytes() if self.is_dcp else 0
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

    def require_absent(self, name: str) -> None:
        """The folder was cleared before the run, which may be hours ago."""
        unfinished = (index.name + UNFINISHED for index in self._own_indexes)
        for file in (*(file.name for file in self._share.files), *unfinished):
            with self._busy(key := f"{name}/{file}"):
                if self._storage.exists(key):
                    raise self._appeared(key)

    def copy_off_accelerator(self) -> None:
        activity = self._context.activity
        activity.state = "copying a checkpoint off the accelerator"
        activity.plan_sleep(self._share.copy_s)
        time.sleep(self._share.copy_s)

    def prepare(self, name: str) -> None:
        """Each of DCP's ranks makes the folder, and looks for an earlier checkpoint in it."""
        for index in self._share.indexes if self._share.files or self._own_indexes else ():
            with self._busy(key := f"{name}/{index.name}"):
                self._storage.make_folder(posixpath.dirname(key))
                self._require_free(key)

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

    def write(self, epoch: int, step: int) -> None:
        started_unix_s, began, retries = time.time(), perf_counter(), self._storage.retries
        generating_s, created, cpu_before_s = 0.0, 0.0, time.process_time()
        name = checkpoint_name(epoch, step)
        contents = [self._content(name, file) for file in self._share.files]

        def take(file: CheckpointFile) -> Iterator[Chunk]:
            nonlocal generating_s, created
            created = asked = perf_counter()
            own: Iterator[memoryview] = islice(stream, -(-file.size_bytes // BLOCK_BYTES))
            if file.archives is not None:
                sizes = write_sizes(file.archives.tolist(), self._buffer_bytes)
                own = in_writes(own, sizes, self.lane)
            for chunk in own:
                generating_s += perf_counter() - asked
                yield chunk
                asked = perf_counter()

        with contextlib.closing(blocks(contents, self._generators)) as stream:
            for file, content in zip(self._share.files, contents, strict=True):
                opened = perf_counter()
                self._write_file(content.key, take(file), file.size_bytes)
                row = (
                    opened,
                    max(opened, created),
                    perf_counter(),
                    file.size_bytes,
                    0,
                    content.key,
                )
                self.files_written.append(row)
        self.files_written.fold()
        own_s = perf_counter() - began
        record = RankTransfer(
            rank=self._context.rank,
            operation="save",
            name=name,
            started_unix_s=started_unix_s,
            own_s=own_s,
            duration_s=own_s,
            bytes=sum(file.size_bytes for file in (*self._share.files, *self._own_indexes)),
            retries=self._storage.retries - retries,
            client_s=generating_s,
            cpu_s=time.process_time() - cpu_before_s,
        )
        self._written = record, Overlap((epoch, step), max((epoch, step), self._current_step()))

    def write_indexes(self, name: str) -> None:
        """Through a temporary name, where the storage can rename."""
        for index in self._own_indexes:
            content, size_bytes = self._content(name, index), index.size_bytes
            starts = range(0, size_bytes, INDEX_REQUEST_BYTES)
            sizes = (min(INDEX_REQUEST_BYTES, size_bytes - start) for start in starts)
            own = map(content.block, range(0, size_bytes, BLOCK_BYTES))
            if not (renames := self._storage.capabilities().rename):
                with self._busy(content.key):
                    self._require_free(content.key)
            key = content.key + UNFINISHED * renames
            self._write_file(key, in_writes(own, sizes, self.lane), size_bytes)
            if renames:
                with self._busy(content.key):
                    self._require_free(content.key)
                    self._storage.rename(key, content.key)

    def conclude(self, name: str) -> None:
        """A save in the background, if one is named, that every rank has finished."""
        if name:
            self.write_indexes(name)
            self.write_marker(name)

    def record_last(self, duration_s: float | None = None) -> str:
        """Record the last save, which every rank has now finished. Returns its name, if any."""
        if not self._written:
            return ""
        (record, overlap), self._written = self._written, None
        self._finished.records.append(replace(record, duration_s=duration_s or record.own_s))
        self._finished.overlaps.append(overlap)
        return record.name

    def write_marker(self, name: str) -> None:
        if self._share.writes_markers:
            with self._busy(name):
                if self._storage.exists(key := f"{name}/{MARKER_NAME}"):
                    raise self._appeared(key)
                self._marker.save(self._storage, name)

    def take_finished(self, pause_s: float = 0.0) -> FinishedSaves:
        self._raise_error()
        finished, self._finished = self._finished, FinishedSaves(records=[], overlaps=[])
        return replace(finished, pause_s=pause_s)

    def _content(self, name: str, file: CheckpointFile) -> CheckpointContent:
        return CheckpointContent(self._marker.seed, f"{name}/{file.name}", file.size_bytes)

    def _write_file(self, key: str, chunks: Iterable[Chunk], size_bytes: int) -> None:
        with self._busy(key):
            closing = partial(self._before_closing, key, size_bytes)
            chunks = checked_last(watched(chunks, self.lane), closing)
            self._storage.write(key, chunks, sync=self._marker.fsync)
            self.lane.finish(0)

    def _require_free(self, key: str) -> None:
        if self._storage.size(key) is not None:
            raise self._appeared(key)

    def _before_closing(self, key: str, size_bytes: int) -> None:
        if not self._storage.writes_in_place:
            self._require_free(key)
        expect_sync(self._context, self.lane, size_bytes)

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
