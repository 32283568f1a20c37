"""Generates a model's safetensors files from its description, as Hugging Face publishes them.

A shard's bytes follow from its own header, which tells a generated model from a real one.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from raydlio.config.models.description import ITEM_BYTES, Model, Weight
from raydlio.config.models.quantization import served_weights
from raydlio.dataset.writer import watched
from raydlio.errors import NotFoundError
from raydlio.formats.arrays.safetensors import LENGTH_BYTES, Entry, encode_header
from raydlio.formats.noise import Noise
from raydlio.kinds.model_load.files import INDEX
from raydlio.rank.context import RankContext
from raydlio.rank.storage import flush_storage
from raydlio.storage.base import Chunk, Lane, Storage, StorageOptions
from raydlio.units import MIB
from raydlio.workspace.file_list import NAME, clue_named, listed_names
from raydlio.workspace.proof import Proof
from raydlio.workspace.recipe import HEAD_BYTES, File, Match, Recipe
from raydlio.workspace.record import LeaseRecord

_SHARD_BYTES = 5_000_000_000  # What most published models have.
_LARGEST_HEADER_BYTES = MIB
_MOST_TENSORS = 5000  # Of a shard, which keeps its header below that.


@dataclass(frozen=True)
class Shard:
    key: str
    tensors: tuple[Entry, ...]

    @cached_property
    def header(self) -> tuple[bytes, int]:
        """The encoded header, and the number of bytes that follow it."""
        return encode_header(self.tensors)

    @property
    def size_bytes(self) -> int:
        header, data_bytes = self.header
        return len(header) + data_bytes


def shards_of(model: Model, scale: float) -> list[Shard]:
    """`scale` shrinks each tensor, and the shards with them."""
    groups: list[list[Weight]] = [[]]
    room = limit = _SHARD_BYTES * scale
    for weight in served_weights(model):
        weight = _shrunk(weight, scale)
        if (weight.size_bytes > room and groups[-1]) or len(groups[-1]) == _MOST_TENSORS:
            groups.append([])
            room = limit
        groups[-1].append(weight)
        room -= weight.size_bytes
    return [
        Shard(f"model-{number:05}-of-{len(groups):05}.safetensors", _entries(weights))
        for number, weights in enumerate(groups, 1)
    ]


def _shrunk(weight: Weight, scale: float) -> Weight:
    shape, rows = list(weight.shape), int(len(weight.shape) > 2)  # A stack keeps all its experts.
    shape[rows] = max(1, round(shape[rows] * scale))
    return weight._replace(shape=tuple(shape))


def _entries(weights: Sequence[Weight]) -> tuple[Entry, ...]:
    ordered = sorted(weights, key=_file_order)
    return tuple(Entry(each.name, each.dtype, each.shape, each.size_bytes) for each in ordered)


def _file_order(weight: Weight) -> tuple[int, str]:
    """The safetensors library writes the widest types first, and each type by name."""
    return -ITEM_BYTES[weight.dtype], weight.name


def recipe_of(shards: Sequence[Shard]) -> ModelRecipe:
    seeds = {shard.key: zlib.crc32(shard.header[0]) for shard in shards}
    return ModelRecipe(seeds, digest(_index(shards)))


def write_shards(
    context: RankContext, location: str, records: Sequence[LeaseRecord], shards: Sequence[Shard]
) -> None:
    """Write this rank's share of the shards."""
    largest_bytes = max(shard.size_bytes for shard in shards)
    options = StorageOptions(large_writes=True, largest_file_bytes=largest_bytes)
    proof, lane = Proof(context.open_storage(location, options), records, [ModelRecipe]), Lane(0)
    context.activity.begin("generating the model", 0, [lane], location)
    for shard in shards[context.rank :: context.ranks]:
        chunks = shard_chunks(*shard.header)
        proof.write(shard.key, watched(chunks, lane), lane)
        context.activity.done += 1


def write_index(
    context: RankContext, location: str, records: Sequence[LeaseRecord], shards: Sequence[Shard]
) -> None:
    proof = Proof(context.open_storage(location), records, [ModelRecipe])
    proof.write(INDEX, [_index(shards)], Lane(0))


def _index(shards: Sequence[Shard]) -> bytes:
    tensors = {shard.key: [each.name for each in shard.tensors] for shard in shards}
    return _index_text(tensors, sum(shard.size_bytes for shard in shards))


def check_folder(context: RankContext, location: str) -> None:
    context.activity.begin("storage check")
    context.open_storage(location, StorageOptions(large_writes=True)).check(writing=True)


def flush(context: RankContext, location: str) -> None:
    """A model that was just downloaded has dirty pages, as one that was just generated has."""
    flush_storage(context, context.open_storage(location))


def shard_chunks(header: bytes, data_bytes: int) -> Iterator[Chunk]:
    return chain([header], Noise(zlib.crc32(header), data_bytes).chunks(data_bytes))


def _index_text(tensors_by_shard: Mapping[str, Sequence[str]], size_bytes: int) -> bytes:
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
        recipe = cls(seeds, digest(_index_text(tensors, sum(sizes.values()))))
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
