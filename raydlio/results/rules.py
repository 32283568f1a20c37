"""raydlio's reading of MLPerf Storage's published parameter and size rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, cast

from raydlio.config.locations import NULL
from raydlio.config.parsing.keys import flatten
from raydlio.config.presets import is_mlperf
from raydlio.config.workload import Workload
from raydlio.units import counted

Category = Literal["CLOSED", "OPEN", "INVALID"]
CATEGORIES: tuple[Category, ...] = ("CLOSED", "OPEN", "INVALID")
"""From best to worst."""

DISCLAIMER = "raydlio's reading of the rules, not an official MLPerf result"

RuleFinding = tuple[Category, str]

_NO_PRESET, _OTHER_PRESET = "is not one of the presets", "is not a workload of MLPerf Storage"
OWN_LOADER = "the data came from a loader of the user's own"
_OF_OTHER_WORKLOADS = (_NO_PRESET, _OTHER_PRESET, OWN_LOADER)
CLOSED_PLACES = {"checkpoint.checkpoint_folder", "storage.storage_type", "storage.storage_root"}
# What mlpstorage sets by itself or takes from the environment, and what changes no I/O.
# Each is the start of a key.
_NOT_COUNTED = (
    "workflow.",
    "hydra.",
    "profiling.",
    "logging.",
    "output.log_file",
    "dataset.total_disk_bytes",
    "output.folder",
    "output.max_step_records",
    "reader.drop_caches",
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


@dataclass(frozen=True, kw_only=True)
class RulesVerdict:
    category: Category
    reasons: tuple[str, ...]
    """The worst first. Each begins with the category that it allows, as in `[OPEN] ...`."""
    disclaimer: str = DISCLAIMER

    @property
    def objections(self) -> tuple[str, ...]:
        """The reasons that keep the run from being CLOSED."""
        return tuple(reason for reason in self.reasons if not reason.startswith("[CLOSED]"))

    @property
    def is_of_mlperf(self) -> bool:
        """Whether the run was of one of its workloads, so that its rules are of any interest."""
        return not any(reason.endswith(_OF_OTHER_WORKLOADS) for reason in self.reasons)

    def amended(self, found: Iterable[RuleFinding]) -> RulesVerdict:
        """With an edition's own findings added."""
        parts = (reason[1:].partition("] ") for reason in self.reasons)
        return verdict_of([*((cast(Category, each[0]), each[2]) for each in parts), *found])

    def __str__(self) -> str:
        if not self.objections:
            return f"{self.category} ({self.disclaimer})"
        first, *others = self.objections
        more = f", and {counted(len(others), 'more reason')}" if others else ""
        return f"{self.category}: {first.partition('] ')[2]}{more} ({self.disclaimer})"


def verdict_of(found: Iterable[RuleFinding]) -> RulesVerdict:
    ordered = sorted(found, key=lambda finding: -CATEGORIES.index(finding[0]))
    reasons = tuple(f"[{category}] {text}" for category, text in ordered)
    return RulesVerdict(category=ordered[0][0], reasons=reasons)


def preset_of(workload: Workload) -> Workload | None:
    name = workload.preset_name
    return Workload.preset(name, workload.accelerator) if name else None


def of_any_run(workload: Workload, location: str, completed: bool) -> Iterator[RuleFinding]:
    if not completed:
        yield "INVALID", "the run did not finish"
    if location == NULL:
        yield "INVALID", "null:// measures no storage"
    if not workload.preset_name:
        yield "INVALID", f"the workload {_NO_PRESET}"
    elif not is_mlperf(workload.preset_name):
        yield "INVALID", f"{workload.preset_name} {_OTHER_PRESET}"


def is_counted(key: str) -> bool:
    return not key.startswith(_NOT_COUNTED)


def changed_keys(
    workload: Workload,
    preset: Workload,
    closed: set[str],
    open_only: set[str],
    skipped: Iterable[str] = (),
) -> Iterator[RuleFinding]:
    """The values are compared too, since a workload can be changed without `override`."""
    published = flatten(preset.to_dict())
    changes = dict(workload.overrides)
    for key, value in flatten(workload.to_dict()).items():
        is_listed = any(each.startswith(key) for each in workload.overrides)
        if value != published[key] and not is_listed:
            changes[key] = value
    for key, value in changes.items():
        if key in skipped or not is_counted(key):
            continue
        if key in closed:
            yield "CLOSED", f"{key}={value} is allowed"
        elif key in open_only:
            yield "OPEN", f"{key}={value} is allowed only in OPEN"
        else:
            yield "INVALID", f"{key}={value} is not an allowed override"
