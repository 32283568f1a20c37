"""Surveys a dataset from one rank: one listing, and a small fixed sample of its files."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from raydlio.config.workload import Workload
from raydlio.dataset.keys import spaced
from raydlio.dataset.listing import (
    ARRAY_FORMATS,
    SAMPLE_FILES,
    begin_listing,
    end_listing,
    is_empty_shard,
    open_for,
)
from raydlio.dataset.manifest import load_manifest
from raydlio.dataset.own.catalog import Catalog, Skipped, endings_of, listed
from raydlio.dataset.own.naming import TRAIN
from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.formats import registry
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Source, join_key

if TYPE_CHECKING:
    import pyarrow as pa

_OTHER_SPLITS_FILES = 8
_NO_AXIS_IS_THIS_LONG = 2**31 - 1
# What a format needs to be told, where its files do not say.
_ASSUMED: dict[str, dict[str, Any]] = {
    "tokens": {"record_dims": [2048], "record_element_type": "uint16"}
}


@dataclass(frozen=True)
class SampledFile:
    key: str
    size_bytes: int
    samples: int
    exact: bool
    block_samples: int
    """In its largest block that is read as one, such as a row group."""


@dataclass(frozen=True)
class SampledSplit:
    files: int
    sample: tuple[SampledFile, ...]
    """In the order of their names, without those that could not be read."""
    errors: tuple[str, ...]


@dataclass(frozen=True)
class DatasetSurvey:
    root: str
    settings: dict[str, Any]
    """The keys of `dataset` that were found or assumed before any file was opened."""
    is_generated: bool
    splits: dict[str, SampledSplit]
    training: str
    skipped: tuple[Skipped, ...]
    array_rows: int
    """The first axis of a file that counts as one sample."""


def survey(context: RankContext, workload: Workload, location: str) -> DatasetSurvey | DatasetError:
    """An error in the layout is returned, not raised, since the rank has not failed."""
    try:
        return _survey(context, workload, location)
    except DatasetError as error:
        return error


def _survey(context: RankContext, workload: Workload, location: str) -> DatasetSurvey:
    settings: dict[str, Any] = {}
    if not (pattern := workload.dataset.file_pattern) and _is_file(context, location):
        location, _, pattern = location.rpartition("/")
        location, settings["file_pattern"] = location or "/", pattern
    storage = begin_listing(context, location)
    if manifest := None if pattern else load_manifest(storage):
        settings |= manifest.dataset
    given = _with_defaults(workload, settings)
    is_named = "dataset.format" in given.given_keys
    plugins = entry_points(group=registry.GROUP).names
    formats = [given.dataset.format] if is_named else [*registry.BUILT_IN, *sorted(plugins)]
    place = join_key(location, pattern) if pattern else location
    keys = listed(storage, pattern, context.activity)
    catalog = Catalog(keys, endings_of(formats), given.dataset, place)
    end_listing(context)
    name = settings["format"] = catalog.only_format()
    training = catalog.training_splits(name, strict=True)
    settings = _ASSUMED.get(name, {}) | settings
    probing = _with_defaults(workload, settings)
    # With the default of one sample a file, these formats do not look inside.
    looking_inside = _with_defaults(probing, {"num_samples_per_file": _NO_AXIS_IS_THIS_LONG})
    probing = looking_inside if name == "csv" else probing

    title = training[0] if len(training) == 1 else TRAIN
    splits = {
        title: _sample(context, probing, location, catalog.keys(name, training), SAMPLE_FILES)
    }
    for split in catalog.splits(name):
        if split not in training:
            others = catalog.keys(name, [split])
            splits[split] = _sample(context, probing, location, others, _OTHER_SPLITS_FILES)
    rows = 0
    if name in ARRAY_FORMATS and looking_inside != probing:
        first = [file.key for file in splits[title].sample[:1]]
        rows = sum(file.samples for file in _describe(context, looking_inside, location, first)[0])
    return DatasetSurvey(location, settings, bool(manifest), splits, title, catalog.skipped(), rows)


def _with_defaults(workload: Workload, settings: dict[str, Any]) -> Workload:
    """Sets only the dataset keys that the user did not give."""
    keys = {f"dataset.{key}": value for key, value in settings.items()}
    return workload.override({k: v for k, v in keys.items() if k not in workload.given_keys})


def _is_file(context: RankContext, location: str) -> bool:
    folder, _, name = location.rpartition("/")
    context.activity.begin("listing")
    if "." in name and not folder.endswith(":/") and not os.path.isdir(location):
        with contextlib.suppress(StorageError):  # The listing will say what is wrong.
            return bool(context.open_storage(folder or "/").size(name))
    return False


def _sample(
    context: RankContext, workload: Workload, location: str, keys: pa.Array, most: int
) -> SampledSplit:
    chosen = keys.take(spaced(len(keys), most)).to_pylist()
    return SampledSplit(len(keys), *_describe(context, workload, location, chosen))


def _describe(
    context: RankContext, workload: Workload, location: str, keys: list[str]
) -> tuple[tuple[SampledFile, ...], tuple[str, ...]]:
    storage, file_format = open_for(context, "sampling", location), registry.open_format(workload)
    found: dict[str, SampledFile] = {}
    errors: list[str] = []

    def describe(source: Source) -> SampledFile:
        if is_empty_shard(workload, source):
            return SampledFile(source.key, 0, 0, True, 0)
        samples, exact = file_format.estimate_samples(source)
        edges = [*file_format.block_starts(source, False), samples]
        block = max((stop - start for start, stop in pairwise(edges)), default=0)
        return SampledFile(source.key, source.size, samples, exact, block)

    def look(key: str, lane: Lane) -> None:
        try:
            with storage.open(key, lane) as source:
                found[key] = describe(source)
                if workload.reader.evict and storage.evicts:
                    source.evict()
        except (DatasetError, NotFoundError) as error:
            lane.busy_since = 0.0
            errors.append(error.message)

    for_each(keys, look, context.activity)
    return tuple(found[key] for key in keys if key in found), tuple(sorted(errors))
