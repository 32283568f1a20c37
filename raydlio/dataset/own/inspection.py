"""`inspect`: what is in a dataset, and the workload that reads it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median, pstdev
from typing import TYPE_CHECKING, Any

from raydlio.config import origin
from raydlio.config.locations import NULL, PathLike, data_location
from raydlio.config.masking import MASK
from raydlio.config.parsing.keys import flatten
from raydlio.config.settings import option, verb
from raydlio.config.value_types import HowMany
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import StepSettings
from raydlio.dataset.keys import SAMPLE_FILES
from raydlio.dataset.own.globs import split_glob
from raydlio.dataset.own.read_only import no_advice_to_write
from raydlio.dataset.own.report import (
    Inspection,
    SplitSize,
    Spread,
    assumptions,
    layout_warnings,
    size_text,
)
from raydlio.dataset.own.sampling import DatasetSurvey, SampledSplit, survey
from raydlio.errors import DatasetError, UsageError
from raydlio.formats.records.offset_table import OffsetTableFormat
from raydlio.formats.registry import format_class
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Progress
from raydlio.runner.first_host import on_first_host
from raydlio.storage.base import RESTORE, join_key
from raydlio.storage.registry import storage_class

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_USUAL_READER = {"reader.read_threads": 4, "reader.file_shuffle": "seed"}
_SAVED_HEADER = "# Written by `raydlio inspect`.\n"


class InspectSettings(StepSettings, Launch, group="dataset"):
    data_dir: PathLike = option(
        "a folder, a quoted glob or s3://bucket/prefix", kw_only=False, metavar="D"
    )
    save: PathLike | None = option(
        "write a workload for --config", default=None, metavar="FILE.yaml"
    )
    num_accelerators: HowMany | None = option(
        "judge the shards for this many ranks", default=None, flags="--* -na"
    )


@verb(InspectSettings)
def inspect(settings: InspectSettings) -> Inspection:
    """List a folder, a glob or one file from the first host, and look at a sample of the files.

    `params` win over what is found.
    """
    given = with_glob(settings.changed(Workload()), settings.data_dir)
    if saved := Path(origin.output_path(settings.save)).expanduser() if settings.save else None:
        _require_savable(saved)
        origin.used().continued += [origin.at_origin(saved)] if saved.is_file() else []
    found = _inspect(given, settings.data_dir, settings, settings.num_accelerators)
    if saved:
        _save(found, saved)
    return found


def own_workload(
    changed: Callable[[Workload], Workload],
    data_dir: PathLike | None,
    launch: Launch,
    ranks: int | None,
    keep_cluster: contextlib.ExitStack,
) -> Workload:
    """The workload that reads the files in `data_dir`, with the user's changes.

    A cluster that is started to look at them stays up until `keep_cluster` is closed.
    """
    if data_dir is None:
        raise UsageError(
            "no workload is given",
            "Add --model NAME (see `raydlio presets`) or --config FILE, or point at your own data "
            "with --data-dir D --batch-size B --step-time SECONDS.",
        )
    given = with_glob(changed(Workload()), data_dir)
    needed = {"--batch-size": "reader.batch_size", "--step-time": "train.computation_time"}
    if missing := [f for f, key in needed.items() if not _is_given(given, key)]:
        raise UsageError(
            f"no workload is given, and a job on your own data needs {' and '.join(missing)}",
            "Give one accelerator's samples a step and its seconds a step, or add --model NAME "
            "(see `raydlio presets`) or --config FILE.",
        )
    found = _inspect(given, data_dir, launch, ranks, keep_cluster)
    notes = [f"training on {found.format}, {found.training_split}: {size_text(found)}"]
    for name, size in found.splits.items():
        if name != found.training_split:
            notes.append(f"not training on {name}: {size_text(size)}")
    if skipped := sum(each.files for each in found.skipped):
        notes.append(f"other files are skipped ({skipped:,}); `raydlio inspect` says why")
    notes += [each.message for each in found.warnings]
    # The saved form has no secrets, so the parameters go on top again.
    own = changed(Workload.from_dict(found.workload))
    return replace(own, notes=(*own.notes, *notes))


def with_glob(workload: Workload, data_dir: PathLike | None) -> Workload:
    """If `data_dir` is a glob, the workload holds its pattern."""
    pattern = data_dir is not None and split_glob(data_location(workload, data_dir).uri)[1]
    return workload.override({"dataset.file_pattern": pattern}) if pattern else workload


def inspect_on(
    group: RankGroup, given: Workload, data_dir: PathLike, ranks: int | None = None
) -> Inspection:
    data, stage = data_location(given, data_dir), Progress("inspecting", unit="files")
    with no_advice_to_write():
        (found,) = group.all(survey, given, data.uri, ranks=[0], stage=stage)
        if isinstance(found, DatasetError):
            raise found
    split = found.splits[found.training]
    if not (files := [file for file in split.sample if file.samples]):
        hint = "Check the files, or name their format with --params dataset.format=NAME."
        for error in split.errors[:1]:
            raise DatasetError(error.message, hint if error.hint == RESTORE else error.hint)
        raise DatasetError(f"{data.uri}: the sampled files hold no samples", hint)
    keys = _keys(found) | ({"reader.odirect": True} if data.direct else {})
    keys |= {key: value for key, value in given.overrides.items() if value != MASK}
    workload = Workload.from_dict(keys)
    pattern = workload.dataset.file_pattern
    return Inspection(
        **asdict(_size(found, split)),
        data_dir=join_key(found.root, pattern) if pattern else found.root,
        format=workload.dataset.format,
        training_split=found.training,
        splits={name: _size(found, each) for name, each in found.splits.items()},
        files_sampled=len(split.sample),
        file_bytes=_spread(file.size_bytes for file in files),
        sample_bytes=_spread(file.size_bytes / file.samples for file in files),
        skipped=found.skipped,
        warnings=(*assumptions(found, workload), *layout_warnings(found, workload, ranks)),
        workload=_nested(keys),
    )


def _inspect(
    given: Workload,
    data_dir: PathLike,
    launch: Launch,
    ranks: int | None,
    keep_cluster: contextlib.ExitStack | None = None,
) -> Inspection:
    if (location := data_location(given, data_dir).uri) == NULL:
        raise UsageError("null:// has no files to look at", "Add --model NAME or --config FILE.")
    storage_class(location)
    with on_first_host(launch, given, keep_cluster) as group:
        return inspect_on(group, given, data_dir, ranks)


def _is_given(workload: Workload, key: str) -> bool:
    return any(each == key or each.startswith(f"{key}.") for each in workload.given_keys)


def _size(found: DatasetSurvey, split: SampledSplit) -> SplitSize:
    is_counted = split.samples_exact and not found.guesses_counts
    return SplitSize(
        files=split.files,
        samples=split.samples,
        bytes=split.size_bytes,
        exact=is_counted and split.bytes_exact,
        samples_exact=is_counted,
    )


def _spread(values: Iterable[float]) -> Spread:
    sizes = sorted(values)
    return Spread(min=round(sizes[0]), median=round(median(sizes)), max=round(sizes[-1]))


def _keys(found: DatasetSurvey) -> dict[str, Any]:
    split, name = found.splits[found.training], found.settings["format"]
    size, files = _size(found, split), [file for file in split.sample if file.samples]
    dataset = {"data_folder": found.root, "read_only": True, **found.settings}
    if not found.is_generated:
        dataset["num_files_train"] = size.files
        # The last of many shards is often short, which a run allows for.
        usual = split.sample[:-1] if split.files > SAMPLE_FILES else split.sample
        is_alike = len({file.samples for file in usual}) == 1 and all(f.exact for f in usual)
        if is_alike and abs(usual[0].samples * size.files - size.samples) <= usual[0].samples:
            each = max(1, usual[0].samples)
        else:
            each, dataset["samples_vary"] = max(1, round(size.samples / size.files)), True
        dataset["num_samples_per_file"] = each
        if "record_dims" not in dataset:
            dataset["record_length_bytes"] = max(1, round(size.bytes / size.samples, 1))
            if each == 1 and name != "csv":
                dataset["record_length_bytes_stdev"] = round(pstdev(f.size_bytes for f in files))
        if name == "parquet":
            dataset["parquet"] = {"row_group_size": round(fmean(f.block_samples for f in files))}
    slug = re.sub(r"[^\w.-]+", "-", os.path.basename(found.root), flags=re.ASCII).strip("-.")
    keys = {"model.name": f"own-{slug[:40] or 'data'}", **_USUAL_READER}
    if name in ("parquet", "csv") and not found.is_generated:
        keys["reader.data_loader"] = "huggingface"
    if name == "tokens" and not found.is_generated:  # Their loaders draw from all files.
        keys["reader.sample_shuffle"] = "seed"
    sharded = format_class(name)
    if issubclass(sharded, OffsetTableFormat) and sharded.packed_name.search(files[0].key):
        keys["reader.download"] = True  # The loaders unpack each shard into a local cache.
    return keys | flatten({"dataset": dataset})


def _nested(keys: Mapping[str, Any]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in keys.items():
        *sections, last = key.split(".")
        section = document
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = value
    return document


def _require_savable(path: Path) -> None:
    # Whatever keeps it from being read is reported when it is written.
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.readline(len(_SAVED_HEADER)) not in (b"", _SAVED_HEADER.encode()):
            raise UsageError(f"{path} exists, and inspect did not write it", "Use another name.")


def _save(found: Inspection, path: Path) -> None:
    import yaml

    text = yaml.safe_dump(found.workload, sort_keys=False, allow_unicode=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_SAVED_HEADER + text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}", "Use another name.") from None
