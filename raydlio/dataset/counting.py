"""How many samples each listed file holds. Opening them all would warm the storage for the run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from raydlio.config.workload import Workload
from raydlio.dataset import measuring
from raydlio.dataset.keys import SAMPLE_FILES, PackedKeys, spaced
from raydlio.dataset.listing import ARRAY_FORMATS, Found, stated_samples
from raydlio.dataset.measuring import SampledFile
from raydlio.dataset.shards import ListedFiles
from raydlio.errors import DatasetError
from raydlio.formats.common.streams import has_generated_name
from raydlio.formats.registry import open_format
from raydlio.metrics.progress import Progress
from raydlio.units import counted

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import NDArray

    from raydlio.launch.ranks.group import RankGroup

_CONFIRMING_FILES = 8
_AGREEMENT = 0.1  # An estimate this close to the workload's count confirms it.
_STANDARD_ERRORS = 3  # An estimate is lowered by so many, so that the data holds the steps.
_LEAST_KEPT = 0.8


def count_files(
    group: RankGroup, workload: Workload, location: str, found: Found, opens_all: bool
) -> ListedFiles:
    """Files with no samples are left out."""
    import pyarrow as pa

    dataset, keys = workload.dataset, found.files
    assert isinstance(keys, pa.Array)
    counts, exact = found.counts, True
    if counts is None:
        counts, exact = _Counter(group, workload, location, keys).counts(opens_all)
    table, miscounted = pa.table({"key": keys, "samples": counts}), None
    if len(empty := np.flatnonzero(counts == 0)):
        example = keys[empty[0]].as_py()
        if len(empty) == len(keys):
            raise DatasetError(f"{location}/{example}: the file holds no samples", "Nor do others.")
        group.observer.note(
            f"note: skipping {counted(len(empty), 'file')} with no samples, such as {example}"
        )
        table = table.filter(counts > 0)
    if stated_samples(workload) and dataset.format in ARRAY_FORMATS:
        differing = np.flatnonzero((counts != dataset.num_samples_per_file) & (counts > 0))
        for index in (i for i in differing if exact or i in spaced(len(keys), SAMPLE_FILES)):
            miscounted = keys[index].as_py(), int(counts[index])
            break
    return ListedFiles(table, exact, found.left_out, miscounted)


class _Counter:
    def __init__(self, group: RankGroup, workload: Workload, location: str, keys: pa.Array) -> None:
        self._group, self._workload, self._location, self._keys = group, workload, location, keys
        self._files = len(keys)

    def counts(self, opens_all: bool) -> tuple[NDArray[np.int64], bool]:
        """And whether the ranks can hold the files to them."""
        dataset, files = self._workload.dataset, self._files
        if open_format(self._workload).one_sample:
            return np.ones(files, np.int64), True
        if dataset.format == "parquet":  # A real job reads every footer before its first step too.
            return self._counted(), True
        if self._states_counts(opens_all) and files > _CONFIRMING_FILES:
            *others, last = self._sample(_CONFIRMING_FILES)
            if {file.samples for file in others} == {each := dataset.num_samples_per_file}:
                # The last shard is often short.
                return np.append(np.full(files - 1, each, np.int64), last.samples), True
        if opens_all:
            return self._counted(), True
        sample = self._sample(SAMPLE_FILES)
        if len(sample) == files and all(file.exact for file in sample):
            return np.array([file.samples for file in sample], np.int64), True
        return self._estimated(sample), False

    def _states_counts(self, opens_all: bool) -> bool:
        """Whether the workload's count is the user's word, and not what `inspect` saw of a few."""
        workload, dataset = self._workload, self._workload.dataset
        if dataset.samples_vary:
            return False
        is_one_table = dataset.format == "csv" and dataset.num_samples_per_file == 1
        if dataset.format in ARRAY_FORMATS or is_one_table:
            return True
        is_held = has_generated_name(self._keys[0].as_py()) or opens_all
        return bool(stated_samples(workload)) and is_held and not dataset.read_only

    def _estimated(self, sample: Sequence[SampledFile]) -> NDArray[np.int64]:
        """The files outside the sample are taken to be like those in it, the last one aside."""
        places, stated = spaced(self._files, SAMPLE_FILES), stated_samples(self._workload) or 0
        agree = [not f.exact and abs(f.samples - stated) <= _AGREEMENT * stated for f in sample]
        seen = np.array([stated if ok else f.samples for f, ok in zip(sample, agree, strict=True)])
        error = math.hypot(*(f.error for f, ok in zip(sample, agree, strict=True) if not ok))
        counts, variance = np.zeros(self._files), (error / max(1, seen.sum())) ** 2
        if unseen := self._files - len(sample):
            listed = self._sizes() if np.ptp(seen[:-1]) else None
            sizes = np.ones(self._files, np.int64) if listed is None else listed
            usual, usual_sizes = seen[:-1], sizes[places[:-1]]
            density = usual.sum() / max(1, usual_sizes.sum())
            spread = np.std(usual - density * usual_sizes, ddof=1) / max(1, usual.mean())
            variance += spread**2 * (1 / len(usual) + 1 / unseen)
            counts = density * sizes
        counts[places] = seen
        kept = np.full(self._files, max(_LEAST_KEPT, 1 - _STANDARD_ERRORS * math.sqrt(variance)))
        kept[[place for place, file in zip(places, sample, strict=True) if file.exact]] = 1
        rounded = np.diff(np.floor(np.cumsum(counts * kept) + 1e-3), prepend=0)
        return np.asarray(np.maximum(rounded, counts > 0), np.int64)

    def _sample(self, most: int) -> Sequence[SampledFile]:
        keys = self._keys.take(spaced(self._files, most)).to_pylist()
        task = (measuring.sample_files, self._workload, self._location, keys)
        sample, errors = self._group.first(*task, stage="counting samples")
        for error in errors:
            raise error
        return sample

    def _sizes(self) -> NDArray[np.int64] | None:
        keys = PackedKeys.of(self._keys, np.arange(self._files))
        return self._group.first(measuring.listed_sizes, self._location, keys, stage="listing")

    def _counted(self) -> NDArray[np.int64]:
        shares = np.array_split(np.arange(self._files), self._group.ranks)
        rows = self._group.all(
            measuring.count_samples,
            self._workload,
            self._location,
            per_rank_args=lambda rank: [PackedKeys.of(self._keys, shares[rank])],
            stage=Progress("counting samples", total=self._files, unit="files"),
        )
        return np.concatenate(rows)
