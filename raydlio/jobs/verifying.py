"""`verify`: is the dataset whole?"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from raydlio.config.locations import data_location, wants_direct
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.jobs.dataset import default_processes, note_unused, require_dataset, require_known
from raydlio.jobs.session import session
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Progress
from raydlio.plan.names import SPLITS, EveryNth, Names, Split
from raydlio.plan.shards import PatternFiles
from raydlio.rank import discovery
from raydlio.rank.reader import reads_files
from raydlio.rank.verifying import Problem, verify_files
from raydlio.storage.base import StorageOptions

if TYPE_CHECKING:
    from raydlio.launch.crew import Crew


@dataclass(frozen=True, kw_only=True)
class Verified:
    ok: bool
    data_dir: str
    files: int
    bytes_read: int
    problems: tuple[Problem, ...]


def verify(
    workload: Workload,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    num_processes: int | None = None,
    **options: Any,
) -> Verified:
    """The hosts share the files, and read each whole. `options` are those of `Launch`."""
    launch = Launch(**options)
    require_dataset(workload)
    location = data_location(workload, data_dir)
    require_known(workload, location)
    if not reads_files(workload, location):
        raise UsageError("this workload reads no files", "Name a real format and --data-dir.")
    direct = StorageOptions(direct=wants_direct(workload, data_dir))
    ranks = launch.ranks(num_processes, "--num-processes", default_processes(launch))
    splits = [split for split in SPLITS if Names.of(workload, split).count]
    with session(launch, workload) as current, current.crew(ranks) as crew:
        shares = [s for split in splits for s in _verify(crew, workload, location, direct, split)]
    problems = sorted(problem for found, _ in shares for problem in found)
    return Verified(
        ok=not problems,
        data_dir=location,
        files=sum(Names.of(workload, split).count for split in splits),
        bytes_read=sum(bytes_read for _, bytes_read in shares),
        problems=tuple(problems),
    )


def _verify(
    crew: Crew, workload: Workload, location: str, options: StorageOptions, split: Split
) -> list[tuple[list[Problem], int]]:
    found = crew.first(discovery.find_files, workload, location, split, True, stage="listing")
    files, wanted = found.files, Names.of(workload, split).count
    note_unused(crew, found, wanted, split)

    def share(rank: int) -> tuple[Any, int | None]:
        if isinstance(files, PatternFiles):
            mine = range(rank, files.files, crew.ranks)
            return EveryNth(files.names, mine), files.samples_per_file
        return files[rank :: crew.ranks].to_pylist(), None

    stage = Progress(f"verifying {split}", total=wanted, unit="files")
    return crew.all(verify_files, _thorough(workload), location, options, own=share, stage=stage)


def _thorough(workload: Workload) -> Workload:
    """With checksums, and with the parquet columns that training would skip."""
    options = replace(workload.storage.storage_options, columns=None)
    return replace(
        workload,
        reader=replace(workload.reader, verify=True),
        storage=replace(workload.storage, storage_options=options),
    )
