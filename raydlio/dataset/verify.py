"""`verify`: is the dataset whole?"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

from raydlio.config.locations import data_location, reads_files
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
from raydlio.dataset.own.inspection import with_glob
from raydlio.dataset.own.read_only import no_advice_to_write
from raydlio.dataset.shards import PatternFiles
from raydlio.dataset.verifier import Problem, verify_files
from raydlio.errors import UsageError
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.metrics.progress import Progress
from raydlio.runner.session import session
from raydlio.runner.workspace import Workspace
from raydlio.storage.base import StorageOptions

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


def verify(
    workload: Workload,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    num_processes: int | None = None,
    **options: Unpack[LaunchOptions],
) -> Verified:
    """The hosts share the files, and read each whole."""
    launch, workload = Launch(**options), with_glob(workload, data_dir)
    require_dataset(workload)
    data = data_location(workload, data_dir)
    location = data.uri
    require_known(workload, location)
    if not reads_files(workload, location):
        raise UsageError("this workload reads no files", "Name a real format and --data-dir.")
    direct = StorageOptions(direct=data.direct)
    ranks = launch.ranks(num_processes, "--num-processes", default_processes(launch))
    splits = [split for split in SPLITS if Names.of(workload, split).count]
    with (
        session(launch, workload) as current,
        current.start_ranks(ranks) as group,
        Workspace("verify").releasing(group) as workspace,
        no_advice_to_write(workload.dataset.read_only),
    ):
        is_generated = share_dataset(group, workspace, workload, location)
        done = [_verify(group, workload, location, direct, split) for split in splits]
    shares = [share for _, each in done for share in each]
    problems = sorted(problem for found, _ in shares for problem in found)
    return Verified(
        ok=not problems,
        data_dir=location,
        files=sum(files for files, _ in done),
        bytes_read=sum(bytes_read for _, bytes_read in shares),
        problems=tuple(problems),
        is_generated=is_generated,
    )


def _verify(
    group: RankGroup, workload: Workload, location: str, options: StorageOptions, split: Split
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
    thorough = _thorough(workload)
    return found.used, group.all(
        verify_files, thorough, location, options, per_rank_args=share, stage=stage
    )


def _thorough(workload: Workload) -> Workload:
    """With checksums, and with the parquet columns that training would skip."""
    options = replace(workload.storage.storage_options, columns=None)
    return replace(
        workload,
        reader=replace(workload.reader, verify=True),
        storage=replace(workload.storage, storage_options=options),
    )
