"""How many samples each listed file holds. Opening them all would warm the storage for the run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from raydlio.config.workload import Workload
from raydlio.dataset.keys import PackedKeys, spaced
from raydlio.dataset.listing import ARRAY_FORMATS, SAMPLE_FILES, measure_files, stated_samples
from raydlio.dataset.shards import ListedFiles
from raydlio.errors import DatasetError
from raydlio.formats.registry import open_format
from raydlio.metrics.progress import Progress
from raydlio.units import counted

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import NDArray

    from raydlio.launch.ranks.group import RankGroup

_ONE_SAMPLE_FORMATS = ("jpeg", "png")
_CONFIRMING_FILES = 8
_SIZE_RATIO = 1.25  # Shards whose sizes are within this factor of each other get the same count.


def count_files(group: RankGroup, workload: Workload, location: str, keys: pa.Array) -> ListedFiles:
    """Files with no samples are left out."""
    import pyarrow as pa

    dataset = workload.dataset
    counts, opened = _Counter(group, workload, location, keys).counts()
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
        for index in np.flatnonzero((counts != dataset.num_samples_per_file) & (counts > 0))[:1]:
            miscounted = keys[index].as_py(), int(counts[index])
    # A real job reads every parquet footer before its first step too.
    warms = opened > SAMPLE_FILES and dataset.format != "parquet"
    return ListedFiles(table, opened if warms else 0, miscounted)


class _Counter:
    def __init__(self, group: RankGroup, workload: Workload, location: str, keys: pa.Array) -> None:
        self._group, self._workload, self._location, self._keys = group, workload, location, keys
        self._files = len(keys)

    def counts(self) -> tuple[NDArray[np.int64], int]:
        """With the number of files that were looked up for them."""
        dataset, files = self._workload.dataset, self._files
        if dataset.format in _ONE_SAMPLE_FORMATS:
            return np.ones(files, np.int64), 0
        if open_format(self._workload).streamed and files > SAMPLE_FILES:
            return self._estimated()
        each = dataset.num_samples_per_file
        is_implied = each == 1 and dataset.format in ARRAY_FORMATS and not dataset.samples_vary
        is_alike = stated_samples(self._workload) or is_implied
        if is_alike and dataset.format != "parquet" and files > _CONFIRMING_FILES:
            *others, last = self._measure(spaced(files, _CONFIRMING_FILES))[:, 0].tolist()
            if set(others) == {each}:  # The last shard is often short.
                return np.append(np.full(files - 1, each, np.int64), last), _CONFIRMING_FILES
        return self._measure(range(files))[:, 0].copy(), files

    def _estimated(self) -> tuple[NDArray[np.int64], int]:
        """A stream's reader spreads whatever count it is given over the file's bytes."""
        sample = self._measure(spaced(self._files, SAMPLE_FILES))
        samples, sizes = sample[:-1].T
        if samples.min() and (not np.ptp(samples) or sizes.max() <= _SIZE_RATIO * sizes.min()):
            alike = np.full(self._files - 1, round(samples.mean()), np.int64)
            return np.append(alike, sample[-1, 0]), SAMPLE_FILES
        sizes = self._measure(range(self._files), counting=False)[:, 1]
        per_byte = sample[:, 0].sum() / max(1, sample[:, 1].sum())
        counts = np.where(sizes, np.maximum(1, np.rint(sizes * per_byte)), 0).astype(np.int64)
        counts[spaced(self._files, SAMPLE_FILES)] = sample[:, 0]
        return counts, self._files

    def _measure(self, indices: list[int] | range, counting: bool = True) -> NDArray[np.int64]:
        shares = np.array_split(np.fromiter(indices, np.int64), self._group.ranks)
        rows = self._group.all(
            measure_files,
            self._workload,
            self._location,
            counting,
            per_rank_args=lambda rank: [PackedKeys.of(self._keys, shares[rank])],
            stage=Progress("counting samples", total=len(indices), unit="files"),
        )
        return np.concatenate(rows)
