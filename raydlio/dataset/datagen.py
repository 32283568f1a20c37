"""`datagen`: write a workload's dataset, or finish writing it."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Unpack

from raydlio.config.locations import data_location
from raydlio.config.workload import Workload
from raydlio.dataset import writer as tasks
from raydlio.dataset.files import default_processes, require_dataset, require_known
from raydlio.dataset.manifest import Manifest, parameters
from raydlio.dataset.own.read_only import require_writable
from raydlio.dataset.size import require_modest_spread
from raydlio.errors import (
    DatasetError,
    Interrupted,
    RaydlioError,
    RunError,
    StorageError,
    UsageError,
)
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.metrics.progress import Progress
from raydlio.runner.ephemeral import ephemeral_data
from raydlio.runner.session import session
from raydlio.runner.shared_storage import hosts_not_sharing
from raydlio.runner.storage import free_room, require_room, share_capabilities
from raydlio.units import format_bytes

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup
from raydlio.units import counted, format_rate, format_seconds

_RESUME = "Run the same command again to write only what is missing."
_RESTART = "With --overwrite, the same command writes every file again."
_QUICK_SURVEY_FILES = 20_000  # Beyond this, working out each file's size takes over a second.
_ESTIMATE_MARGIN = 0.9  # Closer cases are left to the survey of every file.


@dataclass(frozen=True, kw_only=True)
class Generated:
    status: str = "completed"
    data_dir: str
    files: int
    files_written: int
    """The others were there already."""
    bytes_written: int
    duration_s: float
    bytes_per_s: float


def datagen(
    workload: Workload,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    num_processes: int | None = None,
    overwrite: bool = False,
    **options: Unpack[LaunchOptions],
) -> Generated:
    """`overwrite` replaces a dataset of other parameters."""
    launch = Launch(**options)
    require_dataset(workload)
    location = data_location(workload, data_dir).uri
    require_known(workload, location)
    require_modest_spread(workload.dataset)
    require_writable(workload, location)
    ranks = launch.ranks(num_processes, "--num-processes", default_processes(launch))
    try:
        with session(launch, workload) as current, current.start_ranks(ranks) as group:
            if warning := ephemeral_data(location):
                current.observer.note(f"warning: {warning.message}")
            return generate(group, workload, location, overwrite=overwrite)
    except Interrupted:
        raise Interrupted(f"interrupted. {_RESTART if overwrite else _RESUME}") from None


def generate(
    group: RankGroup, workload: Workload, location: str, *, overwrite: bool = False
) -> Generated:
    require_writable(workload, location)
    group.all(tasks.set_up, workload, location, stage=Progress("checking the folder"))
    share_capabilities(group, location)
    group.first(tasks.claim)
    try:
        generated = _generate(group, workload, location, overwrite)
    except UsageError:
        # After any other error the ranks may be stuck, and the claim ends with its process.
        with contextlib.suppress(RaydlioError):
            group.first(tasks.release)
        raise
    group.first(tasks.release)
    return generated


def _generate(group: RankGroup, workload: Workload, location: str, overwrite: bool) -> Generated:
    files = workload.dataset.num_files_train + workload.dataset.num_files_eval
    looking = Progress("looking for existing files", total=files, unit="files")
    target = group.first(tasks.inspect_target, stage=looking.label)
    old = target.manifest
    if old and (differences := old.differences(workload)):
        if not overwrite:
            raise DatasetError(
                f"{location} holds a dataset of other parameters: {'; '.join(differences)}",
                "Use another --data-dir, or add --overwrite to delete that dataset first.",
            )
        _require_room_in_place_of(group, location, old, files)
        group.first(tasks.save_manifest, replace(old, complete=False))
        group.all(tasks.remove_old, old, stage=Progress("removing the old dataset", unit="files"))
        old = None
    elif files > _QUICK_SURVEY_FILES:
        _require_room_by_estimate(group, location, files)
    surveys = group.all(tasks.survey, target, overwrite, stage=looking)
    missing = sum(survey.files_to_write for survey in surveys)
    needed_bytes = sum(survey.bytes_to_write - survey.bytes_replaced for survey in surveys)
    _require_room(group, location, needed_bytes, missing if target.empty else 0)
    if overwrite and not old and any(survey.bytes_replaced for survey in surveys):
        # Or, after an interruption, the manifest would vouch for another tool's files.
        group.all(tasks.remove_lookalikes, stage=Progress("removing old files", unit="files"))

    identity = old.id if old else secrets.token_hex(8)
    manifest = Manifest(id=identity, complete=not missing, dataset=parameters(workload))
    group.first(tasks.save_manifest, manifest)
    if apart := hosts_not_sharing(group, location):
        raise StorageError(
            f"{apart[0]} does not see what {group.hosts[0].name} writes in {location}",
            "Mount the same storage on every host, or generate on one host at a time.",
        )

    began = time.monotonic()
    try:
        written = group.all(tasks.write, stage=Progress("generating", total=missing, unit="files"))
        duration_s = time.monotonic() - began
        group.first(tasks.save_manifest, replace(manifest, complete=True))
    except RaydlioError as error:
        again = _RESTART if overwrite else _RESUME
        raise RunError(error.message, f"{error.hint} {again}".strip()) from None
    return Generated(
        data_dir=location,
        files=files,
        files_written=missing,
        bytes_written=sum(written),
        duration_s=duration_s,
        bytes_per_s=sum(written) / duration_s,
    )


def _require_room_in_place_of(group: RankGroup, location: str, old: Manifest, files: int) -> None:
    """The old dataset stays unless the new one will fit."""
    if free_room(group, location)[0] is not None:
        stage = Progress("measuring the old dataset", unit="files")
        old_bytes = sum(group.all(tasks.old_bytes, old, stage=stage))
        if files > _QUICK_SURVEY_FILES:
            _require_room_by_estimate(group, location, files, old_bytes)
        new = group.all(tasks.survey, tasks.Target(None, empty=True), True, stage=stage)
        _require_room(group, location, sum(survey.bytes_to_write for survey in new) - old_bytes)


def _require_room_by_estimate(
    group: RankGroup, location: str, files: int, old_bytes: int = 0
) -> None:
    """Refuses what clearly cannot fit, in a time that does not depend on the number of files."""
    free_bytes, free_files = free_room(group, location)
    all_bytes = group.first(tasks.estimate)
    if free_bytes is None or (all_bytes <= free_bytes and files <= (free_files or files)):
        return
    there, there_bytes = group.first(tasks.present, stage="looking for existing files")
    there_bytes = old_bytes or max(there_bytes, all_bytes * there // files)
    is_clear = _ESTIMATE_MARGIN * all_bytes - there_bytes > free_bytes
    _require_room(group, location, all_bytes - there_bytes if is_clear else 0, files - there)


def _require_room(group: RankGroup, location: str, needed_bytes: int, files: int = 0) -> None:
    need = f"the dataset needs {format_bytes(max(0, needed_bytes))} more in {location}"
    require_room(
        group,
        location,
        needed_bytes,
        lambda room: f"{need}, which has {room} free",
        "Free some space, use another --data-dir, or lower dataset.num_files_train.",
        files=files,
    )


def datagen_summary(done: Generated) -> str:
    text = f"{counted(done.files, 'file')} in {done.data_dir}"
    if done.files_written:
        text += (
            f": wrote {done.files_written:,} ({format_bytes(done.bytes_written)}) in "
            f"{format_seconds(done.duration_s)}, at {format_rate(done.bytes_per_s)}"
        )
    if kept := done.files - done.files_written:
        text += f"; {kept:,} there already"
    return text
