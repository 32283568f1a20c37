"""The bytes of a generated dataset, which follow from its parameters."""

from __future__ import annotations

import json
import re
import threading
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raydlio.config.workload import Workload
from raydlio.dataset.manifest import COMPLETE_KEY, KEY, Manifest, load_manifest, parse_manifest
from raydlio.dataset.names import SPLITS, Names
from raydlio.dataset.size import encoding_bytes
from raydlio.errors import DatasetError
from raydlio.formats.base import Format, Shape
from raydlio.formats.common.shapes import ShapeFinder, mean_shape
from raydlio.formats.noise import Noise
from raydlio.formats.registry import open_format
from raydlio.storage.base import Chunk, Storage
from raydlio.units import GIB
from raydlio.workspace.file_list import clue_named
from raydlio.workspace.recipe import File, Match, Recipe, telling_head
from raydlio.workspace.record import LeaseRecord

_MEMORY_BYTES = 2 * GIB
_INDEX = re.compile(r".*_(\d{1,18})_of_\d+\.", re.DOTALL)
_CLAIMS = ".raydlio-datagen"  # Where a killed datagen of an earlier release left its claim.
_CLAIM = re.compile(rf"{re.escape(_CLAIMS)}/\d+_[0-9a-f]{{8}}_\d+_[\w.-]*\.claim")


@dataclass(frozen=True)
class DatasetRecipe(Recipe):
    what = "dataset"
    dataset: dict[str, Any]
    """As in the manifest."""
    encoders: str = field(default="", compare=False)
    """The libraries that encoded all its files, if any did and they are known."""

    def __post_init__(self) -> None:
        self._splits  # noqa: B018

    def noise(self, position: int) -> Noise:
        """The same workload always gives the same bytes, and no other workload shares them."""
        return Noise(self._salt, position)

    def content(self, key: str) -> Iterator[Chunk] | None:
        """The bytes of the data file at this key, or None if the dataset has no such file."""
        position, data_key = self._locate(key) or (0, None)
        if key != data_key:
            return None
        return self._format.encode(self._shapes.shape(position), self.noise(position))

    def keys(self, first: int, step: int) -> Iterator[str]:
        """The keys of every `step`-th data file, each after those of its index files."""
        for names in self._splits:
            for key in names.keys(range(first, names.count, step)):
                yield from (*self._sidecar_keys(key), key)

    def names(self, key: str) -> bool:
        return key in self.markers() or bool(self._locate(key) or _CLAIM.fullmatch(key))

    def match(self, file: File) -> Match:
        if not (found := self._locate(file.key)):
            return self._match_bookkeeping(file)
        position, data_key = found
        shape = self._shapes.shape(position)
        if file.key != data_key:  # DLIO writes the very same index for a file of the same size.
            if file.match_other(data_key) is Match.FOREIGN:
                return Match.FOREIGN
            content = self._format.sidecars(data_key, shape)[file.key]
            return file.compare([content], len(content), None)
        with self._encoders:
            size_bytes, head_bytes = self._format.file_bytes(shape), self._head_bytes(shape)
            encodings = self._format.encodings(shape, self.noise(position))
            matches = (file.compare(chunks, size_bytes, head_bytes) for chunks in encodings)
            return next(filter(None, matches), Match.FOREIGN)

    def folders(self) -> Sequence[str]:
        indexes = self._sidecar_keys(self._splits[0].key(0))
        return sorted({*SPLITS, _CLAIMS, *(key.partition("/")[0] for key in indexes)})

    def makes_folder(self, folder: str) -> bool:
        top, *below = folder.split("/")
        return top in self.folders() and all(name.isdecimal() or name in SPLITS for name in below)

    def markers(self) -> Sequence[str]:
        return KEY, COMPLETE_KEY

    @classmethod
    def clue(cls, key: str) -> tuple[str, str] | None:
        return clue_named(KEY, key)

    @classmethod
    def recover(cls, storage: Storage, clues: Collection[str]) -> Iterator[LeaseRecord]:
        try:
            manifest, status = load_manifest(storage), storage.status(KEY)
        except DatasetError:  # An unreadable manifest identifies no dataset.
            return
        if manifest and status:
            status = storage.status(COMPLETE_KEY) or status
            yield cls(manifest.dataset).recovered(status.modified_at, finished=manifest.complete)

    @cached_property
    def _splits(self) -> list[Names]:
        manifest = Manifest(id="", complete=False, dataset=self.dataset)
        return [manifest.names(split) for split in SPLITS]

    @cached_property
    def _format(self) -> Format:
        return open_format(Workload.from_dict({"dataset": self.dataset}))

    @cached_property
    def _salt(self) -> int:
        return zlib.crc32(json.dumps(self.dataset, sort_keys=True).encode())

    @cached_property
    def _shapes(self) -> ShapeFinder:
        return ShapeFinder(self._format.dataset)

    @cached_property
    def _encoders(self) -> threading.Semaphore:
        held_bytes = 2 * encoding_bytes(self._format.dataset)  # Two seeds are compared.
        return threading.Semaphore(max(1, _MEMORY_BYTES // max(1, held_bytes)))

    @cached_property
    def _last_head(self) -> dict[Shape, int | None]:
        return {}

    def _head_bytes(self, shape: Shape) -> int | None:
        if (head_bytes := self._last_head.get(shape, 0)) == 0:
            encode = self._format.encode
            head_bytes = telling_head(encode(shape, Noise(0, 0)), encode(shape, Noise(1, 0)))
            self._last_head.clear()
            self._last_head[shape] = head_bytes
        return head_bytes

    def _sidecar_keys(self, key: str) -> Iterator[str]:
        return iter(self._format.sidecars(key, mean_shape(self._format.dataset)))

    def _locate(self, key: str) -> tuple[int, str] | None:
        """The position and the key of the data file that this is, or is an index of."""
        if not (match := _INDEX.match(key)):
            return None
        index, before = int(match[1]), 0
        for names in self._splits:
            if index < names.count:
                data_key = names.key(index)
                if key == data_key or key in self._sidecar_keys(data_key):
                    return before + index, data_key
            before += names.count
        return None

    def _match_bookkeeping(self, file: File) -> Match:
        if not (content := file.small_content()):
            return Match.FOREIGN if file.status.size_bytes else file.stub()
        if file.key == KEY:
            try:
                manifest = parse_manifest(json.loads(content))
            except (ValueError, KeyError, TypeError, RecursionError):
                return Match.FOREIGN
            is_ours = manifest.dataset == self.dataset and manifest.text() == content
        else:
            is_ours = bool(
                re.fullmatch(b"[0-9a-f]{16}" if file.key == COMPLETE_KEY else b"\n", content)
            )
        return Match.WHOLE if is_ours else Match.FOREIGN
