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
from raydlio.dataset.measuring import Measured, SampledFile
from raydlio.dataset.shards import ListedFiles
from raydlio.errors import DatasetError, UsageError
from raydlio.formats.common.streams import has_generated_name
from raydlio.formats.registry import open_format
from raydlio.metrics.progress import Progress
from raydlio.units import counted

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import NDArray

    from raydlio.launch.ranks.group import RankGroup

_STAGE = "counting samples"
_CONFIRMING_FILES = 8
_AGREEMENT = 0.1  # An estimate this close to the workload's count confirms it.
_STANDARD_ERRORS = 3  # An estimate is lowered by so many, so that the data holds the steps.
_LEAST_KEPT = 0.8


def count_files(
    group: RankGroup, workload: Workload, location: str, found: Found, opens_all: bool
) -> ListedFiles:
    """Files with no samples are left out."""
    import pyarrow as pa

    keys = found.files
    assert isinstance(keys, pa.Array)
    counts, exact, counter = found.counts, True, _Counter(group, workload, location, keys)
    if counts is None:
        counts, exact = counter.counts(opens_all)
    table = pa.table({"key": keys, "samples": counts})
    if len(empty := np.flatnonzero(counts == 0)):
        example = keys[empty[0]].as_py()
        if len(empty) == len(keys):
            raise DatasetError(f"{location}/{example}: the file holds no samples", "Nor do others.")
        group.observer.note(
            f"note: skipping {counted(len(empty), 'file')} with no samples, such as {example}"
        )
        table = table.filter(counts > 0)
    return ListedFiles(table, exact, found.left_out, counter.miscounted)


class _Counter:
    def __init__(self, group: RankGroup, workload: Workload, location: str, keys: pa.Array) -> None:
        self._group, self._workload, self._location, self._keys = group, workload, location, keys
        self._files = len(keys)
        self.miscounted: tuple[str, int] | None = None

    def counts(self, opens_all: bool) -> tuple[NDArray[np.int64], bool]:
        """And whether the ranks can hold the files to them."""
        dataset, files = self._workload.dataset, self._files
        if open_format(self._workload).one_sample:
            return np.ones(files, np.int64), True
        if dataset.format == "parquet":  # A real job reads every footer before its first step too.
            return self._counted(), True
        if self._states_counts(opens_all) and files > _CONFIRMING_FILES:
            *others, last = self._confirming_sample()
            if {file.samples for file in others} == {each := dataset.num_samples_per_file}:
                # The last shard is often short.
                return np.append(np.full(files - 1, each, np.int64), last.samples), True
        if opens_all:
            return self._counted(), True
        keys = PackedKeys.of(self._keys, np.arange(files))
        task = (measuring.measure_sample, self._workload, self._location, keys, SAMPLE_FILES)
        measured = self._group.first(*task, stage=_STAGE)
        self._check(measured.sample, measured.errors)
        if measured.is_counted:
            return np.array([file.samples for file in measured.sample], np.int64), True
        return self._lowered_estimate(measured), False

    def _states_counts(self, opens_all: bool) -> bool:
        """Whether the workload's count is the user's word, and not what `inspect` saw of a few."""
        workload, dataset = self._workload, self._workload.dataset
        if dataset.samples_vary:
            return False
        if dataset.format in ARRAY_FORMATS or measuring.is_one_sample(workload):
            return True
        is_held = has_generated_name(self._keys[0].as_py()) or opens_all
        return bool(stated_samples(workload)) and is_held and not dataset.read_only

    def _lowered_estimate(self, measured: Measured) -> NDArray[np.int64]:
        sample, stated = measured.sample, stated_samples(self._workload) or 0
        seen, errors = [], []
        for file in sample:
            agrees = not file.exact and abs(file.samples - stated) <= _AGREEMENT * stated
            seen.append(stated if agrees else file.samples)
            errors.append(0 if agrees else file.error)
        counts, variance = measured.estimate(seen)
        variance += (math.hypot(*errors) / max(1, sum(seen))) ** 2
        kept = np.full(self._files, max(_LEAST_KEPT, 1 - _STANDARD_ERRORS * math.sqrt(variance)))
        kept[[place for place, file in zip(measured.places, sample, strict=True) if file.exact]] = 1
        rounded = np.diff(np.floor(np.cumsum(counts * kept) + 1e-3), prepend=0)
        return np.asarray(np.maximum(rounded, counts > 0), np.int64)

    def _confirming_sample(self) -> Sequence[SampledFile]:
        keys = self._keys.take(spaced(self._files, _CONFIRMING_FILES)).to_pylist()
        task = (measuring.sample_files, self._workload, self._location, keys)
        sample, errors = self._group.first(*task, stage=_STAGE)
        self._check(sample, errors)
        return sample

    def _check(self, sample: Sequence[SampledFile], errors: Sequence[UsageError]) -> None:
        """Raises the first error, and notes an array whose count is not the workload's."""
        if errors:
            raise errors[0]
        stated = stated_samples(self._workload)
        if stated and self._workload.dataset.format in ARRAY_FORMATS:
            others = ((f.key, f.samples) for f in sample if f.samples not in (0, stated))
            self.miscounted = next(others, None)

    def _counted(self) -> NDArray[np.int64]:
        shares = np.array_split(np.arange(self._files), self._group.ranks)
        rows = self._group.all(
            measuring.count_samples,
            self._workload,
            self._location,
            per_rank_args=lambda rank: [PackedKeys.of(self._keys, shares[rank])],
            stage=Progress(_STAGE, total=self._files, unit="files"),
        )
        return np.concatenate(rows)
