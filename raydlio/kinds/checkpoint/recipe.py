"""Tells raydlio's checkpoint files from anybody else's. Each file's first sector gives its seed."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from raydlio.kinds.checkpoint.content import BLOCK_BYTES, SECTOR_BYTES, CheckpointContent, signature
from raydlio.kinds.checkpoint.marker import NAME, parse_marker
from raydlio.storage.base import Lane, Storage
from raydlio.workspace.comparison import HEAD_BYTES, File, Match
from raydlio.workspace.recipe import Recipe
from raydlio.workspace.record import LeaseRecord

_KEY = re.compile(rf"(?:(.*)/)?(global_epoch\d+_step\d+/(?:[^/]+\.pt|{NAME}))", re.DOTALL)


@dataclass(frozen=True)
class CheckpointRecipe(Recipe):
    what = "checkpoints"
    checkpoints: list[str]

    def names(self, key: str) -> bool:
        return key.partition("/")[0] in self._checkpoints and self.clue(key) == ("", key)

    def match(self, file: File) -> Match:
        if not (size := file.status.size_bytes):
            return file.stub()
        if file.key.endswith(f"/{NAME}"):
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
        return [f"{name}/{NAME}" for name in self.checkpoints]

    def is_part_of(self, other: Recipe) -> bool:
        return isinstance(other, CheckpointRecipe) and self._checkpoints <= other._checkpoints

    @classmethod
    def clue(cls, key: str) -> tuple[str, str] | None:
        return (match[1] or "", match[2]) if (match := _KEY.fullmatch(key)) else None

    @classmethod
    def recover(cls, storage: Storage, clues: Collection[str]) -> Iterator[LeaseRecord]:
        """DeepSpeed's and DLIO's own checkpoints have the same names."""
        found: set[str] = set()
        for key in sorted(clues, key=lambda key: not key.endswith(NAME)):
            name, _, last = key.partition("/")
            if name in found or not ((status := storage.status(key)) and status.is_regular):
                continue
            if last == NAME or _is_signed(storage, key, status.size_bytes):
                found.add(name)
                yield cls([name]).recovered(status.modified_at if last == NAME else None)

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
        return parse_marker(json.loads(content)).text().encode() == content
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
