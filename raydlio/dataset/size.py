"""How much datagen writes, which a spread, an element type or a format can move far from the
workload's nominal size."""

from __future__ import annotations

import math

from raydlio.config.schema import Dataset
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError
from raydlio.formats.base import Shape
from raydlio.formats.common.shapes import sample_shapes
from raydlio.formats.registry import open_format
from raydlio.units import format_bytes

_SAMPLE_FILES = 1000
_PARQUET_COPIES = 3  # pyarrow holds a row group about three times while it encodes it.
_PARQUET_GROWTH = 1.4  # Dictionary encoding makes columns of random floats this much larger.
_WIDEST_SPREAD = 4  # Times the mean. No side is drawn below 1, so samples then average twice it.


def require_modest_spread(dataset: Dataset) -> None:
    """A preset's spread stays when only its mean is changed. Files that exist may have any."""
    mean, spread = dataset.record_length_bytes, dataset.record_length_bytes_stdev
    if spread > _WIDEST_SPREAD * mean and not dataset.read_only:
        raise ConfigError(
            f"dataset.record_length_bytes_stdev is {format_bytes(spread)}, over {_WIDEST_SPREAD} "
            f"times the dataset.record_length_bytes of {format_bytes(mean)}, so the generated "
            "samples would be far larger than that",
            "Set both, such as with --params dataset.record_length_bytes_stdev=0.",
        )


def generated_bytes(workload: Workload) -> int:
    """The whole dataset's bytes, from its first files."""
    dataset, file_format = workload.dataset, open_format(workload)
    files = dataset.num_files_train + dataset.num_files_eval
    shapes = list(sample_shapes(dataset, range(min(files, _SAMPLE_FILES))))
    sizes = (file_format.file_bytes(shape) or nominal_bytes(dataset, shape) for shape in shapes)
    return sum(sizes) * files // max(1, len(shapes))


def nominal_bytes(dataset: Dataset, shape: Shape) -> int:
    """Of a file whose exact size depends on its content."""
    sample_bytes: float = math.prod(shape) * dataset.item_bytes
    if dataset.format == "parquet" and dataset.parquet.columns:
        sample_bytes = _PARQUET_GROWTH * dataset.sample_bytes
    elif dataset.format == "csv":
        sample_bytes *= 4  # Up to three digits and a comma for a byte.
    return round(sample_bytes * dataset.num_samples_per_file)


def encoding_bytes(dataset: Dataset) -> int:
    """The memory that making one file may take, beyond a few chunks."""
    rows = min(dataset.num_samples_per_file, dataset.parquet.row_group_size)
    return round(_PARQUET_COPIES * rows * dataset.sample_bytes) * (dataset.format == "parquet")
