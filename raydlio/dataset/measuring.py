"""On a rank: the samples and the sizes of a user's files, before the timing."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from raydlio.config.locations import is_object_location
from raydlio.config.workload import Workload
from raydlio.dataset.listing import open_for
from raydlio.errors import DatasetError, NotFoundError, UsageError
from raydlio.formats.base import Count
from raydlio.formats.common.streams import has_generated_name
from raydlio.formats.registry import open_format
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Source

_HEADERLESS_FORMATS = ("jsonl", "csv", "tfrecord", "files")
_TIMED_LOOKUPS = 9
_FROM_MEMORY_S = 50e-6  # No server and no disk answers this soon.


@dataclass(frozen=True)
class SampledFile:
    key: str
    size_bytes: int
    samples: int
    exact: bool = True
    error: float = 0.0
    """The standard error of `samples`."""
    block_samples: int = 0
    """In its largest block that is read as one, such as a row group."""


def may_be_empty(workload: Workload, key: str) -> bool:
    """Spark and Beam write no bytes for an empty partition. In other formats that is damage."""
    return workload.dataset.format in _HEADERLESS_FORMATS and not has_generated_name(key)


def sample_files(
    context: RankContext,
    workload: Workload,
    location: str,
    keys: Sequence[str],
    counts: Sequence[int | None] | None = None,
) -> tuple[tuple[SampledFile, ...], tuple[UsageError, ...]]:
    """The files that can be read, and the others' errors. An index may have given their counts."""
    storage, file_format = open_for(context, "sampling", location), open_format(workload)
    known = dict(zip(keys, counts or (), strict=False))
    found: dict[str, SampledFile] = {}
    errors: dict[str, UsageError] = {}

    def describe(source: Source) -> SampledFile:
        if not source.size and may_be_empty(workload, source.key):
            return SampledFile(source.key, 0, int(file_format.one_sample))
        if error := source.pointer_error():
            raise error
        stated = known.get(source.key)
        count = file_format.estimate_samples(source) if stated is None else Count(stated, True)
        edges = [*file_format.block_starts(source, False), count.samples]
        block = max((stop - start for start, stop in pairwise(edges)), default=0)
        return SampledFile(source.key, source.size, *count, block)

    def look(key: str, lane: Lane) -> None:
        try:
            with storage.open(key, lane) as source:
                found[key] = describe(source)
                if workload.reader.evict and storage.evicts:
                    source.evict()
        except (DatasetError, NotFoundError) as error:
            lane.busy_since, errors[key] = 0.0, error

    for_each(keys, look, context.activity)
    return tuple(found[k] for k in keys if k in found), tuple(errors[k] for k in sorted(errors))


def count_samples(
    context: RankContext, workload: Workload, location: str, keys: Iterable[str]
) -> NDArray[np.int64]:
    """Opens every one of the files."""
    storage, file_format = open_for(context, "counting samples", location), open_format(workload)
    keys = list(keys)
    counts = np.zeros(len(keys), np.int64)

    def count(index: int, lane: Lane) -> None:
        with storage.open(keys[index], lane) as source:
            if not (samples := file_format.count_samples(source)) and (
                error := source.pointer_error()
            ):
                raise error
            counts[index] = samples
            if workload.reader.evict and storage.evicts:
                source.evict()

    for_each(range(len(keys)), count, context.activity)
    return counts


def listed_sizes(
    context: RankContext, location: str, keys: Iterable[str]
) -> NDArray[np.int64] | None:
    """The files' sizes, if a listing brings them along: an object store's does, and a filesystem's
    may leave them in the host's memory. None where asking would warm the run's own look-ups."""
    storage, keys = open_for(context, "listing", location), list(keys)
    if is_object_location(location):
        sizes: dict[str, int | None] = dict.fromkeys(keys)
        for key, status in storage.walk():
            context.activity.done += 1
            if status and key in sizes:
                sizes[key] = status.size_bytes
        return None if None in sizes.values() else np.fromiter(sizes.values(), np.int64)

    def size(key: str) -> int:
        context.activity.done += 1
        return storage.size(key) or 0

    def lookup_s(key: str) -> float:
        began = perf_counter()
        size(key)
        return perf_counter() - began

    # At random, since an earlier trial has looked up its own choice.
    if median(map(lookup_s, random.choices(keys, k=_TIMED_LOOKUPS))) > _FROM_MEMORY_S:
        return None
    return np.fromiter(map(size, keys), np.int64)
