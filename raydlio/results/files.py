"""Finding saved results and reading their files, on this machine or in an object store."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raydlio.config.locations import NULL, PathLike, is_object_location, normalize_location
from raydlio.errors import UsageError
from raydlio.results.base import RESULT_FILE, SEARCH_FILE
from raydlio.results.storage_process import StorageProcess
from raydlio.storage.base import join_key
from raydlio.storage.posix import NEVER_ENTERED
from raydlio.storage.registry import open_storage
from raydlio.units import natural_order

DLIO_SUMMARY = "summary.json"
_RESTORE = "Copy the result's folder again from where the run left it."

UNFINISHED_FILE = "unfinished.json"
MAIN_FILES = (RESULT_FILE, SEARCH_FILE, DLIO_SUMMARY, UNFINISHED_FILE)
"""In order of preference, where a folder has several."""
_WHAT_TO_GIVE = f"Give a result's folder, its {RESULT_FILE}, or DLIO's {DLIO_SUMMARY}."


@dataclass(frozen=True)
class Saved:
    """A result's main JSON file, and the files beside it."""

    folder: str
    name: str
    store: StorageProcess | None = None
    """Reaches the folder, if it is in an object store."""

    @property
    def path(self) -> str:
        return self.beside(self.name)

    @property
    def has_own_folder(self) -> bool:
        """A file of another name is a copy, and its neighbours may belong to any run."""
        return self.name in MAIN_FILES

    @property
    def results_path(self) -> str:
        return self.folder if self.has_own_folder else self.path

    def beside(self, name: str) -> str:
        return join_key(self.folder, name)

    def read(self, name: str) -> bytes | None:
        if self.store:
            if self.store.call(self.folder, "size", name) is None:
                return None
            return bytes(self.store.call(self.folder, "read_bytes", name))
        storage = open_storage(self.folder)
        return None if storage.size(name) is None else storage.read_bytes(name)

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (content := self.read(name)) is None:
            return None
        try:
            # From bytes, so that a BOM or UTF-16 does no harm. DLIO writes NaN for "no figure".
            document = json.loads(content, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, f"not JSON ({error})") from None
        if not isinstance(document, dict):
            raise self.damaged(name, "not a JSON object")
        return document

    def damaged(self, name: str, problem: str) -> UsageError:
        if not self.has_own_folder:
            return UsageError(f"{self.path} is damaged, or no result: {problem}", _WHAT_TO_GIVE)
        return UsageError(f"{self.beside(name)} is damaged: {problem}", _RESTORE)


def find_saved(path: PathLike, store: StorageProcess) -> list[Saved]:
    """The result that the path names and all results below it, in the order of their names."""
    location = normalize_location(path)
    if location == NULL:
        raise UsageError("null:// holds no results", _WHAT_TO_GIVE)
    remote = is_object_location(location)
    if location.lower().endswith(".json") if remote else os.path.isfile(location):
        folder, _, name = location.rpartition("/")
        return [Saved(folder or "/", name, store if remote else None)]
    if not remote and not os.path.isdir(location):
        raise UsageError(f"{location}: no such file or folder", _WHAT_TO_GIVE)
    found = list(_in_store(location, store) if remote else _on_disk(location))
    if not found:
        raise UsageError(
            f"{location} holds no results",
            f"{_WHAT_TO_GIVE} A run writes none before its timing begins.",
        )
    return sorted(found, key=lambda saved: natural_order(saved.folder))


def _on_disk(root: str) -> Iterator[Saved]:
    def refuse(error: OSError) -> None:
        if error.filename == root:  # Unreadable subfolders, such as lost+found, are skipped.
            raise UsageError(f"cannot list {root}: {error.strerror}", "Check its permissions.")

    for folder, below, names in os.walk(root, onerror=refuse):
        below[:] = set(below) - NEVER_ENTERED
        if name := next((name for name in MAIN_FILES if name in names), None):
            if name == SEARCH_FILE:  # Its trials belong to it.
                below.clear()
            yield Saved(folder, name)


def _in_store(root: str, store: StorageProcess) -> Iterator[Saved]:
    names: dict[str, str] = {}
    for key in sorted(store.call(root, "list")):
        folder, _, name = f"{root}/{key}".rpartition("/")
        if name in MAIN_FILES:
            names.setdefault(folder, name)
    for folder, name in names.items():
        parents = (folder.rsplit("/", depth)[0] for depth in range(1, folder.count("/")))
        if not any(names.get(parent) == SEARCH_FILE for parent in parents):
            yield Saved(folder, name, store)
