"""Writing a dataset. Of the train files followed by the eval files, rank r has every N-th."""

from __future__ import annotations

import functools
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from raydlio.config.locations import is_object_location
from raydlio.config.workload import Workload
from raydlio.dataset.claim import Claim
from raydlio.dataset.manifest import Manifest, load_manifest, parameters
from raydlio.dataset.names import SPLITS, Names
from raydlio.dataset.size import generated_bytes, nominal_bytes
from raydlio.errors import DatasetError
from raydlio.formats.base import Shape
from raydlio.formats.common.shapes import sample_shapes
from raydlio.formats.noise import Noise
from raydlio.formats.registry import open_format
from raydlio.rank import limits
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Chunk, Lane, StorageOptions
from raydlio.storage.heap import reuse_large_buffers
from raydlio.units import MIB

_FLUSH_PATIENCE = 10  # In stall timeouts: encoding a row group and a flush show no progress.
_MAX_THREADS = 32
_SAMPLE_FILES = 1000
_LARGE_FILE_BYTES = 4 * MIB  # Sizes vary, so some files of this mean may need several parts.
_UPLOAD_BYTES = 128 * MIB  # What one multipart upload may hold in memory.
_PARQUET_COPIES = 3  # pyarrow holds a row group about three times while it encodes it.


class File(NamedTuple):
    position: int
    key: str
    shape: Shape


@dataclass(frozen=True)
class Target:
    """The folder before datagen touches it."""

    manifest: Manifest | None
    empty: bool


@dataclass(frozen=True)
class Survey:
    files_to_write: int
    bytes_to_write: int
    bytes_replaced: int


class DatasetWriter:
    def __init__(self, context: RankContext, workload: Workload, location: str) -> None:
        self.context = context
        dataset = workload.dataset
        large = dataset.num_samples_per_file * dataset.sample_bytes > _LARGE_FILE_BYTES
        self.storage = context.open_storage(
            location, StorageOptions(large_writes=large, drops_written=True)
        )
        self._workload = workload
        self._format = open_format(workload)
        self._names = [Names.of(workload, split) for split in SPLITS]
        self._positions = range(context.rank, sum(n.count for n in self._names), context.ranks)
        self.claim: Claim | None = None
        self._threads = _write_threads(context, workload, is_object_location(location))

    @functools.cached_property
    def _wanted(self) -> bytearray:
        return bytearray(b"\1") * len(self._positions)

    def estimate(self) -> int:
        """The whole dataset's bytes, from its first files."""
        return generated_bytes(self._workload)

    def present(self) -> tuple[int, int]:
        """The number of files in the folder, and their bytes as a sample suggests."""
        self._begin("checking files")
        self.context.activity.rest(_FLUSH_PATIENCE * self.context.stall_timeout_s)
        keys = (key for split in SPLITS for key in self.storage.list(split))
        sample = list(itertools.islice(keys, _SAMPLE_FILES))
        files = len(sample)
        for _ in keys:
            files += 1
            self.context.activity.done += 1
        return files, self._bytes_of(sample) * files // max(1, len(sample))

    def survey(self, target: Target, overwrite: bool) -> Survey:
        """Decide which files to write. A file that is not raydlio's is never replaced unasked."""
        self._begin("checking files")
        sizes: dict[Lane, list[int]] = {lane: [0, 0] for lane in self.context.activity.lanes}
        wanted, manifest = self._wanted, target.manifest
        # Where files are written in place, an interrupted datagen may have left short ones.
        vouched = manifest and (manifest.complete or self.storage.capabilities().atomic_writes)

        def look(file: File, lane: Lane) -> None:
            expected = self._format.file_bytes(file.shape)
            size = None if target.empty else self._size(file.key, lane)
            if size is not None and not overwrite:
                whole = size == expected or bool(expected is None and size and vouched)
                if not whole and not target.manifest:
                    raise DatasetError(
                        f"{self.storage.uri(file.key)} exists, and raydlio did not write it",
                        "Use another --data-dir, or add --overwrite to replace such files.",
                    )
                sidecars = self._format.sidecars(file.key, file.shape)
                if whole and all(self._size(k, lane) == len(v) for k, v in sidecars.items()):
                    wanted[file.position // self.context.ranks] = False
                    return
            sizes[lane][0] += expected or nominal_bytes(self._workload.dataset, file.shape)
            sizes[lane][1] += size or 0

        for_each(self._files(), look, self.context.activity)
        to_write, replaced = map(sum, zip(*sizes.values(), strict=True))
        return Survey(self._wanted.count(1), to_write, replaced)

    def write(self) -> int:
        self._begin("datagen")
        reuse_large_buffers()
        for split in SPLITS if self.context.rank == 0 else ():
            self.storage.make_folder(split)  # DLIO lists both, even with nothing to evaluate.
        # The same workload always gives the same bytes, and no other workload shares them.
        salt = zlib.crc32(json.dumps(parameters(self._workload), sort_keys=True).encode())

        def write(file: File, lane: Lane) -> None:
            # Indexes go first, so that a file under its final name has them.
            for key, content in self._format.sidecars(file.key, file.shape).items():
                self.storage.write(key, self._watched([content], key, lane))
            chunks = self._format.encode(file.shape, Noise(salt, file.position))
            self.storage.write(file.key, self._watched(chunks, file.key, lane))
            lane.busy_since = 0.0

        ranks = self.context.ranks
        files = (file for file in self._files() if self._wanted[file.position // ranks])
        for_each(files, write, self.context.activity)
        written_bytes = sum(lane.bytes_read for lane in self.context.activity.lanes)
        self.context.activity.state = "flushing"
        self.context.activity.rest(_FLUSH_PATIENCE * self.context.stall_timeout_s)
        self.storage.flush()  # Dirty pages cannot be evicted, and would feed the first epoch.
        return written_bytes

    def remove(self, old: Manifest) -> None:
        """Delete this rank's share of the files that an earlier datagen wrote."""
        self._begin("removing old files")
        old_workload = Workload.from_dict({"dataset": old.dataset})
        old_format = open_format(old_workload)
        shape = next(sample_shapes(old_workload.dataset, range(1)))

        def delete(key: str, lane: Lane) -> None:
            for each in (key, *old_format.sidecars(key, shape)):
                self.storage.delete(each)

        for_each(self._old_keys(old), delete, self.context.activity)

    def remove_lookalikes(self) -> None:
        """Delete the files to be replaced whose size could not tell them from finished ones."""
        self._begin("removing old files")
        files = (file for file in self._files() if self._format.file_bytes(file.shape) is None)
        for_each(files, lambda file, _: self.storage.delete(file.key), self.context.activity)

    def old_bytes(self, old: Manifest) -> int:
        """The room that `remove` would make."""
        self._begin("checking files")
        return self._bytes_of(self._old_keys(old))

    def _bytes_of(self, keys: Iterable[str]) -> int:
        sizes = dict.fromkeys(self.context.activity.lanes, 0)

        def look(key: str, lane: Lane) -> None:
            sizes[lane] += self._size(key, lane) or 0

        for_each(keys, look, self.context.activity)
        return sum(sizes.values())

    def _old_keys(self, old: Manifest) -> Iterator[str]:
        for names in map(old.names, SPLITS):
            yield from names.keys(range(self.context.rank, names.count, self.context.ranks))

    def _files(self) -> Iterator[File]:
        train, valid = self._names
        shapes = sample_shapes(self._workload.dataset, self._positions)
        for position, shape in zip(self._positions, shapes, strict=True):
            key = (
                train.key(position) if position < train.count else valid.key(position - train.count)
            )
            yield File(position, key, shape)

    def _size(self, key: str, lane: Lane) -> int | None:
        lane.key, lane.busy_since = key, perf_counter()
        size = self.storage.size(key)
        lane.finish(0)
        return size

    def _watched(self, chunks: Iterable[Chunk], key: str, lane: Lane) -> Iterator[Chunk]:
        lane.key, lane.busy_since = key, perf_counter()
        patience_s = _FLUSH_PATIENCE * self.context.stall_timeout_s
        return watched(chunks, lane, lambda: self.context.activity.rest(patience_s))

    def _begin(self, phase: str) -> None:
        lanes = [Lane(0) for _ in range(self._threads)]
        self.context.activity.begin(phase, 0, lanes, self.storage.root)


def watched(
    chunks: Iterable[Chunk], lane: Lane, before_encoding: Callable[[], None] = lambda: None
) -> Iterator[Chunk]:
    """Count each chunk on the lane once it is written, so that the watchdog sees a write move.

    While the next chunk is being made, the lane is not waiting for the storage.
    """
    source = iter(chunks)
    while True:
        lane.busy_since = 0.0
        before_encoding()
        chunk = next(source, None)
        lane.busy_since = perf_counter()
        if chunk is None:
            return
        yield chunk
        lane.finish(memoryview(chunk).nbytes)


def _write_threads(context: RankContext, workload: Workload, objects: bool) -> int:
    if workload.reader.write_threads > 1:
        return workload.reader.write_threads
    cores = limits.cores_per_rank(context.local_ranks)
    dataset = workload.dataset
    thread_bytes = min(dataset.num_samples_per_file * dataset.sample_bytes, _UPLOAD_BYTES)
    if dataset.format == "parquet":
        rows = min(dataset.num_samples_per_file, dataset.parquet.row_group_size)
        thread_bytes += _PARQUET_COPIES * rows * dataset.sample_bytes
    fit = int(limits.memory_bytes() / 2 / context.local_ranks // thread_bytes)
    return max(1, min(_MAX_THREADS, fit, max(8, 2 * cores) if objects else cores))


def set_up(context: RankContext, workload: Workload, location: str) -> None:
    context.activity.begin("storage check")
    context.kept[DatasetWriter] = writer = DatasetWriter(context, workload, location)
    if context.local_rank == 0:
        writer.storage.check(writing=True)


def claim(context: RankContext) -> None:
    writer: DatasetWriter = context.kept[DatasetWriter]
    if writer.storage.capabilities().delete:  # Otherwise a claim could never be withdrawn.
        writer.claim = Claim(writer.storage)


def release(context: RankContext) -> None:
    if held := context.kept[DatasetWriter].claim:
        held.release()


def estimate(context: RankContext) -> int:
    writer: DatasetWriter = context.kept[DatasetWriter]
    return writer.estimate()


def present(context: RankContext) -> tuple[int, int]:
    writer: DatasetWriter = context.kept[DatasetWriter]
    return writer.present()


def inspect_target(context: RankContext) -> Target:
    storage = context.kept[DatasetWriter].storage
    context.activity.rest(_FLUSH_PATIENCE * context.stall_timeout_s)
    empty = all(next(storage.list(split), None) is None for split in SPLITS)
    if not empty:
        storage.discard_partial()
    return Target(None if empty else load_manifest(storage), empty)


def old_bytes(context: RankContext, old: Manifest) -> int:
    writer: DatasetWriter = context.kept[DatasetWriter]
    return writer.old_bytes(old)


def remove_old(context: RankContext, old: Manifest) -> None:
    context.kept[DatasetWriter].remove(old)


def remove_lookalikes(context: RankContext) -> None:
    context.kept[DatasetWriter].remove_lookalikes()


def survey(context: RankContext, target: Target, overwrite: bool) -> Survey:
    writer: DatasetWriter = context.kept[DatasetWriter]
    return writer.survey(target, overwrite)


def save_manifest(context: RankContext, manifest: Manifest) -> None:
    manifest.save(context.kept[DatasetWriter].storage)


def write(context: RankContext) -> int:
    writer: DatasetWriter = context.kept[DatasetWriter]
    return writer.write()
