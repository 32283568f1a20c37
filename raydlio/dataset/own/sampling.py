"""Surveys a dataset from one rank: one listing, and a small fixed sample of its files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raydlio.config.workload import Workload
from raydlio.dataset.keys import SAMPLE_FILES, spaced
from raydlio.dataset.listing import (
    ARRAY_FORMATS,
    begin_listing,
    catalog_of,
    nothing_found,
    require_as_indexed,
)
from raydlio.dataset.manifest import load_manifest
from raydlio.dataset.measuring import (
    Measured,
    SampledFile,
    is_one_sample,
    measure_sample,
    sample_files,
)
from raydlio.dataset.own.catalog import Skipped
from raydlio.dataset.own.choice import FILES, Choice, choose
from raydlio.dataset.own.naming import MEDIA_OF, TRAIN
from raydlio.errors import DatasetError, StorageError, UsageError
from raydlio.rank.context import RankContext

_OTHER_SPLITS_FILES = 8
_NO_AXIS_IS_THIS_LONG = 2**31 - 1
_USUAL_TOKENS: dict[str, Any] = {"record_dims": [2048], "record_element_type": "uint16"}


@dataclass(frozen=True)
class SampledSplit:
    files: int
    sample: tuple[SampledFile, ...]
    """In the order of their names, without those that could not be read."""
    errors: tuple[UsageError, ...]
    samples: int
    size_bytes: int
    samples_exact: bool
    bytes_exact: bool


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
    assumed: tuple[str, ...]
    """The settings that neither the files nor the user gave."""

    @property
    def guesses_counts(self) -> bool:
        return "record_element_type" in self.assumed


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
    named = given.dataset.format if "dataset.format" in given.given_keys else None
    catalog = catalog_of(context, storage, given, named)
    if not (choice := choose(catalog, given, named)):
        hint = "Check the folder. To read one of those files anyway, give its path."
        raise nothing_found(catalog, storage.uri(pattern or ""), "no data", hint)
    require_as_indexed(given, choice)
    name, training = choice.format, choice.splits.required_training()
    settings = choice.settings | settings | {"format": name}
    usual = _USUAL_TOKENS if name == "tokens" or "record_element_type" in choice.settings else {}
    assumed = [k for k in usual if k not in settings and f"dataset.{k}" not in given.given_keys]
    is_known = all(group.ending in MEDIA_OF for group in choice.splits.groups(training))
    assumed += ["format"] * (name == FILES and not (named or is_known))
    settings = usual | settings | ({} if manifest else {"read_only": True})
    probing = _with_defaults(workload, settings)
    # With the default of one sample a file, these formats do not look inside.
    looking_inside = _with_defaults(probing, {"num_samples_per_file": _NO_AXIS_IS_THIS_LONG})
    probing = looking_inside if name == "csv" else probing

    title = training[0] if len(training) == 1 else TRAIN
    splits = {title: _sample(context, probing, location, choice, training, SAMPLE_FILES)}
    for split in choice.splits.names:
        if split not in training:
            splits[split] = _sample(
                context, probing, location, choice, [split], _OTHER_SPLITS_FILES
            )
    rows = 0
    if name in ARRAY_FORMATS and looking_inside != probing:
        first = [file.key for file in splits[title].sample[:1]]
        rows = sum(f.samples for f in sample_files(context, looking_inside, location, first)[0])
    skipped = choice.left_out(choice.splits.names)
    return DatasetSurvey(
        location, settings, bool(manifest), splits, title, skipped, rows, tuple(assumed)
    )


def _with_defaults(workload: Workload, settings: dict[str, Any]) -> Workload:
    """Sets only the dataset keys that the user did not give."""
    keys = {f"dataset.{key}": value for key, value in settings.items()}
    return workload.override({k: v for k, v in keys.items() if k not in workload.given_keys})


def _is_file(context: RankContext, location: str) -> bool:
    folder, _, name = location.rpartition("/")
    context.activity.begin("listing")
    if os.path.isfile(location):
        return True
    if "." in name and not folder.endswith(":/") and not os.path.isdir(location):
        with contextlib.suppress(StorageError):  # The listing will say what is wrong.
            return bool(context.open_storage(folder or "/").size(name))
    return False


def _sample(
    context: RankContext,
    workload: Workload,
    location: str,
    choice: Choice,
    splits: Sequence[str],
    most: int,
) -> SampledSplit:
    keys = choice.keys(splits)
    entries, is_single = choice.entries(keys, workload.dataset), is_one_sample(workload)
    if entries or is_single:
        places = spaced(len(keys), most)
        counts = [entries[place].samples for place in places] if entries else None
        chosen = keys.take(places).to_pylist()
        sample, errors = sample_files(context, workload, location, chosen, counts)
        found = Measured(len(keys), sample, errors, places[len(errors) :])
        samples = sum(each.samples or 0 for each in entries) if entries else len(keys)
        is_counted = True
    else:
        found = measure_sample(context, workload, location, keys.to_pylist(), most)
        samples = round(found.estimate()[0].sum())
        is_counted = found.is_counted
    size_bytes = sum(each.size_bytes or 0 for each in entries or ())
    size_bytes = size_bytes if found.sizes is None else int(found.sizes.sum())
    is_weighed = bool(size_bytes) or len(found.sample) == len(keys)
    groups = choice.splits.groups(splits)
    if is_single and len(choice.catalog.groups) > len(groups):  # They were weighed to be chosen.
        size_bytes = choice.catalog.weigh(groups)
    size_bytes = size_bytes or round(found.estimate([f.size_bytes for f in found.sample])[0].sum())
    is_counted = is_counted and not found.errors
    return SampledSplit(
        len(keys), found.sample, found.errors, samples, size_bytes, is_counted, is_weighed
    )
