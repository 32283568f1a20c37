"""The only code that deletes a job's data. It proves each file to be raydlio's first."""

from __future__ import annotations

import posixpath
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from time import perf_counter
from typing import Any

from raydlio.errors import StorageError
from raydlio.storage.base import FileStatus, Lane, is_partial
from raydlio.workspace.proof import Proof
from raydlio.workspace.recipe import Match

MOST_NAMED = 100
_MOST_PASSES = 8
_ROOM_BYTES, _ROOM_FILES = 1 << 20, 16

Listed = tuple[str, FileStatus | None]
ForEach = Callable[[Iterable[Any], Callable[[Any, Lane], None]], None]
"""Does the work on each item, on threads that a watchdog sees."""


@dataclass
class Tally:
    removed: Counter[str] = field(default_factory=Counter)
    """The number of files removed, by kind of data."""
    removed_bytes: int = 0
    spared_files: int = 0
    """Files with a name that raydlio uses, but with no proof that it wrote them."""
    spared: list[str] = field(default_factory=list)
    """The URIs of the first `MOST_NAMED` spared files."""
    uploads: int = 0
    failed_files: int = 0
    failure: StorageError | None = None


class Removal:
    def __init__(
        self,
        proof: Proof,
        for_each: ForEach,
        *,
        what_if: bool = False,
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        """The job must hold a lease. `confirm` raises if it no longer does."""
        self._proof, self._storage, self._for_each = proof, proof.storage, for_each
        self._what_if, self._confirm = what_if, confirm
        self._recipes = [recipe for recipe, _ in proof.entries]
        self._markers = dict.fromkeys(key for each in self._recipes for key in each.markers())
        self._lock = threading.Lock()
        self.tally = Tally()

    def remove(self, keys: Iterable[str]) -> None:
        self._for_each(((key, None) for key in keys), self._remove)

    def remove_all(self) -> None:
        """Remove all the recipes' files, and their folders if those are then empty."""
        tally = self.tally
        for _ in range(_MOST_PASSES):
            # Some mounts skip entries of a folder that changes while it is listed. So a pass that
            # removes anything is not the last, and only the last counts what stays.
            before = tally.removed.total()
            tally.spared_files, tally.spared, tally.failed_files, tally.failure = 0, [], 0, None
            self.remove(filter(self._is_here, self._markers))
            self._for_each(self._listed(), self._remove)
            if self._what_if or tally.removed.total() == before:
                break
        else:
            tally.failure = StorageError(
                f"files in {self._storage.root} come back after they are deleted",
                "Check that the storage carries out deletions, and that nothing restores them.",
            )
        self._abort_uploads()
        for folder in () if self._what_if else self._folders():
            self._storage.remove_empty_folders(folder, self._is_own_folder)

    def make_room(self) -> None:
        """Remove a few of the files, on a storage too full to take a lease's record."""
        lane, markers = Lane(0), filter(self._is_here, self._markers)
        for listed in chain(((key, None) for key in markers), self._listed()):
            self._remove(listed, lane)
            if (
                self.tally.removed_bytes >= _ROOM_BYTES
                and self.tally.removed.total() >= _ROOM_FILES
            ):
                return

    def remove_unfinished(self) -> None:
        """Remove only the partial files and open uploads that killed jobs left."""
        if self._storage.capabilities().delete:
            self._for_each(self._listed(), self._remove_partial)
        self._abort_uploads()

    def _folders(self) -> Sequence[str]:
        folders = {folder for recipe in self._recipes for folder in recipe.folders()}
        return [""] if "" in folders else sorted(folders)

    def _listed(self) -> Iterator[Listed]:
        walks = map(self._storage.walk, self._folders())
        return (listed for walk in walks for listed in walk if listed[0] not in self._markers)

    def _is_here(self, key: str) -> bool:
        """False for a key behind a symbolic link, which leads out of this folder."""
        folder = posixpath.dirname(key)
        return not folder or any(key == each for each, _ in self._storage.walk(folder))

    def _is_own_folder(self, folder: str) -> bool:
        return any(recipe.makes_folder(folder) for recipe in self._recipes)

    def _remove_partial(self, listed: Listed, lane: Lane) -> None:
        """Needs no proof: only raydlio makes such names, and the lease excludes other jobs."""
        key, _ = listed
        if is_partial(key) and self._is_own_folder(posixpath.dirname(key)):
            self._delete(key, lane)

    def _remove(self, listed: Listed, lane: Lane) -> None:
        key, status = listed
        tally = self.tally
        try:
            self._remove_partial(listed, lane)
            if is_partial(key) or not (what := self._proof.what(key)):
                return
            status = status or self._proof.status(key, lane)
            match = self._proof.match(key, lane, status) if status else None
            if match:
                self._delete(key, lane)
        except StorageError as error:
            lane.busy_since = 0.0
            with self._lock:
                tally.failed_files, tally.failure = tally.failed_files + 1, tally.failure or error
            return
        with self._lock:
            if match and status:
                tally.removed[what] += 1
                tally.removed_bytes += status.size_bytes
            elif match is Match.FOREIGN:
                tally.spared_files += 1
                tally.spared += [self._storage.uri(key)] * (len(tally.spared) < MOST_NAMED)

    def _delete(self, key: str, lane: Lane) -> None:
        if not self._what_if:
            self._confirm()
            lane.key, lane.busy_since = key, perf_counter()
            self._storage.delete(key)
            lane.finish(0)

    def _abort_uploads(self) -> None:
        if all(record.finished for _, record in self._proof.entries):
            return
        for folder in self._folders():
            for upload in filter(self._proof.began, list(self._storage.uploads(folder))):
                self.tally.uploads += 1
                if not self._what_if:
                    self._storage.abort(upload)
