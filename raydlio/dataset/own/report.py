"""What `inspect` says of a dataset: its size, what would slow a job, and what was assumed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from raydlio.config.workload import Workload
from raydlio.dataset.own.catalog import Skipped, about
from raydlio.dataset.own.sampling import DatasetSurvey
from raydlio.output.text import table
from raydlio.results.base import ResultWarning
from raydlio.units import KIB, MIB, counted, format_bytes

_TINY_BYTES = 256 * KIB  # Below this, opening a file takes longer than reading it from a server.
_MANY_FILES = 1000
_HUGE_GROUP_BYTES = 256 * MIB
_UNEVEN_FACTOR = 4
_USUAL_RANKS = 8  # One host's, where no number is given.
_READ_BY_POSITION = ("tokens", "indexed_binary", "mmap_indexed_binary", "hdf5", "mds", "litdata")


@dataclass(frozen=True, kw_only=True)
class SplitSize:
    files: int
    samples: int
    bytes: int
    exact: bool
    """False if `samples` or `bytes` is an estimate. The files are always counted."""
    samples_exact: bool = False


@dataclass(frozen=True, kw_only=True)
class Spread:
    min: int
    median: int
    max: int


@dataclass(frozen=True, kw_only=True)
class Inspection(SplitSize):
    """The figures at the top are those of the training split."""

    data_dir: str
    format: str
    training_split: str
    splits: dict[str, SplitSize]
    files_sampled: int
    file_bytes: Spread
    sample_bytes: Spread
    """The mean of each sampled file, as it is stored."""
    skipped: tuple[Skipped, ...]
    warnings: tuple[ResultWarning, ...]
    workload: dict[str, Any]
    """For `Workload.from_dict`. It has a batch size and a step time only if they were given."""


def size_text(size: SplitSize) -> str:
    samples = "about " * (not size.samples_exact) + counted(size.samples, "sample")
    size_bytes = "about " * (not size.exact) + format_bytes(size.bytes)
    return f"{counted(size.files, 'file')}, {samples}, {size_bytes}"


def skipped_text(skipped: Skipped) -> str:
    size = "" if skipped.bytes is None else f", {about(skipped.files)}{format_bytes(skipped.bytes)}"
    names = ", ".join(skipped.examples) + ", ..." * (skipped.files > len(skipped.examples))
    return f"{counted(skipped.files, 'file')}{size}, {skipped.reason}: {names}"


def inspection_summary(found: Inspection) -> str:
    rows = [
        (name.title(), size_text(size) + " (a run reads these)" * (name == found.training_split))
        for name, size in found.splits.items()
    ]
    for name, spread in (("File size", found.file_bytes), ("Sample size", found.sample_bytes)):
        low, middle, high = map(format_bytes, (spread.min, spread.median, spread.max))
        rows.append((name, middle if low == high else f"{low} to {high}, median {middle}"))
    if not found.exact:
        basis = counted(found.files_sampled, "training file")
        rows.append(
            (
                "Estimated",
                f"{'samples and ' * (not found.samples_exact)}sizes, from a look at {basis}",
            )
        )
    for each in found.skipped:
        rows.append(("Skipped", skipped_text(each)))
    lines = [f"{found.data_dir}: {found.format}", table(rows, "  ")]
    return "\n".join([*lines, *(f"warning: {each.message}" for each in found.warnings)])


def layout_warnings(
    found: DatasetSurvey, workload: Workload, ranks: int | None
) -> Iterator[ResultWarning]:
    split, dataset = found.splits[found.training], workload.dataset
    files = [file for file in split.sample if file.samples]
    usual_bytes = median(file.size_bytes for file in files)
    if errors := [error for each in found.splits.values() for error in each.errors]:
        yield ResultWarning(
            "damaged_files",
            f"{len(errors):,} of the sampled files cannot be read, such as {errors[0].message}. "
            "A run stops at such a file; a glob can leave it out.",
        )
    if empty := [file.key for file in split.sample if not file.samples]:
        yield ResultWarning(
            "empty_files",
            f"A run skips files that hold no samples, such as {empty[0]}.",
        )
    if usual_bytes < _TINY_BYTES and split.files >= _MANY_FILES:
        yield ResultWarning(
            "tiny_files",
            f"The files are tiny ({format_bytes(usual_bytes)}), so the storage's opens a second "
            "will count for more than its bandwidth. Shards of 100 MiB or more avoid that.",
        )
    group_bytes = max(file.size_bytes * file.block_samples / file.samples for file in files)
    if dataset.format == "parquet" and group_bytes > _HUGE_GROUP_BYTES:
        yield ResultWarning(
            "huge_row_groups",
            f"Row groups are up to {format_bytes(group_bytes)}. A loader reads and holds a whole "
            "one in each worker before it has a sample.",
        )
    if dataset.num_samples_per_file > 1 and dataset.format not in _READ_BY_POSITION:
        workers, asked = max(workload.reader.read_threads, 1), ranks or _USUAL_RANKS
        if split.files < asked * workers:
            yield ResultWarning(
                "few_shards",
                f"Too few shards: {split.files:,}, where {counted(asked, 'rank')} with "
                f"{counted(workers, 'worker')} each need {asked * workers:,}. A loader that deals "
                "out whole files leaves workers idle; raydlio divides files among them.",
            )
        if (largest := max(file.size_bytes for file in files)) > _UNEVEN_FACTOR * usual_bytes:
            yield ResultWarning(
                "uneven_shards",
                f"Shards are up to {format_bytes(largest)}, and the median is "
                f"{format_bytes(usual_bytes)}. Ranks that get whole files run out unevenly.",
            )


def assumptions(found: DatasetSurvey, workload: Workload) -> Iterator[ResultWarning]:
    dataset = workload.dataset
    if found.is_generated:
        return
    if found.array_rows > 1:
        yield ResultWarning(
            "assumed_sample",
            f"Each file counts as one sample. If its {found.array_rows:,} rows are samples, add "
            f"--params dataset.num_samples_per_file={found.array_rows}.",
        )
    if "format" in found.assumed:
        example = found.splits[found.training].sample[0].key
        yield ResultWarning(
            "assumed_sample",
            f"raydlio does not know files such as {example}, so each counts as one sample. If "
            "they hold many, name their format with --params dataset.format=NAME, or use --loader.",
        )
    elif found.assumed:
        advice = {"record_dims": "'dataset.record_dims=[8192]'"}
        advice["record_element_type"] = "dataset.record_element_type=uint32"
        yield ResultWarning(
            "assumed_sample",
            f"A sample is taken to be {math.prod(dataset.record_dims):,} tokens of "
            f"{dataset.record_element_type}. To change that, add for example "
            f"--params {' '.join(advice[key] for key in found.assumed)}."
            + " If each file is one sample, add dataset.format=files."
            * found.guesses_counts,
        )
