"""Finding a dataset's files, and checking before any timing that each host sees them."""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from raydlio.config.locations import is_object_location
from raydlio.config.workload import Workload
from raydlio.dataset.manifest import COUNTS, KEY, Manifest, load_manifest
from raydlio.dataset.names import Names, Split
from raydlio.dataset.own.catalog import Catalog, endings_of, listed
from raydlio.dataset.own.naming import VALIDATION
from raydlio.dataset.shards import PatternFiles
from raydlio.errors import DatasetError, NotFoundError
from raydlio.formats.common.streams import is_generated
from raydlio.formats.registry import open_format
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import RESTORE, Lane, Source, Storage, StorageOptions
from raydlio.units import MIB, counted

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import NDArray

SAMPLE_FILES = 32  # The most that a check opens ahead of the timing.
ARRAY_FORMATS = ("npy", "npz", "hdf5", "safetensors")  # By default, a file is one sample.

_HEADERLESS_FORMATS = ("jsonl", "csv", "tfrecord")
_COUNT_IN_NAME = re.compile(r"_of_(\d{1,18})\.[^/]+$")
_FOREIGN_FILES = 1000  # After so many other names, none of DLIO's is expected.
_ESTIMATE_ERROR = 0.1
_LOOKUP_THREADS = 8
_SILENT_STALL_TIMEOUTS = 10  # In stall timeouts, for work that shows no progress.


@dataclass(frozen=True)
class Found:
    files: PatternFiles | pa.Array
    """A pattern where the names follow one, or else the sorted keys."""
    present: int
    """How many files there are, of which the workload may want fewer."""

    @property
    def used(self) -> int:
        return self.files.files if isinstance(self.files, PatternFiles) else len(self.files)


def wanted_files(workload: Workload, split: Split) -> int | None:
    """None if the workload gives no number, and so wants all that there are."""
    is_stated = f"dataset.{COUNTS[split != 'train']}" in workload.given_keys
    is_implied = workload.dataset.skip_listing or workload.workflow.generate_data
    return Names.of(workload, split).count if is_stated or is_implied else None


def stated_samples(workload: Workload) -> int | None:
    """The samples in each file, if the workload says so."""
    dataset, is_given = workload.dataset, "dataset.num_samples_per_file" in workload.given_keys
    return dataset.num_samples_per_file if is_given and not dataset.samples_vary else None


def find_files(
    context: RankContext, workload: Workload, location: str, split: Split, gaps: bool = False
) -> Found:
    """With `gaps`, generated names that are missing are left for the caller to find."""
    storage, dataset = begin_listing(context, location), workload.dataset
    names, wanted = Names.of(workload, split), wanted_files(workload, split)
    each = dataset.num_samples_per_file
    if not dataset.file_pattern and dataset.train_split == "auto":
        if manifest := load_manifest(storage):
            _require_match(
                replace(manifest, complete=True) if gaps else manifest, workload, split, storage
            )
            context.state[Manifest] = manifest
            names = manifest.names(split)
            files = names.count if wanted is None else wanted
            return Found(PatternFiles(names, files, each), names.count)
        if dataset.skip_listing:
            count = max(names.count, dataset.num_files_generated if split == "train" else 0)
            return Found(PatternFiles(replace(names, count=count), names.count, each), count)
        may_be_generated = wanted is not None and not dataset.samples_vary
        if may_be_generated and (found := _generated(context, storage, workload, split, gaps)):
            return found
    return _listed(context, storage, workload, split)


def manifest_found(context: RankContext) -> Manifest | None:
    """The manifest that `find_files` went by on this rank, if any."""
    manifest: Manifest | None = context.state.pop(Manifest, None)
    return manifest


def _generated(
    context: RankContext, storage: Storage, workload: Workload, split: Split, gaps: bool
) -> Found | None:
    """Files with DLIO's names, which need no table of their keys."""
    names = Names.of(workload, split)
    wanted, each = names.count, workload.dataset.num_samples_per_file
    generated: dict[int, array[int]] = defaultdict(lambda: array("Q"))
    named = 0
    for seen, key in enumerate(storage.list(split)):
        context.activity.done += 1
        count = int(match[1]) if (match := _COUNT_IN_NAME.search(key)) else 0
        if count and (index := replace(names, count=count).index(key)) is not None:
            generated[count].append(index)
            named += 1
        elif not named and seen > _FOREIGN_FILES:
            return None
    for count in sorted(generated, key=lambda count: count != wanted):
        whole = np.count_nonzero(np.asarray(generated[count]) < wanted) == wanted
        if whole or (gaps and count >= wanted):
            return Found(PatternFiles(replace(names, count=count), wanted, each), named)
    if indices := generated.get(wanted):
        present = set(indices)
        missing = next(index for index in range(wanted) if index not in present)
        raise NotFoundError(
            f"{_too_few(storage.uri(split), names, len(indices))}: "
            f"{storage.uri(names.key(missing))} is missing",
            RESTORE,
        )
    return None


def _listed(context: RankContext, storage: Storage, workload: Workload, split: Split) -> Found:
    dataset, names, wanted = (
        workload.dataset,
        Names.of(workload, split),
        wanted_files(workload, split),
    )
    name, place = dataset.format, storage.uri(dataset.file_pattern or "")
    is_chosen = dataset.file_pattern or dataset.train_split != "auto"
    # Where the split's own folder holds the files that are wanted, no other is listed.
    for folder in ("",) if wanted is None or is_chosen else (split, ""):
        _allow_slow_listing(context, storage.root)
        found = listed(storage, dataset.file_pattern, context.activity, folder)
        catalog = Catalog(found, endings_of([name]), dataset, place)
        end_listing(context)
        splits = catalog.training_splits(name) if split == "train" else [VALIDATION]
        if len(keys := catalog.keys(name, splits)) >= (wanted or 1):
            break
    if split == "valid":
        import pyarrow.compute as pc

        keys = keys.filter(pc.starts_with(keys, "valid/")) or keys
    if len(keys) >= (wanted or 1):
        return Found(keys[:wanted], len(keys))
    if keys:
        folder, _, _ = keys[0].as_py().partition("/")
        place = storage.uri(folder) if keys[-1].as_py().startswith(f"{folder}/") else place
        hint = f"Add `--params dataset.{COUNTS[split != 'train']}={len(keys)}`, or leave it out."
        raise DatasetError(_too_few(place, names, len(keys)), hint)
    if catalog.splits(name):
        raise DatasetError(
            f"{place} has no validation files: none lie in valid/, val/ or validation/, or are "
            "named so",
            "Set workflow.evaluation=false.",
        )
    if catalog.skipped() or dataset.file_pattern:
        error = catalog.nothing_found(f"0 .{names.extension} files")
        raise DatasetError(error.message, "`raydlio inspect` finds their format.")
    raise DatasetError(
        f"{place} has 0 .{names.extension} files",
        "Check --data-dir, or run `raydlio datagen` first.",
    )


def is_empty_shard(workload: Workload, source: Source) -> bool:
    """Spark and Beam write no bytes for an empty partition. In other formats that is damage."""
    is_headerless = workload.dataset.format in _HEADERLESS_FORMATS
    return is_headerless and not source.size and not is_generated(source)


def measure_files(
    context: RankContext, workload: Workload, location: str, counting: bool, keys: Iterable[str]
) -> NDArray[np.int64]:
    """A row for each file: its samples, and its size. Without `counting`, no file is opened."""
    storage, file_format = open_for(context, "counting samples", location), open_format(workload)
    keys, stated = list(keys), stated_samples(workload) or 0
    rows = np.zeros((len(keys), 2), np.int64)

    def measure(index: int, lane: Lane) -> None:
        if not counting:
            rows[index, 1] = storage.size(keys[index]) or 0
            return
        with storage.open(keys[index], lane) as source:
            if is_empty_shard(workload, source):
                return
            if file_format.streamed:
                samples, exact = file_format.estimate_samples(source)
                agrees = not exact and abs(samples - stated) <= _ESTIMATE_ERROR * stated
                rows[index] = stated if agrees else samples, source.size
            else:
                rows[index] = file_format.count_samples(source), source.size
            if workload.reader.evict and storage.evicts:
                source.evict()

    for_each(range(len(keys)), measure, context.activity)
    return rows


def look_at(
    context: RankContext, location: str, options: StorageOptions, keys: Sequence[str]
) -> list[int]:
    """The files' sizes, after reading a little of each the way that the run will."""
    storage = open_for(context, "storage check", location, options)
    if context.local_rank == 0:
        storage.check(writing=False)
    sizes = [0] * len(keys)

    def look(index: int, lane: Lane) -> None:
        with storage.open(keys[index], lane) as source:
            sizes[index] = source.size
            if not source.size:
                raise source.damaged("the file is empty")
            source.read(0, 1)

    for_each(range(len(keys)), look, context.activity)
    return sizes


def open_for(
    context: RankContext, phase: str, location: str, options: StorageOptions | None = None
) -> Storage:
    context.activity.begin(phase, 0, [Lane(MIB) for _ in range(_LOOKUP_THREADS)], location)
    return context.open_storage(location, options)


def begin_listing(context: RankContext, location: str) -> Storage:
    context.activity.begin("listing", root=location)
    storage = context.open_storage(location)
    storage.check(writing=False)
    _allow_slow_listing(context, location)
    return storage


def _allow_slow_listing(context: RankContext, location: str) -> None:
    """A filesystem gives its keys one by one, and each counts as progress. An object store gives a
    folder's all at once, and each of its pages has a deadline of its own."""
    context.activity.begin("listing", root=location)
    if is_object_location(location):
        context.activity.rest(_SILENT_STALL_TIMEOUTS * context.stall_timeout_s)


def end_listing(context: RankContext) -> None:
    """Sorting many millions of keys is one long call."""
    context.activity.state = "sorting the names"
    context.activity.rest(_SILENT_STALL_TIMEOUTS * context.stall_timeout_s)


def _require_match(manifest: Manifest, workload: Workload, split: Split, storage: Storage) -> None:
    if not manifest.complete:
        raise DatasetError(
            f"the dataset at {storage.root} is unfinished: its datagen failed, was interrupted "
            "or is still running",
            "Run the same `raydlio datagen` again. It writes only what is missing.",
        )
    differences = manifest.differences(workload, ignoring=COUNTS)
    there, here = manifest.names(split).count, wanted_files(workload, split) or 0
    if there < here:
        differences.append(f"dataset.{COUNTS[split != 'train']} is {there} there and {here} here")
    if differences:
        raise DatasetError(
            f"the dataset at {storage.root} was generated for another workload: "
            + "; ".join(differences),
            "Give this run the same --params as datagen, or generate a dataset for it. If another "
            f"tool has replaced the files since, delete {KEY}.",
        )


def _too_few(place: str, names: Names, found: int) -> str:
    return (
        f"{place} has {counted(found, f'.{names.extension} file')}, "
        f"but dataset.{COUNTS[names.split != 'train']} is {names.count:,}"
    )
