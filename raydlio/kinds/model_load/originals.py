"""What a generated model's shards should hold, for the check of the bytes that a load reads."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from raydlio.formats.arrays.safetensors import Entry
from raydlio.kinds.model_load.files import ModelFile
from raydlio.kinds.model_load.generating import ModelRecipe, Shard, shard_chunks
from raydlio.rank.byte_check import Originals
from raydlio.rank.byte_samples import ByteSampler
from raydlio.storage.base import Chunk
from raydlio.workspace.record import FOLDER, LeaseRecord


@dataclass(frozen=True, kw_only=True)
class ModelOriginals(Originals):
    shards: Mapping[str, Shard]

    advice = (
        "Generate the model again in an empty folder, with --model. If the weights are your own, "
        f"load them from a folder without raydlio's {FOLDER}/ and raydlio-files.json."
    )

    def content(self, key: str) -> Iterable[Chunk] | None:
        return shard_chunks(*self.shards[key].header) if key in self.shards else None

    def sampler(self) -> ByteSampler:
        return ByteSampler(sum(s.size_bytes for s in self.shards.values()) // len(self.shards))


def originals_of(
    location: str,
    generated: Sequence[Shard],
    records: Sequence[LeaseRecord],
    found: Sequence[ModelFile],
) -> ModelOriginals | None:
    """Of the shards that this run `generated`, or else of those that an earlier one kept.

    A shard with another header than the recorded one holds the user's weights.
    """
    shards, written_until = generated, math.inf
    if not generated:
        recipes = [ModelRecipe(**record.recipe or {}) for record in records]
        seeds = {each for recipe in recipes for each in recipe.shards.items()}
        described = (
            Shard(
                file.key,
                tuple(Entry(t.name, t.dtype, t.shape, t.stop - t.start) for t in file.tensors),
            )
            for file in (found if seeds else ())
        )
        shards = [each for each in described if (each.key, zlib.crc32(each.header[0])) in seeds]
        written_until = max((record.ended_at or 0 for record in records), default=0)
    if not shards:
        return None
    by_key = {shard.key: shard for shard in shards}
    return ModelOriginals(location=location, written_until=written_until, shards=by_key)
