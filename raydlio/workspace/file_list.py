"""Release 0.2 left a list of names, and no record, beside a model, a KV cache or a suite's data."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from raydlio.errors import NotFoundError
from raydlio.storage.base import Storage
from raydlio.workspace.recipe import File, Match, Recipe
from raydlio.workspace.record import LeaseRecord

NAME = "raydlio-files.json"


def clue_named(name: str, key: str) -> tuple[str, str] | None:
    """For `Recipe.clue`: a file of this name shows data in the folder that it lies in."""
    folder, _, last = key.rpartition("/")
    return (folder, name) if last == name else None


def listed_names(storage: Storage) -> list[str] | None:
    """The shell patterns in the folder's list. None if it has no such list."""
    try:
        return _names_in(storage.read_bytes(NAME))
    except NotFoundError:
        return None


def _names_in(content: bytes) -> list[str] | None:
    try:
        names = list(map(str, json.loads(content)["files"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    written = json.dumps({"format_version": 1, "files": names}, indent=2) + "\n"
    return names if content == written.encode() else None


@dataclass(frozen=True)
class FileList(Recipe):
    """The list itself. It proves nothing of the files that it names."""

    what = "marker"

    def names(self, key: str) -> bool:
        return key == NAME

    def match(self, file: File) -> Match:
        return Match.FOREIGN if _names_in(file.small_content()) is None else Match.WHOLE

    def folders(self) -> Sequence[str]:
        return ()

    def markers(self) -> Sequence[str]:
        return (NAME,)

    @classmethod
    def clue(cls, key: str) -> tuple[str, str] | None:
        return clue_named(NAME, key)

    @classmethod
    def recover(cls, storage: Storage, clues: Collection[str]) -> Iterator[LeaseRecord]:
        if listed_names(storage) is not None:
            yield cls().recovered(None)
