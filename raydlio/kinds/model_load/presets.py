"""Generates a model's safetensors files from a preset, under Hugging Face's Llama names."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raydlio.config.presets import presets
from raydlio.config.workload import Workload
from raydlio.dataset.writer import watched
from raydlio.errors import UsageError
from raydlio.formats.safetensors_header import encode_header
from raydlio.kinds.model_load.files import INDEX
from raydlio.kinds.model_load.recipe import ModelRecipe, digest, index_text, shard_chunks
from raydlio.rank.context import RankContext
from raydlio.rank.storage import flush_storage
from raydlio.storage.base import Lane, StorageOptions
from raydlio.workspace.proof import Proof
from raydlio.workspace.record import LeaseRecord

_SHARD_BYTES = 5_000_000_000  # The default of Hugging Face's `save_pretrained`.
_DTYPE, _ITEM_BYTES = "BF16", 2
NamedShape = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shard:
    key: str
    tensors: tuple[NamedShape, ...]

    @property
    def header(self) -> tuple[bytes, int]:
        """The encoded header, and the number of bytes that follow it."""
        return encode_header(self.tensors, _DTYPE, _ITEM_BYTES)

    @property
    def size_bytes(self) -> int:
        header, data_bytes = self.header
        return len(header) + data_bytes


def preset_shards(model: str, scale: float) -> list[Shard]:
    """`scale` shrinks each tensor's first dimension, and the shards with them."""
    if not 0 < scale <= 1:
        raise UsageError(f"--scale is {scale}", "Give a share above 0, and at most 1.")
    groups: list[list[NamedShape]] = [[]]
    room = limit = _SHARD_BYTES * scale
    for name, (first, *rest) in _tensors(model):
        shape = (max(1, round(first * scale)), *rest)
        size = math.prod(shape) * _ITEM_BYTES
        if size > room and groups[-1]:
            groups.append([])
            room = limit
        groups[-1].append((name, shape))
        room -= size
    return [
        Shard(f"model-{number:05}-of-{len(groups):05}.safetensors", tuple(tensors))
        for number, tensors in enumerate(groups, 1)
    ]


def _tensors(model: str) -> Iterator[NamedShape]:
    preset = Workload.preset(model).model
    if preset.type != "transformer":
        known = ", ".join(each.model for each in presets() if each.kind == "checkpoint")
        raise UsageError(f"{model} is not a language model", f"Choose one of {known}.")
    shape = preset.transformer
    hidden, inner = shape.hidden_size, shape.ffn_hidden_size
    keys = hidden // shape.num_attention_heads * shape.num_kv_heads
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    yield "model.embed_tokens.weight", (shape.vocab_size, hidden)
    for number in range(preset.num_layers):
        yield from ((f"model.layers.{number}.{name}.weight", dims) for name, dims in layer.items())
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (shape.vocab_size, hidden)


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
    tensors = {shard.key: [name for name, _ in shard.tensors] for shard in shards}
    return index_text(tensors, sum(shard.size_bytes for shard in shards))


def check_folder(context: RankContext, location: str) -> None:
    context.open_storage(location, StorageOptions(large_writes=True)).check(writing=True)


def flush(context: RankContext, location: str) -> None:
    """A model that was just downloaded has dirty pages, as one that was just generated has."""
    flush_storage(context, context.open_storage(location))
