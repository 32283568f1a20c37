"""The driver's view of a dataset. It touches no storage itself: its host may lack the mount."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raydlio.config.locations import is_object_location, reads_files
from raydlio.config.workload import Workload
from raydlio.dataset import listing as discovery
from raydlio.dataset.counting import count_files
from raydlio.dataset.keys import SAMPLE_FILES
from raydlio.dataset.manifest import KEY
from raydlio.dataset.names import SPLIT_FOLDER, Names, Split
from raydlio.dataset.own.choice import LEAST_SHARE
from raydlio.dataset.own.read_only import no_advice_to_write
from raydlio.dataset.own.report import skipped_text
from raydlio.dataset.recipe import DatasetRecipe
from raydlio.dataset.shards import Files, PatternFiles
from raydlio.errors import ConfigError, DatasetError
from raydlio.formats.registry import open_format
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Progress
from raydlio.rank import limits
from raydlio.runner.storage import hosts_apart
from raydlio.runner.workspace import Workspace
from raydlio.storage.base import StorageOptions
from raydlio.storage.registry import storage_class
from raydlio.workspace.record import LeaseRecord

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_DEFAULT_PROCESSES_PER_HOST = 8
_IN_A_SPLIT = re.compile(rf"(?<=[^/])/{SPLIT_FOLDER}$")


def require_known(workload: Workload, location: str) -> None:
    """Refuse an unknown format or scheme before a cluster starts."""
    storage_class(location)
    open_format(workload)


def require_dataset(workload: Workload) -> None:
    """A checkpoint model would otherwise pass for the default dataset of eight small files."""
    flow, dataset = workload.workflow, workload.dataset
    is_described = any(key.startswith("dataset.") for key in workload.given_keys)
    if flow.checkpoint and not (flow.train or flow.generate_data or is_described):
        raise ConfigError(
            f"{workload.preset_name or workload.model.name} is a checkpoint model, "
            "and has no dataset",
            "`raydlio checkpoint` writes its own files. See `raydlio presets` for training models.",
        )
    if not dataset.num_files_train + dataset.num_files_eval:
        raise ConfigError("this dataset has no files", "Set dataset.num_files_train above 0.")


def default_processes(launch: Launch) -> int:
    """For the jobs that simulate no accelerators."""
    hosts = len(launch.named_hosts) or launch.num_client_hosts or 1
    usual = min(limits.host_cpus(), _DEFAULT_PROCESSES_PER_HOST)
    return hosts * (launch.accelerators_per_host or usual)


def share_dataset(
    group: RankGroup, workspace: Workspace, workload: Workload, location: str
) -> list[LeaseRecord]:
    """Takes a read lease, so that no job replaces or removes a generated dataset in use.

    Returns its records, if `location` is such a dataset with no file of the user's in it.
    """
    if not reads_files(workload, location):
        return []
    records = workspace.share(group, location, DatasetRecipe, [KEY])
    if not records and (above := _IN_A_SPLIT.sub("", location)) != location:
        workspace.share(group, above, DatasetRecipe, [KEY])
    is_own = workload.dataset.read_only or any(record.found_files for record in records)
    return [] if is_own else records


def find_files(
    group: RankGroup, workload: Workload, location: str, split: Split, opens_all: bool = False
) -> Files:
    """`opens_all` says that the real loader opens every file before its first step."""
    if not reads_files(workload, location):
        names = Names.of(workload, split)
        return PatternFiles(names, names.count, workload.dataset.num_samples_per_file)
    stage = Progress("checking the dataset", unit="files listed")
    (listing,) = group.all(discovery.find_files, workload, location, split, ranks=[0], stage=stage)
    found = listing.files
    note_unused(group, listing, split)
    if isinstance(found, PatternFiles):
        return found
    with no_advice_to_write():
        return count_files(group, workload, location, listing, opens_all)


def note_unused(group: RankGroup, listing: discovery.Found, split: Split) -> None:
    if listing.present > listing.used:
        group.observer.note(
            f"note: using {listing.used:,} of the {listing.present:,} {split} files"
        )
    if listing.left_out_share > 1 - LEAST_SHARE:
        largest = max(listing.left_out, key=lambda each: each.bytes or 0)
        group.observer.note(
            f"note: this workload leaves out {listing.left_out_share:.0%} of the bytes that could "
            f"be training data ({skipped_text(largest)})"
        )


def check_hosts_see(
    group: RankGroup,
    workload: Workload,
    location: str,
    options: StorageOptions,
    splits: Sequence[Files],
) -> None:
    """Every host reads the first and last files, and the ranks share a sample of the rest."""
    if not reads_files(workload, location):
        return
    stage = Progress("checking the dataset")
    ends = [files.key(index) for files in splits for index in (0, files.files - 1)]
    look = (discovery.look_at, location, options, not isinstance(splits[0], PatternFiles))
    group.all(*look, ends, ranks=group.leaders, stage=stage)
    if apart := hosts_apart(group, location, ends):
        raise DatasetError(
            f"{group.hosts[0].name} and {apart[0]} see different datasets at {location}",
            "Mount the same storage at that path on every host.",
        )
    if (every := workload.dataset.listing_validation_interval) > 0:
        count = sum(files.files for files in splits)
        if count <= SAMPLE_FILES and not is_object_location(location):
            every = 1
        elif not workload.dataset.skip_listing:  # With it, the real job makes these checks too.
            every = max(every, count // SAMPLE_FILES)

        def sample(rank: int) -> list[list[str]]:
            mine = slice((rank + 1) * every, None, group.ranks * every)
            return [[files.key(i) for files in splits for i in range(files.files)[mine]]]

        group.all(*look, per_rank_args=sample, stage=stage)
