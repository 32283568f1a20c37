"""What a generated dataset's files should hold, for the check of the bytes that a run reads."""

from __future__ import annotations

import platform
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from raydlio.config.workload import Workload
from raydlio.dataset.listing import manifest_found
from raydlio.dataset.recipe import DatasetRecipe
from raydlio.formats.registry import BUILT_IN
from raydlio.rank.byte_check import Originals
from raydlio.rank.byte_samples import ByteSampler
from raydlio.storage.base import Chunk
from raydlio.units import KIB
from raydlio.workspace.record import LeaseRecord

if TYPE_CHECKING:
    from raydlio.config.schema import Dataset
    from raydlio.launch.ranks.group import RankGroup

_LIBRARIES = {"arrow": ("pyarrow",), "hdf5": ("h5py",), "parquet": ("pyarrow",)}
_COMPRESSORS = ("zlib-ng", "backports.zstd")
# How many times longer than plain noise a sample's bytes take to generate.
_SLOWNESS = {"arrow": 2, "csv": 8, "jsonl": 4, "png": 2}
_COMPRESSING_SLOWNESS = {"none": 1, "bz2": 256, "xz": 1024}
_LIBRARY_SLOWNESS = 64  # Of the other methods, and of pyarrow's Parquet encoder.
_SAMPLE_COST_BYTES = {"jsonl": 4 * KIB, "tfrecord": 2 * KIB, "webdataset": 128 * KIB}


@dataclass(frozen=True, kw_only=True)
class DatasetOriginals(Originals):
    record: LeaseRecord

    advice = (
        "`raydlio verify` lists all such files. Move them away, and `raydlio datagen` with the "
        "same workload writes them again. If they are your own, add "
        "--params dataset.read_only=true."
    )

    def content(self, key: str) -> Iterable[Chunk] | None:
        return self._recipe.content(key)

    def sampler(self) -> ByteSampler:
        dataset = self._dataset
        file_bytes = round(dataset.num_samples_per_file * dataset.sample_bytes)
        slowness = _slowness(dataset)
        # An Arrow stream begins with a whole record batch.
        return ByteSampler(file_bytes, slowness, slowness <= 2 and dataset.format != "arrow")

    def is_exact(self) -> bool:
        """Another package's format need not give the same bytes twice."""
        dataset = self._dataset
        return dataset.format in BUILT_IN and self._recipe.encoders == encoders_of(dataset)

    @cached_property
    def _recipe(self) -> DatasetRecipe:
        return DatasetRecipe(**self.record.recipe or {})

    @cached_property
    def _dataset(self) -> Dataset:
        return Workload.from_dict({"dataset": self._recipe.dataset}).dataset


def originals_of(
    group: RankGroup, location: str, records: Sequence[LeaseRecord]
) -> DatasetOriginals | None:
    """After `find_files`. None unless that went by the manifest.

    The records alone are not enough: `rm -r *` spares them, and other files may have come since.
    """
    manifest = group.first(manifest_found) if records else None
    own = [r for r in records if manifest and (r.recipe or {}).get("dataset") == manifest.dataset]
    if not own:
        return None
    return DatasetOriginals(
        location=location,
        written_until=max(record.ended_at or 0 for record in own),
        record=max(own, key=lambda record: record.began_at or 0),
    )


def encoders_of(dataset: Dataset) -> str:
    """All that decides this dataset's bytes on this host, besides raydlio and the manifest."""
    found = [f"{name} {_version(name)}" for name in _LIBRARIES.get(dataset.format, ())]
    if dataset.compression != "none":
        found += [f"{name} {_version(name)}" for name in _COMPRESSORS]
        found += [f"Python {platform.python_version()}", f"zlib {zlib.ZLIB_RUNTIME_VERSION}"]
        found += [f"level {dataset.compression_level}"]
    return ", ".join(found)


def _slowness(dataset: Dataset) -> int:
    columns = dataset.parquet.columns if dataset.format == "parquet" else ()
    if any(column.dtype in ("string", "binary", "bool") for column in columns):
        return _LIBRARY_SLOWNESS
    framing = int(_SAMPLE_COST_BYTES.get(dataset.format, 0) / max(1, dataset.sample_bytes))
    compressing = _COMPRESSING_SLOWNESS.get(dataset.compression, _LIBRARY_SLOWNESS)
    return _SLOWNESS.get(dataset.format, 1) * compressing + framing


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "none"
