"""A run's own folder of results. Two runs never share one."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from raydlio.config import origin
from raydlio.config.environment import Environment, collect_environment
from raydlio.config.locations import NULL, PathLike, is_object_location, normalize_location
from raydlio.errors import InUseError, StorageError, UsageError
from raydlio.results.base import Record, to_plain
from raydlio.results.files import MAIN_FILES
from raydlio.results.outside import DataRead, require_outside
from raydlio.results.storage_process import StorageProcess
from raydlio.storage.base import Chunk
from raydlio.storage.folders import make_folders
from raydlio.storage.mounts import mount_of
from raydlio.storage.registry import open_storage, storage_class
from raydlio.units import MIB
from raydlio.workspace.lease import Lease
from raydlio.workspace.record import Holder

_TIMEOUT_S = 15.0
_SLOWEST_BYTES_PER_S = 5 * MIB

_leases: dict[str, Lease] = {}


def results_location(results_dir: PathLike) -> str:
    """Refuses a place that cannot hold results."""
    if (location := normalize_location(results_dir)) == NULL:
        raise UsageError(f"--results-dir is {location}", "Give a folder or s3://bucket/prefix.")
    storage_class(location)
    return location


def has_results(folder: str) -> bool:
    return any(name in MAIN_FILES or name.endswith(".parquet") for name in os.listdir(folder))


class ResultsFolder:
    """Claimed before the run, so that a folder that cannot be written costs no run.

    It may be on an object store. That takes the run's `environment`, here or in `opened`.
    With `exact`, it is `results_dir` itself, unless another run has that or it `is_used`.
    It is refused inside the data that is to be `read`.
    """

    def __init__(
        self,
        results_dir: PathLike,
        name: str,
        environment: Environment | None = None,
        *,
        exact: bool = False,
        is_used: Callable[[str], bool] = has_results,
        read: Iterable[DataRead] = (),
    ) -> None:
        parent = results_location(results_dir)
        self._store = StorageProcess(environment or Environment())
        require_outside(parent, read, self._store)
        is_unseen = is_object_location(parent) or origin.mirror  # A name there may be taken.
        parent = (
            parent
            if is_object_location(parent) or not origin.mirror
            else origin.output_path(parent)
        )
        self._has_environment = environment is not None
        self._made: list[str] = []
        self.failure: StorageError | None = None
        """Once a write has failed or hung, no other is tried."""
        stem = f"{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:60]}_{datetime.now():%Y%m%d_%H%M%S}"
        stem = stem.lstrip("_-")
        if is_unseen and (name or is_object_location(parent)):
            stem += f"_{secrets.token_hex(3)}"
        self._parent, self._stem = parent, stem
        self._is_exact = (
            exact
            and not is_object_location(parent)
            and self._store.run(
                parent, _TIMEOUT_S, _lease_if_unused, parent, Holder(command="dlio"), is_used
            )
        )
        self.path = parent if self._is_exact else self._claim(stem)

    def take_over(self, path: str) -> None:
        """Go on in the folder of an earlier job, in place of the new one."""
        self.discard()
        self.path = path

    def renew(self, retry: int) -> None:
        """Move on to a fresh folder, for another attempt at the run."""
        self.path = self._claim(f"{self._stem}_retry{retry}")

    @contextlib.contextmanager
    def opened(self, environment: Environment) -> Iterator[None]:
        """Check an object store now, and keep it ready: a stopped job has little time to save."""
        self._store.environment, self._has_environment = environment, True
        with self._store:
            try:
                if is_object_location(self.path):
                    self._store.call(self.path, "check", writing=True, timeout_s=4 * _TIMEOUT_S)
            except UsageError as error:
                raise UsageError(f"cannot write results: {error.message}", error.hint) from None
            try:
                yield
            finally:
                self._release()

    def write(self, name: str, content: Chunk) -> None:
        data = bytes(content)
        self._call("write", name, [data], timeout_s=_TIMEOUT_S + len(data) / _SLOWEST_BYTES_PER_S)
        self._tell_watchers(name, data)

    def can_replace(self) -> bool:
        """Whether a file can be written again. Some mounts of object stores do not allow it."""
        replaces: bool = self._call("capabilities", timeout_s=_TIMEOUT_S).replaces
        return replaces

    def delete(self, name: str) -> None:
        self._call("delete", name, timeout_s=_TIMEOUT_S)
        self._tell_watchers(name, None)

    def save(self, result: Record) -> None:
        for name, content in files_of(result):
            self.write(name, content)
        self._release()

    def discard(self) -> None:
        """For a run that was refused, and so has written nothing."""
        self._release()
        if made := self._made:
            self._made = []
            self._try_in_child(remove_if_empty, made)

    def _claim(self, stem: str) -> str:
        if is_object_location(self._parent):
            return f"{self._parent}/{stem}"
        self._made = self._store.run(
            self._parent, _TIMEOUT_S, _make_unique_folder, self._parent, stem
        )
        return self._made[0]

    def _call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        if self.failure:
            raise self.failure
        if not self._has_environment and is_object_location(self.path):
            self._store.environment = collect_environment()
        try:
            return self._store.call(self.path, method, *arguments, timeout_s=timeout_s)
        except StorageError as error:
            self.failure = None if method == "delete" else error
            raise

    def _tell_watchers(self, name: str, content: bytes | None) -> None:
        for watcher in () if is_object_location(self.path) else origin.result_watchers:
            watcher(os.path.dirname(self.path), f"{self.path}/{name}", content)

    def _release(self) -> None:
        if self._is_exact:
            self._is_exact = False
            self._try_in_child(_release_lease, self.path)

    def _try_in_child(self, function: Callable[[Any], None], argument: Any) -> None:
        with contextlib.suppress(StorageError):
            if not self.failure:
                self._store.run(self.path, _TIMEOUT_S, function, argument)


def files_of(result: Record) -> Iterator[tuple[str, Chunk]]:
    """Each table goes to a Parquet file of its name. The JSON file comes last."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for field in dataclasses.fields(result):
        if isinstance(table := getattr(result, field.name), pa.Table):
            sink = pa.BufferOutputStream()
            pq.write_table(table, sink, compression="zstd")
            yield f"{field.name}.parquet", memoryview(sink.getvalue())
    yield result.file_name, to_json(result).encode()


def to_json(value: Any) -> str:
    return json.dumps(to_plain(value), indent=2, allow_nan=False) + "\n"


# The functions below run in the child of a `StorageProcess`, since a mount may hang.


def _lease_if_unused(folder: str, holder: Holder, is_used: Callable[[str], bool]) -> bool:
    """Takes the lease. False if another run has it, or if results there could replace a file."""
    try:
        _leases[folder] = Lease(open_storage(folder), holder, "results", "writes")
    except (InUseError, StorageError):
        return False
    if is_used(folder):
        _release_lease(folder)
    return folder in _leases


def _release_lease(folder: str) -> None:
    if lease := _leases.pop(folder, None):
        lease.release(finished=True)


def _make_unique_folder(parent: str, stem: str) -> list[str]:
    """Returns the new folder, and then those above it that had to be made."""
    try:
        missing = missing_folders(parent)
        make_folders(parent)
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
