"""On a rank: the samples and the sizes of a user's files, before the timing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from raydlio.config.workload import Workload
from raydlio.dataset.keys import spaced
from raydlio.dataset.listing import ARRAY_FORMATS, open_for
from raydlio.dataset.sizes import MOST_SIZED_FILES, listed_sizes
from raydlio.errors import DatasetError, NotFoundError, UsageError
from raydlio.formats.base import Count
from raydlio.formats.common.streams import has_generated_name
from raydlio.formats.registry import format_class, open_format
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Source

OUTSIZE = 2

_HEADERLESS_FORMATS = ("jsonl", "csv", "tfrecord", "files")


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


@dataclass(frozen=True)
class Measured:
    files: int
    sample: tuple[SampledFile, ...]
    """In the order of their names, without those that could not be read."""
    errors: tuple[UsageError, ...]
    places: Sequence[int]
    """Of the sample among all the files."""
    sizes: NDArray[np.int64] | None = None
    """Of all the files, where those are known."""

    @property
    def is_counted(self) -> bool:
        """Whether the sample is all of the files, each with its exact count."""
        return len(self.sample) == self.files and all(file.exact for file in self.sample)

    def estimate(self, seen: Sequence[int] | None = None) -> tuple[NDArray[np.float64], float]:
        """Each file's samples, and the relative variance of their sum. `seen` corrects the
        sample's counts. The last shard is often short, so it stands only for itself."""
        seen = [file.samples for file in self.sample] if seen is None else seen
        counts, variance = np.zeros(self.files), 0.0
        if seen and (unseen := self.files - len(seen)):
            typical = slice(-1 if any(seen[:-1]) else None)
            usual, known = np.array(seen[typical]), self.sizes is not None
            sizes = np.ones(self.files, np.int64) if self.sizes is None else self.sizes
            usual_sizes = sizes[self.places[typical]]
            density = usual.sum() / max(1, usual_sizes.sum())
            counts += density * sizes
            if np.ptp(usual):
                spread = np.std(usual - density * usual_sizes, ddof=1) / usual.mean()
                variance = float(spread**2 * (1 / len(usual) + 1 / unseen))
            elif known:  # Shards of one count may well differ in size, but not by this much.
                low, high = usual_sizes.min() / OUTSIZE, usual_sizes.max() * OUTSIZE
                counts[(low <= sizes) & (sizes <= high)] = usual[0]
        counts[self.places] = seen
        return counts, variance


def may_be_empty(workload: Workload, key: str) -> bool:
    """Spark and Beam write no bytes for an empty partition. In other formats that is damage."""
    return workload.dataset.format in _HEADERLESS_FORMATS and not has_generated_name(key)


def is_one_sample(workload: Workload) -> bool:
    """Whether each file counts as one sample."""
    dataset = workload.dataset
    may_be = dataset.format in (*ARRAY_FORMATS, "csv")
    return format_class(dataset.format).one_sample or (dataset.has_one_sample_a_file and may_be)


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


def measure_sample(
    context: RankContext, workload: Workload, location: str, all_keys: Iterable[str], most: int
) -> Measured:
    """Evenly spaced files. Where their sizes or their emptiness show that those miss the bulk of
    the data, others too."""
    keys = list(all_keys)
    places, sizes = spaced(len(keys), most), None
    if most < len(keys) <= MOST_SIZED_FILES:
        sizes = listed_sizes(open_for(context, "listing", location), context.activity, keys)
    if sizes is not None and sizes.max() > OUTSIZE * sizes[places].max():
        places = sorted({*places, int(sizes.argmax())})
    while True:
        sample, errors = sample_files(context, workload, location, [keys[at] for at in places])
        if errors or len(places) == len(keys) or any(file.samples for file in sample):
            place_of = {keys[at]: at for at in places}
            return Measured(len(keys), sample, errors, [place_of[f.key] for f in sample], sizes)
        places = spaced(len(keys), 2 * len(places))
