"""A checkpoint's marker, and telling raydlio's checkpoint files from anybody else's.

Each file's first sector gives its seed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from raydlio.kinds.checkpoint.content import BLOCK_BYTES, SECTOR_BYTES, CheckpointContent, signature
from raydlio.kinds.checkpoint.plan import Layout
from raydlio.storage.base import Lane, Storage
from raydlio.storage.documents import load_document
from raydlio.workspace.recipe import HEAD_BYTES, File, Match, Recipe
from raydlio.workspace.record import LeaseRecord

MARKER_NAME = "raydlio-checkpoint.json"
FORMAT_VERSION = 1

_KEY = re.compile(rf"(?:(.*)/)?(global_epoch\d+_step\d+/(?:[^/]+\.pt|{MARKER_NAME}))", re.DOTALL)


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
        return [
            f"{key} is {self.layout.get(key)} there and {wanted} here"
            for key, wanted in describe(layout).items()
            if self.layout.get(key) != wanted
        ]

    def save(self, storage: Storage, checkpoint: str) -> None:
        storage.write(f"{checkpoint}/{MARKER_NAME}", [self.text().encode()], sync=self.fsync)

    def text(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def describe(layout: Layout) -> dict[str, Any]:
    """The settings that decide the files' names and sizes, as JSON gives them back."""
    model = json.loads(json.dumps(asdict(layout.model)))
    model["parallelism"]["data"] = layout.data
    del model["name"]
    for section in ("parallelism", "transformer"):
        model |= {f"{section}.{key}": value for key, value in model.pop(section).items()}
    keys = {f"model.{key}": value for key, value in model.items()}
    return {"ranks": layout.ranks, "checkpoint.scale": layout.scale, **keys}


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

    def names(self, key: str) -> bool:
        return key.partition("/")[0] in self._checkpoints and self.clue(key) == ("", key)

    def match(self, file: File) -> Match:
        if not (size := file.status.size_bytes):
            return file.stub()
        if file.key.endswith(f"/{MARKER_NAME}"):
            return Match.WHOLE if _is_marker(file.small_content()) else Match.FOREIGN
        sector, start = file.head(SECTOR_BYTES), signature(file.key)
        if not sector.startswith(start[:size]):
            return Match.FOREIGN
        if size < SECTOR_BYTES:  # Too short to give its seed.
            return Match.WHOLE if size >= len(start) or file.is_untouched else file.stub()
        # The bytes after the last whole sector depend on whether the file was to end there.
        for size_bytes in dict.fromkeys((size, size + -size % SECTOR_BYTES)):
            content = CheckpointContent.beginning_with(sector, file.key, size_bytes)
            blocks = map(content.block, range(0, size_bytes, BLOCK_BYTES))
            if match := file.compare(blocks, size_bytes, min(size, HEAD_BYTES)):
                return match
        return Match.FOREIGN

    def folders(self) -> Sequence[str]:
        return self.checkpoints

    def makes_folder(self, folder: str) -> bool:
        return folder in self._checkpoints

    def markers(self) -> Sequence[str]:
        return [f"{name}/{MARKER_NAME}" for name in self.checkpoints]

    def is_part_of(self, other: Recipe) -> bool:
        return isinstance(other, CheckpointRecipe) and self._checkpoints <= other._checkpoints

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


def _is_signed(storage: Storage, key: str, size_bytes: int) -> bool:
    if size_bytes < len(start := signature(key)):
        return False
    with storage.open(key, Lane(0)) as source:
        return source.read(0, len(start)) == start


def _is_marker(content: bytes) -> bool:
    try:
        return _parse_marker(json.loads(content)).text().encode() == content
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
