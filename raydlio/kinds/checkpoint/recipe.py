"""A checkpoint's marker, and telling raydlio's checkpoint files from anybody else's.

Each file's first sector gives its seed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from raydlio.kinds.checkpoint.archives import INDEX_NAME, UNFINISHED
from raydlio.kinds.checkpoint.content import BLOCK_BYTES, SECTOR_BYTES, CheckpointContent, signature
from raydlio.kinds.checkpoint.layout import Layout
from raydlio.storage.base import Lane, Storage
from raydlio.storage.documents import load_document
from raydlio.workspace.recipe import HEAD_BYTES, File, Match, Recipe
from raydlio.workspace.record import LeaseRecord

MARKER_NAME = "raydlio-checkpoint.json"
FORMAT_VERSION = 1

_NAMES = rf"[^/]+\.pt|__\d+_\d+\.distcp|\.metadata(?:\.tmp)?|{MARKER_NAME}"
_KEY = re.compile(rf"(?:(.*)/)?(global_epoch\d+_step\d+/(?:{_NAMES}))", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Marker:
    """The small file that appears in a checkpoint's folder once every rank has saved its part."""

    format_version: int = FORMAT_VERSION
    written_by: str
    hosts: list[str]
    run_started_at: str
    seed: str
    """Random for each run. With a file's key, it decides the file's bytes."""
    files: int
    bytes: int
    fsync: bool
    layout: dict[str, Any]

    def differences(self, layout: Layout) -> list[str]:
        if (name := self.layout.get("checkpoint.layout", "deepspeed")) != layout.name:
            return [f"it is {name} there and {layout.name} here"]
        return [
            f"{key} is {self.layout.get(key)} there and {wanted} here"
            for key, wanted in layout.describe().items()
            if self.layout.get(key) != wanted
        ]

    def save(self, storage: Storage, checkpoint: str) -> None:
        storage.write(f"{checkpoint}/{MARKER_NAME}", [self.text().encode()], sync=self.fsync)

    def text(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def load_marker(storage: Storage, checkpoint: str) -> Marker | None:
    hint = "Delete that one file, and save the checkpoint again."
    return load_document(
        storage, f"{checkpoint}/{MARKER_NAME}", FORMAT_VERSION, _parse_marker, hint
    )


def _parse_marker(content: dict[str, Any]) -> Marker:
    content["layout"] = dict(content["layout"])
    return Marker(**content)


@dataclass(frozen=True)
class CheckpointRecipe(Recipe):
    what = "checkpoints"
    checkpoints: list[str]
    others: list[str] = field(default_factory=list)
    """The files of each checkpoint whose names are a user's own, from `--like`."""

    @classmethod
    def of(cls, checkpoints: Sequence[str], layout: Layout) -> CheckpointRecipe:
        ranks = range(layout.ranks) if layout.source else ()
        names = [file.name for rank in ranks for file in layout.saved_by(rank)]
        names += [index.name + UNFINISHED for index in layout.indexes]
        return cls(list(checkpoints), sorted(n for n in names if not re.fullmatch(_NAMES, n)))

    def names(self, key: str) -> bool:
        checkpoint, _, name = key.partition("/")
        is_named = name in self._others or self.clue(key) == ("", key)
        return checkpoint in self._checkpoints and is_named

    def match(self, file: File) -> Match:
        if not (size := file.status.size_bytes):
            return file.stub()
        if file.key.endswith(f"/{MARKER_NAME}"):
            return Match.WHOLE if _is_marker(file.small_content()) else Match.FOREIGN
        sector, start = file.head(SECTOR_BYTES), signature(key := _final(file.key))
        if not sector.startswith(start[:size]):
            return Match.FOREIGN
        if size < SECTOR_BYTES:  # Too short to give its seed.
            return Match.WHOLE if size >= len(start) or file.is_untouched else file.stub()
        # The bytes after the last whole sector depend on whether the file was to end there.
        for size_bytes in dict.fromkeys((size, size + -size % SECTOR_BYTES)):
            content = CheckpointContent.beginning_with(sector, key, size_bytes)
            blocks = map(content.block, range(0, size_bytes, BLOCK_BYTES))
            if match := file.compare(blocks, size_bytes, min(size, HEAD_BYTES)):
                return match
        return Match.FOREIGN

    def folders(self) -> Sequence[str]:
        return self.checkpoints

    def makes_folder(self, folder: str) -> bool:
        checkpoint, _, below = folder.partition("/")
        is_made = not below or any(name.startswith(f"{below}/") for name in self.others)
        return checkpoint in self._checkpoints and is_made

    def markers(self) -> Sequence[str]:
        return [f"{name}/{MARKER_NAME}" for name in self.checkpoints]

    def is_part_of(self, other: Recipe) -> bool:
        if not isinstance(other, CheckpointRecipe):
            return False
        return self._checkpoints <= other._checkpoints and self._others <= other._others

    @classmethod
    def clue(cls, key: str) -> tuple[str, str] | None:
        return (match[1] or "", match[2]) if (match := _KEY.fullmatch(key)) else None

    @classmethod
    def recover(cls, storage: Storage, clues: Collection[str]) -> Iterator[LeaseRecord]:
        """DeepSpeed's and DLIO's own checkpoints have the same names."""
        found: set[str] = set()
        for key in sorted(clues, key=lambda key: not key.endswith(MARKER_NAME)):
            name, _, last = key.partition("/")
            if name in found or not ((status := storage.status(key)) and status.is_regular):
                continue
            if last == MARKER_NAME or _is_signed(storage, key, status.size_bytes):
                found.add(name)
                yield cls([name]).recovered(status.modified_at if last == MARKER_NAME else None)

    @cached_property
    def _checkpoints(self) -> frozenset[str]:
        return frozenset(self.checkpoints)

    @cached_property
    def _others(self) -> frozenset[str]:
        return frozenset(self.others)


def _final(key: str) -> str:
    """An index has the bytes of the name that it will get."""
    return key.removesuffix(UNFINISHED) if key.endswith(f"/{INDEX_NAME}{UNFINISHED}") else key


def _is_signed(storage: Storage, key: str, size_bytes: int) -> bool:
    if size_bytes < len(start := signature(_final(key))):
        return False
    with storage.open(key, Lane(0)) as source:
        return source.read(0, len(start)) == start


def _is_marker(content: bytes) -> bool:
    try:
        return _parse_marker(json.loads(content)).text().encode() == content
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
