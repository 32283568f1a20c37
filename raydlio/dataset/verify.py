"""`verify`: is the dataset whole?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from raydlio.config.locations import data_location, reads_files
from raydlio.config.settings import option, verb
from raydlio.config.value_types import HowMany
from raydlio.config.workload import Workload
from raydlio.dataset import listing
from raydlio.dataset.files import (
    default_processes,
    note_unused,
    require_dataset,
    require_known,
    share_dataset,
)
from raydlio.dataset.names import SPLITS, EveryNth, Names, Split
from raydlio.dataset.originals import originals_of
from raydlio.dataset.own.inspection import with_glob
from raydlio.dataset.own.read_only import REPAIR, no_advice_to_write
from raydlio.dataset.settings import DatasetSettings
from raydlio.dataset.shards import PatternFiles
from raydlio.dataset.verifier import Problem, verify_files
from raydlio.errors import UsageError
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Progress
from raydlio.runner.session import session
from raydlio.runner.workspace import Workspace
from raydlio.storage.base import StorageOptions
from raydlio.units import counted, format_bytes
from raydlio.workspace.record import LeaseRecord

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


@dataclass(frozen=True, kw_only=True)
class Verified:
    ok: bool
    data_dir: str
    files: int
    bytes_read: int
    problems: tuple[Problem, ...]
    is_generated: bool
    """Whether datagen wrote the dataset, and so can repair it."""


class VerifySettings(DatasetSettings, Launch, group="reading"):
    num_processes: HowMany | None = option(
        "readers (default: up to 8 a host)", default=None, flags="--* -np"
    )


@verb(VerifySettings)
def verify(settings: VerifySettings) -> Verified:
    """Name each missing or damaged file. The hosts share the files, and read each whole."""
    workload = with_glob(settings.required_workload(), settings.data_dir)
    require_dataset(workload)
    data = data_location(workload, settings.data_dir)
    location = data.uri
    require_known(workload, location)
    if not reads_files(workload, location):
        raise UsageError("this workload reads no files", "Name a real format and --data-dir.")
    direct = StorageOptions(direct=data.direct)
    ranks = settings.ranks(settings.num_processes, "--num-processes", default_processes(settings))
    splits = [split for split in SPLITS if Names.of(workload, split).count]
    with (
        session(settings, workload) as current,
        current.start_ranks(ranks) as group,
        Workspace("verify").releasing(group) as workspace,
        no_advice_to_write(workload.dataset.read_only),
    ):
        records = share_dataset(group, workspace, workload, location)
        done = [_verify(group, workload, location, direct, records, split) for split in splits]
    shares = [share for _, each in done for share in each]
    problems = sorted(problem for found, _ in shares for problem in found)
    return Verified(
        ok=not problems,
        data_dir=location,
        files=sum(files for files, _ in done),
        bytes_read=sum(bytes_read for _, bytes_read in shares),
        problems=tuple(problems),
        is_generated=bool(records),
    )


def _verify(
    group: RankGroup,
    workload: Workload,
    location: str,
    options: StorageOptions,
    records: Sequence[LeaseRecord],
    split: Split,
) -> tuple[int, list[tuple[list[Problem], int]]]:
    """The number of files, and each rank's problems and bytes."""
    found = group.first(listing.find_files, workload, location, split, True, stage="listing")
    files = found.files
    note_unused(group, found, split)

    def share(rank: int) -> tuple[Any, int | None]:
        if isinstance(files, PatternFiles):
            mine = range(rank, files.files, group.ranks)
            return EveryNth(files.names, mine), files.samples_per_file
        return files[rank :: group.ranks].to_pylist(), None

    stage = Progress(f"verifying {split}", total=found.used, unit="files")
    thorough, originals = _with_full_checks(workload), originals_of(group, location, records)
    return found.used, group.all(
        verify_files, thorough, location, options, originals, per_rank_args=share, stage=stage
    )


def _with_full_checks(workload: Workload) -> Workload:
    """With checksums, and with the parquet columns that training would skip."""
    options = replace(workload.storage.storage_options, columns=None)
    return replace(
        workload,
        reader=replace(workload.reader, verify=True),
        storage=replace(workload.storage, storage_options=options),
    )


def verify_summary(found: Verified, is_read_only: bool) -> str:
    files = f"{counted(found.files, 'file')} in {found.data_dir}"
    if found.ok:
        return f"{files}: all whole ({format_bytes(found.bytes_read)} read)"
    advice = REPAIR if found.is_generated else "Restore them from their source."
    return "\n".join(
        [
            *(f"{each.kind}: {each.message} (on {each.host})" for each in found.problems),
            f"{files}: {len(found.problems):,} missing or damaged.",
            "A glob as --data-dir can leave them out of a run." if is_read_only else advice,
        ]
    )
