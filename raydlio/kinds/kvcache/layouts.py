"""How each engine keeps a model's cache in files: their sizes and names, and its threads.

The facts are those of LMCache 0.5.7's `fs_native` adapter and of vLLM 0.36's `fs` tier.
"""

from __future__ import annotations

from collections import Counter
from hashlib import blake2b
from typing import Literal, NamedTuple

from raydlio.config.models.description import LatentAttention, Model
from raydlio.units import MIB

CacheLayout = Literal["lmcache", "vllm"]

CHUNK_TOKENS = {"lmcache": 256, "vllm": 64}
VLLM_BLOCK_STEP = 16
"""vLLM's attention kernels take blocks of a multiple of this many tokens."""
VLLM_STEP_TOKENS = 8192
"""What its server prefills in one step on an H100. Each step's blocks are stored as one job."""
_VLLM_THREADS = 16
_LMCACHE_WORKERS, _LMCACHE_READERS, _LMCACHE_READ_BYTES = 4, 256, 1536 * MIB


class Parts(NamedTuple):
    """The files that hold one chunk. All have the same size."""

    token_bytes: int
    """Of each."""
    windows: tuple[int | None, ...]
    """For each, the sliding window of its layers in tokens, or None if a hit needs every chunk."""


def parts_of(model: Model, layout: CacheLayout, tensor_parallel: int) -> Parts:
    # Every rank holds the same latent vector, and both engines store it once.
    shards = 1 if isinstance(model.attention, LatentAttention) else tensor_parallel
    layer_bytes = model.kv_values(tensor_parallel) * model.kv_item_bytes
    if layout == "lmcache":  # A file for each rank, with all layers, whatever their windows.
        return Parts(model.layers * layer_bytes, (None,) * shards)
    # A file for each group of layers, with all ranks. The groups are padded to one size.
    layers = Counter(model.windows)
    fewest, most = min(layers.values()), max(layers.values())
    size = most if most < 1.5 * fewest else fewest
    windows = tuple(window for window, count in layers.items() for _ in range(-(-count // size)))
    return Parts(size * shards * layer_bytes, windows)


def default_threads(layout: CacheLayout, file_bytes: int) -> tuple[int, int]:
    """For reading and for writing."""
    if layout == "vllm":
        return _VLLM_THREADS, _VLLM_THREADS
    return max(1, min(_LMCACHE_READERS, _LMCACHE_READ_BYTES // file_bytes)), _LMCACHE_WORKERS


def file_name(layout: CacheLayout, model: str, chunk: int, part: int, parts: int) -> str:
    name = blake2b(chunk.to_bytes(8), digest_size=32).hexdigest()
    if layout == "lmcache":  # The world's size and the rank, and then the same within the host.
        return f"{model}@0x{2 * f'{parts:02x}{part:02x}'}@0@{name}.data"
    settings = blake2b(model.encode(), digest_size=6).hexdigest()
    return f"{model}_{settings}_r0/{name[:3]}/{name[3:5]}_g{part}/{name}.bin"
