"""Writing a dataset. Of the train files followed by the eval files, rank r has every N-th."""

from __future__ import annotations

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from time import perf_counter
from typing import NamedTuple

from raydlio.config.locations import is_object_location
from raydlio.config.workload import Workload
from raydlio.dataset.manifest import KEY, Manifest, load_manifest, parameters
from raydlio.dataset.names import SPLITS, Names
from raydlio.dataset.recipe import DatasetRecipe
from raydlio.dataset.size import encoding_bytes, nominal_bytes
from raydlio.errors import DatasetError
from raydlio.formats.base import Shape
from raydlio.formats.common.shapes import sample_shapes
from raydlio.formats.registry import open_format
from raydlio.rank import limits
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.rank.workspace import remove_files
from raydlio.storage.base import Chunk, Lane, StorageOptions, is_partial
from raydlio.storage.heap import reuse_large_buffers
from raydlio.units import MIB
from raydlio.workspace.proof import Proof
from raydlio.workspace.recipe import Match
from raydlio.workspace.record import LeaseRecord

MOVE_AWAY = (
    "raydlio replaces only its own files, even with --overwrite. Move such files away, or use "
    "another folder."
)
_FLUSH_STALL_TIMEOUTS = 10  # In stall timeouts: encoding a row group and a flush show no progress.
_MAX_THREADS = 32
_SAMPLE_FILES = 1000
_LARGE_FILE_BYTES = 4 * MIB  # Sizes vary, so some files of this mean may need several parts.
_LARGEST_SHARE = 4  # Of the mean file: sizes vary, and as text a byte takes up to four.
_UPLOAD_BYTES = 128 * MIB  # What one multipart upload may hold in memory.


class PlannedFile(NamedTuple):
    position: int
    key: str
    shape: Shape


class State(Enum):
    MISSING = auto()
    WHOLE = auto()
    TO_REPLACE = auto()
    """raydlio wrote it."""
    FOUND = auto()
    """The user's file, of the right size."""
    IN_THE_WAY = auto()


@dataclass(frozen=True)
class TargetFolder:
    """The folder before datagen touches it."""

    manifest: Manifest | None
    empty: bool
    records: Sequence[LeaseRecord]


@dataclass
class WorkToDo:
    files_to_write: int = 0
    bytes_to_write: int = 0
    bytes_replaced: int = 0
    found_files: int = 0
    found_example: str = ""

    def add(self, other: WorkToDo) -> WorkToDo:
        self.files_to_write += other.files_to_write
        self.bytes_to_write += other.bytes_to_write
        self.bytes_replaced += other.bytes_replaced
        self.found_files += other.found_files
        self.found_example = self.found_example or other.found_example
        return self


class DatasetWriter:
    def __init__(self, context: RankContext, workload: Workload, location: str) -> None:
        self.context = context
        dataset = workload.dataset
        file_bytes = dataset.num_samples_per_file * dataset.sample_bytes
        options = StorageOptions(
            large_writes=file_bytes > _LARGE_FILE_BYTES,
            largest_file_bytes=round(_LARGEST_SHARE * file_bytes),
            drops_written=True,
        )
        self.storage = context.open_storage(location, options)
        self._workload = workload
        self._format = open_format(workload)
        self._names = [Names.of(workload, split) for split in SPLITS]
        self._positions = range(context.rank, sum(n.count for n in self._names), context.ranks)
        self._threads = _write_threads(context, workload, is_object_location(location))

    @functools.cached_property
    def _wanted(self) -> bytearray:
        return bytearray(b"\1") * len(self._positions)

    def present(self) -> tuple[int, int]:
        """The number of files in the folder, and their bytes as a sample suggests."""
        self._begin("checking files")
        self.context.activity.rest(_FLUSH_STALL_TIMEOUTS * self.context.stall_timeout_s)
        keys = (key for split in SPLITS for key in self.storage.list(split))
        sample = list(itertools.islice(keys, _SAMPLE_FILES))
        files = len(sample)
        for _ in keys:
            files += 1
            self.context.activity.done += 1
        return files, self._bytes_of(sample) * files // max(1, len(sample))

    def survey(self, target: TargetFolder, overwrite: bool) -> WorkToDo:
        """Decide which files to write. Refuses if one of the user's would have to be replaced."""
        self._begin("checking files")
        surveys = {lane: WorkToDo() for lane in self.context.activity.lanes}
        wanted, manifest = self._wanted, target.manifest
        proof = Proof(self.storage, target.records, [DatasetRecipe])
        # Where files are written in place, an interrupted datagen may have left short ones.
        is_final = bool(manifest and manifest.complete) or self.storage.capabilities().atomic_writes

        def state_of(key: str, size_bytes: int | None, lane: Lane) -> State:
            if target.empty or not (status := proof.status(key, lane)):
                return State.MISSING
            is_sized = status.size_bytes == size_bytes
            may_stay = not overwrite and (is_sized or (size_bytes is None and is_final))
            # Reading every file here would warm the storage for the run that follows.
            if may_stay and status.size_bytes and proof.is_as_written(key, status):
                return State.WHOLE
            match = proof.match(key, lane, status)
            if match is Match.FOREIGN:
                fits = not overwrite and size_bytes and self._size(key, lane) == size_bytes
                return State.FOUND if fits else State.IN_THE_WAY
            if may_stay and match is Match.WHOLE:
                return State.WHOLE
            surveys[lane].bytes_replaced += status.size_bytes
            return State.TO_REPLACE

        def look(file: PlannedFile, lane: Lane) -> None:
            expected, survey = self._format.file_bytes(file.shape), surveys[lane]
            sidecars = {} if target.empty else self._format.sidecars(file.key, file.shape)
            sizes = {file.key: expected} | {key: len(each) for key, each in sidecars.items()}
            states = {key: state_of(key, size_bytes, lane) for key, size_bytes in sizes.items()}
            writes = not set(states.values()) <= {State.WHOLE, State.FOUND}
            wanted[file.position // self.context.ranks] = writes
            for key, state in states.items():
                if writes and state in (State.FOUND, State.IN_THE_WAY):
                    raise in_the_way(self.storage.uri(key))
            if writes:
                survey.add(
                    WorkToDo(1, expected or nominal_bytes(self._workload.dataset, file.shape))
                )
            elif states[file.key] is State.FOUND:
                survey.add(WorkToDo(found_files=1, found_example=self.storage.uri(file.key)))

        for_each(self._files(), look, self.context.activity)
        return functools.reduce(WorkToDo.add, surveys.values())

    def write(self, records: Sequence[LeaseRecord]) -> int:
        self._begin("datagen")
        reuse_large_buffers()
        for split in SPLITS if self.context.rank == 0 else ():
            self.storage.make_folder(split)  # DLIO lists both, even with nothing to evaluate.
        recipe, proof = recipe_of(self._workload), Proof(self.storage, records, [DatasetRecipe])

        def write(file: PlannedFile, lane: Lane) -> None:
            # Indexes go first, so that a file under its final name has them.
            for key, content in self._format.sidecars(file.key, file.shape).items():
                proof.write(key, self._watched([content], lane), lane)
            chunks = self._format.encode(file.shape, recipe.noise(file.position))
            proof.write(file.key, self._watched(chunks, lane), lane)

        ranks = self.context.ranks
        files = (file for file in self._files() if self._wanted[file.position // ranks])
        for_each(files, write, self.context.activity)
        written_bytes = sum(lane.bytes_read for lane in self.context.activity.lanes)
        self.context.activity.state = "flushing"
        self.context.activity.rest(_FLUSH_STALL_TIMEOUTS * self.context.stall_timeout_s)
        self.storage.flush()  # Dirty pages cannot be evicted, and would feed the first epoch.
        return written_bytes

    def _bytes_of(self, keys: Iterable[str]) -> int:
        sizes = dict.fromkeys(self.context.activity.lanes, 0)

        def look(key: str, lane: Lane) -> None:
            sizes[lane] += self._size(key, lane) or 0

        for_each(keys, look, self.context.activity)
        return sum(sizes.values())

    def _files(self) -> Iterator[PlannedFile]:
        train, valid = self._names
        shapes = sample_shapes(self._workload.dataset, self._positions)
        for position, shape in zip(self._positions, shapes, strict=True):
            key = (
                train.key(position) if position < train.count else valid.key(position - train.count)
            )
            yield PlannedFile(position, key, shape)

    def _size(self, key: str, lane: Lane) -> int | None:
        lane.key, lane.busy_since = key, perf_counter()
        size = self.storage.size(key)
        lane.finish(0)
        return size

    def _watched(self, chunks: Iterable[Chunk], lane: Lane) -> Iterator[Chunk]:
        patience_s = _FLUSH_STALL_TIMEOUTS * self.context.stall_timeout_s
        return watched(chunks, lane, lambda: self.context.activity.rest(patience_s))

    def _begin(self, phase: str) -> None:
        lanes = [Lane(0) for _ in range(self._threads)]
        self.context.activity.begin(phase, 0, lanes, self.storage.root)


def recipe_of(workload: Workload) -> DatasetRecipe:
    return DatasetRecipe(json.loads(json.dumps(parameters(workload))))


def in_the_way(uri: str) -> DatasetError:
    return DatasetError(f"{uri} exists, and raydlio did not write it", MOVE_AWAY)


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
    thread_bytes += encoding_bytes(dataset)
    fit = int(limits.memory_bytes() / 2 / context.local_ranks // thread_bytes)
    return max(1, min(_MAX_THREADS, fit, max(12, 3 * cores) if objects else cores))


def set_up(context: RankContext, workload: Workload, location: str) -> None:
    context.activity.begin("storage check")
    context.state[DatasetWriter] = writer = DatasetWriter(context, workload, location)
    if context.local_rank == 0:
        writer.storage.check(writing=True)


def present(context: RankContext) -> tuple[int, int]:
    writer: DatasetWriter = context.state[DatasetWriter]
    return writer.present()


def inspect_target(context: RankContext, records: Sequence[LeaseRecord]) -> TargetFolder:
    """A manifest is ignored if its files are gone."""
    storage = context.state[DatasetWriter].storage
    keys = (key for split in SPLITS for key, _ in storage.walk(split))
    is_linked = any(os.path.islink(storage.uri(split)) for split in SPLITS)
    empty = not is_linked and all(map(is_partial, keys))
    return TargetFolder(None if empty else load_manifest(storage), empty, records)


def require_own_manifest(context: RankContext, records: Sequence[LeaseRecord]) -> None:
    storage = context.state[DatasetWriter].storage
    if Proof(storage, records, [DatasetRecipe]).match(KEY, Lane(0)) is Match.FOREIGN:
        raise in_the_way(storage.uri(KEY))


def remove_old(
    context: RankContext, location: str, records: Sequence[LeaseRecord], what_if: bool
) -> int:
    """Removes this rank's share of these datasets' files, and returns their bytes."""
    found = (DatasetRecipe(**each.recipe or {}) for each in records)
    recipes = {json.dumps(each.dataset): each for each in found}
    keys = (key for each in recipes.values() for key in each.keys(context.rank, context.ranks))
    return remove_files(context, location, DatasetRecipe, records, keys, what_if).removed_bytes


def survey(context: RankContext, target: TargetFolder, overwrite: bool) -> WorkToDo:
    writer: DatasetWriter = context.state[DatasetWriter]
    return writer.survey(target, overwrite)


def save_manifest(context: RankContext, manifest: Manifest, records: Sequence[LeaseRecord]) -> None:
    require_own_manifest(context, records)
    manifest.save(context.state[DatasetWriter].storage)


def write(context: RankContext, records: Sequence[LeaseRecord]) -> int:
    writer: DatasetWriter = context.state[DatasetWriter]
    return writer.write(records)
