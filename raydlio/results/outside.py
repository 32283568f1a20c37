"""Keeps results out of the data that a run reads, however either path is spelt."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from raydlio.errors import StorageError, UsageError
from raydlio.results.storage_process import StorageProcess

_TIMEOUT_S = 5.0
_ENTRIES_SEEN = 1000


@dataclass(frozen=True)
class DataRead:
    location: str
    reaches: Callable[[str], bool] = lambda folder: True
    """Whether a folder, given relative to the location, would be part of the data."""


def require_outside(results: str, read: Iterable[DataRead], store: StorageProcess) -> None:
    """`results` is the folder in which a run gets one of its own."""
    for data in read:
        if lies_in(results, data, store):
            raise UsageError(
                f"the results would go to {results}, inside the data in {data.location}",
                "raydlio only reads that data. Give a --results-dir outside it.",
            )


def lies_in(folder: str, data: DataRead, store: StorageProcess) -> bool:
    """Whether a new folder in this one would be part of the data."""
    paths = _spelt_path(data.location, folder)
    if os.path.isabs(folder) and os.path.isabs(data.location):
        with contextlib.suppress(StorageError):  # The run will say which mount hangs.
            paths += store.run(data.location, _TIMEOUT_S, _paths_to, folder, data.location)
    return any(data.reaches(f"{path}/run".lstrip("/")) for path in paths)


def paths_between(outer: str, inner: str) -> list[str]:
    """How `inner` is reached from `outer`, if it lies there. A mount that hangs stops this too."""
    are_paths = os.path.isabs(outer) and os.path.isabs(inner)
    return _spelt_path(outer, inner) + (_paths_to(inner, outer) if are_paths else [])


def _spelt_path(outer: str, inner: str) -> list[str]:
    prefix = f"{outer.removesuffix('/')}/"
    return [inner[len(prefix) :]] if f"{inner}/".startswith(prefix) else []


def _paths_to(results: str, data: str) -> list[str]:
    """The paths from `data` to `results`: through links or bind mounts on the way to either, and
    through links among the first entries of `data`."""
    starts = {"": data}
    with contextlib.suppress(OSError), os.scandir(data) as entries:
        starts |= {
            e.name: e.path for e in itertools.islice(entries, _ENTRIES_SEEN) if e.is_symlink()
        }
    real = Path(os.path.realpath(results))
    above = {_identity(folder): folder for folder in (real, *real.parents)}
    return [
        "/".join((*filter(None, [name]), *real.relative_to(folder).parts))
        for name, start in starts.items()
        if (folder := above.get(_identity(start)))
    ]


def _identity(path: str | Path) -> object:
    try:
        status = os.stat(path)
    except OSError:  # It is yet to be made.
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
