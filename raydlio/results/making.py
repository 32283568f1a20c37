"""Makes a folder for results on a filesystem, which no other run gets. Runs in a child process."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from raydlio.errors import InUseError, StorageError, UsageError
from raydlio.results.files import MAIN_FILES
from raydlio.storage.mounts import mount_of
from raydlio.storage.registry import open_storage
from raydlio.workspace.lease import Lease
from raydlio.workspace.record import Holder

_leases: dict[str, Lease] = {}


def take_exactly(folder: str, holder: Holder, is_used: Callable[[str], bool]) -> bool:
    """False if another run has the folder, or if results there could replace a file."""
    try:
        _leases[folder] = Lease(open_storage(folder), holder, "results", "writes")
    except (InUseError, StorageError):
        return False
    if is_used(folder):
        give_up(folder)
    return folder in _leases


def has_results(folder: str) -> bool:
    return any(name in MAIN_FILES or name.endswith(".parquet") for name in os.listdir(folder))


def give_up(folder: str) -> None:
    if lease := _leases.pop(folder, None):
        lease.release(finished=True)


def make_new(parent: str, stem: str) -> list[str]:
    """Returns the new folder, and then those above it that had to be made."""
    try:
        missing = missing_folders(parent)
        os.makedirs(parent, exist_ok=True)
        if mount_of(parent).is_object_store:  # There, two hosts can both make the same folder.
            stem += f"_{secrets.token_hex(3)}"
        for attempt in itertools.count(1):
            path = os.path.join(parent, stem if attempt == 1 else f"{stem}_{attempt}")
            with contextlib.suppress(FileExistsError):
                os.mkdir(path)
                break
    except OSError as error:
        raise UsageError(
            f"cannot write results in {parent}: {error.strerror}",
            "Name a folder that you can write with --results-dir.",
        ) from None
    return [path, *missing]


def missing_folders(folder: str) -> list[str]:
    """This one and those above it that do not exist, the deepest first."""
    chain = map(str, (Path(folder), *Path(folder).parents))
    return list(itertools.takewhile(lambda each: not os.path.lexists(each), chain))


def remove_if_empty(folders: Sequence[str]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            os.rmdir(folder)
