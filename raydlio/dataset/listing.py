"""Finding a dataset's files, and checking before any timing that each host sees them."""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

import numpy as np

from raydlio.config.locations import is_object_location
from raydlio.config.workload import Workload
from raydlio.dataset.manifest import COUNTS, KEY, Manifest, load_manifest
from raydlio.dataset.names import Names, Split
from raydlio.dataset.own.catalog import EXAMPLES, Catalog, Skipped, endings_of
from raydlio.dataset.own.choice import FILES, Choice, choose
from raydlio.dataset.own.indexes import apply_indexes
from raydlio.dataset.own.json_files import find_json_lines
from raydlio.dataset.own.naming import BARE_SHARD, VALIDATION
from raydlio.dataset.shards import PatternFiles
from raydlio.errors import DatasetError, NotFoundError
from raydlio.formats import registry
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import RESTORE, Lane, Storage, StorageOptions
from raydlio.units import MIB, counted

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import NDArray

ARRAY_FORMATS = ("npy", "npz", "hdf5", "safetensors")  # By default, a file is one sample.

_COUNT_IN_NAME = re.compile(r"_of_(\d{1,18})\.[^/]+$")
_FOREIGN_FILES = 1000  # After so many other names, none of DLIO's is expected.
_LOOKUP_THREADS = 16
_SILENT_STALL_TIMEOUTS = 10  # In stall timeouts, for work that shows no progress.


@dataclass(frozen=True)
class Found:
    files: PatternFiles | pa.Array
    """A pattern where the names follow one, or else the sorted keys."""
    present: int
    """How many files there are, of which the workload may want fewer."""
    counts: NDArray[np.int64] | None = None
    """The samples in each of the files, if an index gives them."""
    left_out: tuple[Skipped, ...] = ()
    left_out_share: float = 0.0
    """Of the bytes that could have been training data, but for the workload's format or split."""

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


def catalog_of(
    context: RankContext, storage: Storage, workload: Workload, named: str | None, folder: str = ""
) -> Catalog:
    """`named` is the format that is wanted, if one is."""
    dataset = workload.dataset
    if named and named != FILES:  # The run's ranks then import no other format.
        endings = endings_of([named]) | {BARE_SHARD: named}
    else:
        formats = [*registry.BUILT_IN, *sorted(entry_points(group=registry.GROUP).names)]
        endings = endings_of(formats) | {BARE_SHARD: "tfrecord"}
    catalog = Catalog(storage, context.activity, endings, dataset.file_prefix)
    _allow_slow_listing(context, storage.root)
    catalog.list_files(dataset.file_pattern, folder)
    end_listing(context)
    catalog.sort()
    apply_indexes(catalog, context.open_storage, is_whole=not dataset.file_pattern)
    begin_lookups(context, "weighing the files", storage.root)
    if named in (None, FILES, "jsonl"):
        find_json_lines(catalog)
    return catalog


def nothing_found(catalog: Catalog, place: str, what: str, hint: str) -> DatasetError:
    skipped = catalog.skipped.values()
    seen = [*(g.example for g in catalog.groups), *(key for s in skipped for key in s.examples)]
    if not seen:
        return DatasetError(f"{place} has {what}", "Check the folder or the glob.")
    files = sum(map(len, catalog.groups)) + sum(each.files for each in skipped)
    examples = ", ".join(seen[:EXAMPLES])
    return DatasetError(
        f"{place} has {what}, among {counted(files, 'file')} such as {examples}", hint
    )


def _listed(context: RankContext, storage: Storage, workload: Workload, split: Split) -> Found:
    dataset, names = workload.dataset, Names.of(workload, split)
    wanted, place = wanted_files(workload, split), storage.uri(dataset.file_pattern or "")
    is_chosen = dataset.file_pattern or dataset.train_split != "auto" or dataset.read_only
    # Where the split's own folder holds the files that are wanted, no other is listed.
    for folder in ("",) if wanted is None or is_chosen else (split, ""):
        catalog = catalog_of(context, storage, workload, dataset.format, folder)
        if choice := choose(catalog, workload, dataset.format):
            splits = choice.splits.required_training() if split == "train" else [VALIDATION]
            if len(keys := choice.keys(splits)) >= (wanted or 1):
                break
    if not choice:
        what = f"0 .{names.extension} files"
        if catalog.groups or catalog.skipped or dataset.file_pattern:
            raise nothing_found(catalog, place, what, "`raydlio inspect` finds their format.")
        raise DatasetError(
            f"{place} has {what}", "Check --data-dir, or run `raydlio datagen` first."
        )
    if split == "valid":
        import pyarrow.compute as pc

        keys = keys.filter(pc.starts_with(keys, "valid/")) or keys
    if len(keys) >= (wanted or 1):
        return _found(workload, choice, splits, keys, wanted)
    if keys:
        folder, _, _ = keys[0].as_py().partition("/")
        place = storage.uri(folder) if keys[-1].as_py().startswith(f"{folder}/") else place
        hint = f"Add `--params dataset.{COUNTS[split != 'train']}={len(keys)}`, or leave it out."
        raise DatasetError(_too_few(place, names, len(keys)), hint)
    raise DatasetError(
        f"{place} has no validation files: none lie in valid/, val/ or validation/, or are "
        "named so",
        "Set workflow.evaluation=false.",
    )


def _found(
    workload: Workload, choice: Choice, splits: list[str], keys: pa.Array, wanted: int | None
) -> Found:
    require_as_indexed(workload, choice)
    used = keys[:wanted]
    entries = choice.entries(used, workload.dataset)
    counts = np.array([each.samples for each in entries], np.int64) if entries else None
    if splits == [VALIDATION] and workload.workflow.evaluation:
        return Found(used, len(keys), counts)
    left_out = choice.left_out([*splits, *[VALIDATION] * workload.workflow.evaluation])
    if unused := keys[len(used) :]:
        examples = tuple(unused[:EXAMPLES].to_pylist())
        left_out = (Skipped("beyond dataset.num_files_train", len(unused), examples), *left_out)
    return Found(used, len(keys), counts, left_out, choice.left_out_share(splits))


def require_as_indexed(workload: Workload, choice: Choice) -> None:
    for key, stated in choice.settings.items():
        given = getattr(workload.dataset, key)
        if f"dataset.{key}" in workload.given_keys and given != stated:
            raise DatasetError(
                f"dataset.{key} is {given}, but the index in {choice.catalog.storage.root} says "
                f"{stated}",
                f"Add --params dataset.{key}={stated}.",
            )


def look_at(
    context: RankContext, location: str, options: StorageOptions, is_own: bool, keys: Sequence[str]
) -> list[int]:
    """The files' sizes, after reading a little of each the way that the run will.

    Files that are the user's own may be empty.
    """
    storage = open_for(context, "storage check", location, options)
    if context.local_rank == 0:
        storage.check(writing=False)
    sizes = [0] * len(keys)

    def look(index: int, lane: Lane) -> None:
        with storage.open(keys[index], lane) as source:
            sizes[index] = source.size
            if source.size:
                source.read(0, 1)
            elif not is_own:
                raise source.damaged("the file is empty")

    for_each(range(len(keys)), look, context.activity)
    return sizes


def open_for(
    context: RankContext, phase: str, location: str, options: StorageOptions | None = None
) -> Storage:
    begin_lookups(context, phase, location)
    return context.open_storage(location, options)


def begin_lookups(context: RankContext, phase: str, location: str) -> None:
    context.activity.begin(phase, 0, [Lane(MIB) for _ in range(_LOOKUP_THREADS)], location)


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
