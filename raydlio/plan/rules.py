"""raydlio's reading of MLPerf Storage's published parameter and size rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from raydlio.config.locations import NULL
from raydlio.config.workload import Workload
from raydlio.plan.sizing import MEMORY_MULTIPLE, MIN_STEPS_PER_EPOCH, min_num_files_train
from raydlio.plan.training import Plan, au_bar_percent
from raydlio.units import counted

Category = Literal["CLOSED", "OPEN", "INVALID"]
CATEGORIES: tuple[Category, ...] = ("CLOSED", "OPEN", "INVALID")
"""From best to worst."""

DISCLAIMER = "raydlio's reading of the rules, not an official MLPerf result"

_Finding = tuple[Category, str]

_CLOSED_PLACES = {"checkpoint.checkpoint_folder", "storage.storage_type", "storage.storage_root"}
_CLOSED_TRAINING = _CLOSED_PLACES | {
    "dataset.num_files_train",
    "dataset.num_subfolders_train",
    "dataset.data_folder",
    "reader.read_threads",
    "reader.computation_threads",
    "reader.transfer_size",
    "reader.odirect",
    "reader.prefetch_size",
    "storage.storage_options.prefetch_window",
}
_OPEN_TRAINING = {
    "framework",
    "dataset.format",
    "dataset.num_samples_per_file",
    "reader.data_loader",
}
# What mlpstorage sets by itself, or takes from the environment. Each is the start of a key.
_NOT_COUNTED = (
    "workflow.",
    "hydra.",
    "output.folder",
    "dataset.skip_listing",
    "dataset.listing_validation_interval",
    "storage.storage_library",
    "storage.s3_force_path_style",
    "storage.storage_options.s3_force_path_style",
    "storage.storage_options.endpoint_",
    "storage.storage_options.access_key_id",
    "storage.storage_options.secret_access_key",
    "storage.storage_options.region",
    "storage.storage_options.uri_scheme",
)
_JUDGED_BY_VALUE = {
    "checkpoint.mode",
    "checkpoint.num_checkpoints_write",
    "checkpoint.num_checkpoints_read",
    "model.parallelism.data",
}
_V2_ACCELERATORS = ("a100", "h100")
_SUBSET_RANKS = 8
_CHECKPOINTS = 10


@dataclass(frozen=True, kw_only=True)
class Verdict:
    category: Category
    reasons: tuple[str, ...]
    """The gravest first. Each begins with the category that it allows, as in `[OPEN] ...`."""
    disclaimer: str = DISCLAIMER

    @property
    def objections(self) -> tuple[str, ...]:
        """The reasons that keep the run from being CLOSED."""
        return tuple(reason for reason in self.reasons if not reason.startswith("[CLOSED]"))

    def __str__(self) -> str:
        if not self.objections:
            return f"{self.category} ({self.disclaimer})"
        first, *others = self.objections
        more = f", and {counted(len(others), 'more reason')}" if others else ""
        return f"{self.category}: {first.partition('] ')[2]}{more} ({self.disclaimer})"


def judge_training(
    workload: Workload,
    plan: Plan,
    *,
    location: str,
    direct: bool,
    completed: bool,
    meets_au_bar: bool | None,
) -> Verdict:
    """To judge a run beforehand, pass `completed=True` and `meets_au_bar=None`."""
    found = list(_any_run(workload, location, completed))
    if meets_au_bar is False:
        found.append(("INVALID", f"AU is below the bar of {au_bar_percent(workload):g}%"))
    if preset := _preset(workload):
        if not preset.workflow.train:
            found.append(("INVALID", f"{preset.preset_name} is not a training model"))
        found.append(_size(workload, plan))
        found += _changes(workload, preset, _CLOSED_TRAINING, _OPEN_TRAINING)
        found += _by_model(workload, direct)
    return _verdict(found)


def judge_checkpoint(workload: Workload, ranks: int, *, location: str, completed: bool) -> Verdict:
    found = list(_any_run(workload, location, completed))
    preset = _preset(workload)
    if preset and preset.workflow.train:
        found.append(("INVALID", f"{preset.preset_name} is not a checkpointing model"))
    elif preset:
        found.append(_processes(workload, preset, ranks))
        found += _changes(workload, preset, _CLOSED_PLACES, set(), skipped=_JUDGED_BY_VALUE)
        found += _checkpoint_counts(workload)
    return _verdict(found)


def _verdict(found: Iterable[_Finding]) -> Verdict:
    ordered = sorted(found, key=lambda finding: -CATEGORIES.index(finding[0]))
    reasons = tuple(f"[{category}] {text}" for category, text in ordered)
    return Verdict(category=ordered[0][0], reasons=reasons)


def _preset(workload: Workload) -> Workload | None:
    name = workload.preset_name
    return Workload.preset(name, workload.accelerator) if name else None


def _any_run(workload: Workload, location: str, completed: bool) -> Iterator[_Finding]:
    if not completed:
        yield "INVALID", "the run did not finish"
    if location == NULL:
        yield "INVALID", "null:// measures no storage"
    if not workload.preset_name:
        yield "INVALID", "the workload is not one of the presets"


def _size(workload: Workload, plan: Plan) -> _Finding:
    needed = plan.min_num_files_train
    rule = f"{MEMORY_MULTIPLE} x the hosts' memory and {MIN_STEPS_PER_EPOCH} steps an epoch"
    if needed is None:
        needed = min_num_files_train(workload, plan.ranks, 0)
        rule = f"{MIN_STEPS_PER_EPOCH} steps an epoch (the hosts' memory is not known)"
    files = counted(plan.num_files_train, "file")
    if plan.num_files_train < needed:
        return "INVALID", f"the dataset has {files}, and needs {needed:,} for {rule}"
    return "CLOSED", f"the dataset has {files}, and {needed:,} suffice for {rule}"


def _by_model(workload: Workload, direct: bool) -> Iterator[_Finding]:
    if workload.preset_name == "unet3d":
        if workload.accelerator in _V2_ACCELERATORS and not workload.workflow.checkpoint:
            yield "CLOSED", "no checkpoint is saved, as in v3; v2 wants one from unet3d"
    elif workload.reader.odirect:
        yield "INVALID", "reader.odirect is allowed only for unet3d"
    elif direct:
        yield "CLOSED", "O_DIRECT is used as by v3's --o-direct, which v2 lacks"


def _changes(
    workload: Workload,
    preset: Workload,
    closed: set[str],
    open_only: set[str],
    skipped: Iterable[str] = (),
) -> Iterator[_Finding]:
    """The values are compared too, since a workload can be changed without `override`."""
    published = dict(_flat(preset.to_dict()))
    changes = dict(workload.overrides)
    for key, value in _flat(workload.to_dict()):
        is_listed = any(each.startswith(key) for each in workload.overrides)
        if value != published[key] and not is_listed:
            changes[key] = value
    for key, value in changes.items():
        if key in skipped or key.startswith(_NOT_COUNTED):
            continue
        if key in closed:
            yield "CLOSED", f"{key}={value} is allowed"
        elif key in open_only:
            yield "OPEN", f"{key}={value} is allowed only in OPEN"
        else:
            yield "INVALID", f"{key}={value} is not an allowed override"


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping) and not name.endswith("_time"):  # A time is one value.
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _processes(workload: Workload, preset: Workload, ranks: int) -> _Finding:
    shape, copies = preset.model.parallelism, workload.model.parallelism.data
    one_copy = shape.tensor * shape.pipeline
    full = one_copy * shape.data
    multiple = max(one_copy, _SUBSET_RANKS)
    processes = f"{ranks:,} process{'' if ranks == 1 else 'es'}"
    if copies not in (shape.data, -1) and copies * one_copy != ranks:
        return "INVALID", f"model.parallelism.data={copies} is not an allowed override"
    if ranks == full:
        return "CLOSED", f"{processes} make the full job"
    if ranks == _SUBSET_RANKS and copies == shape.data:
        return "CLOSED", f"{processes} make a subset run, which later v3 rules allow only for 8b"
    allowed = f"CLOSED takes {' or '.join(map(str, sorted({_SUBSET_RANKS, full})))}"
    if ranks % multiple == 0:
        return "OPEN", f"the run has {processes}, and {allowed}"
    return "INVALID", f"the run has {processes}; {allowed}, and OPEN a multiple of {multiple}"


def _checkpoint_counts(workload: Workload) -> Iterator[_Finding]:
    """Saving and loading may be two runs, so that caches can be cleared in between."""
    checkpoint = workload.checkpoint
    counts = {"write": checkpoint.num_checkpoints_write, "read": checkpoint.num_checkpoints_read}
    for name, count in counts.items():
        if count > 0 and count != _CHECKPOINTS:
            key = f"checkpoint.num_checkpoints_{name}"
            yield "OPEN", f"{key} is {count}, and CLOSED takes {_CHECKPOINTS} or 0"
