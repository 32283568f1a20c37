"""Tells a generated model's files from real ones. A shard's bytes follow from its own header."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from raydlio.errors import NotFoundError
from raydlio.formats.noise import Noise
from raydlio.formats.safetensors_header import LENGTH_BYTES
from raydlio.kinds.model_load.files import INDEX
from raydlio.storage.base import Chunk, Lane, Storage
from raydlio.units import MIB
from raydlio.workspace.comparison import HEAD_BYTES, File, Match
from raydlio.workspace.file_list import NAME, clue_named, listed_names
from raydlio.workspace.recipe import Recipe
from raydlio.workspace.record import LeaseRecord

_LARGEST_HEADER_BYTES = MIB


def shard_chunks(header: bytes, data_bytes: int) -> Iterator[Chunk]:
    return chain([header], Noise(zlib.crc32(header), data_bytes).chunks(data_bytes))


def index_text(tensors_by_shard: Mapping[str, Sequence[str]], size_bytes: int) -> bytes:
    weight_map = {name: key for key, names in tensors_by_shard.items() for name in names}
    index = {"metadata": {"total_size": size_bytes}, "weight_map": weight_map}
    return json.dumps(index, indent=2).encode()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class ModelRecipe(Recipe):
    what = "model"
    shards: dict[str, int]
    """Each one's key, and its seed: the CRC-32 of its header."""
    index_digest: str

    def names(self, key: str) -> bool:
        return key == INDEX or key in self.shards

    def match(self, file: File) -> Match:
        if not file.status.size_bytes:
            return file.stub()
        if file.key == INDEX:
            is_ours = digest(file.small_content()) == self.index_digest
            return Match.WHOLE if is_ours else Match.FOREIGN
        header, _, data_bytes = _header(file.storage, file.key, file.status.size_bytes, file.lane)
        if not header or zlib.crc32(header) != self.shards[file.key]:
            return Match.FOREIGN
        size_bytes, head_bytes = len(header) + data_bytes, len(header) + min(data_bytes, HEAD_BYTES)
        return file.compare(shard_chunks(header, data_bytes), size_bytes, head_bytes)

    def is_part_of(self, other: Recipe) -> bool:
        return isinstance(other, ModelRecipe) and self.shards.keys() <= other.shards.keys()

    def markers(self) -> Sequence[str]:
        return (INDEX,)

    @classmethod
    def clue(cls, key: str) -> tuple[str, str] | None:
        return clue_named(NAME, key)

    @classmethod
    def recover(cls, storage: Storage, clues: Collection[str]) -> Iterator[LeaseRecord]:
        if INDEX not in (names := listed_names(storage) or []):
            return
        sizes = {key: storage.size(key) or 0 for key in names if key != INDEX}
        headers = {key: _header(storage, key, size, Lane(0)) for key, size in sizes.items()}
        tensors = {key: names for key, (_, names, _) in headers.items()}
        seeds = {key: zlib.crc32(header) for key, (header, _, _) in headers.items()}
        recipe = cls(seeds, digest(index_text(tensors, sum(sizes.values()))))
        # A real model's index is another text, so this one's time is that of the generating.
        status = storage.status(INDEX)
        if status and digest(storage.read_bytes(INDEX)) == recipe.index_digest:
            yield recipe.recovered(status.modified_at)
        else:
            yield recipe.recovered(None, finished=bool(status))


def _header(storage: Storage, key: str, size: int, lane: Lane) -> tuple[bytes, list[str], int]:
    """A shard's header, the names of its tensors and their bytes. Nothing if it has none."""
    if size <= LENGTH_BYTES:
        return b"", [], 0
    try:
        with storage.open(key, lane) as source:
            stop = LENGTH_BYTES + int.from_bytes(source.read(0, LENGTH_BYTES), "little")
            header = (
                bytes(source.read(0, stop)) if stop <= min(size, _LARGEST_HEADER_BYTES) else b""
            )
        tensors = json.loads(header[LENGTH_BYTES:])
        del tensors["__metadata__"]
        data_bytes = max(int(tensor["data_offsets"][1]) for tensor in tensors.values())
    except (NotFoundError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return b"", [], 0
    return (header, list(tensors), data_bytes) if data_bytes > 0 else (b"", [], 0)
