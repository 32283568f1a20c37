"""Millions of file names in little memory: Arrow arrays, and compressed blocks for the ranks."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import NDArray

SAMPLE_FILES = 32  # The most that a check opens ahead of the timing.

_CHUNK_KEYS = 1 << 16
_BLOCK_KEYS = 256  # A rank unpacks a block between two reads, so that must be quick.


class KeyCollector:
    def __init__(self) -> None:
        self._chunks: list[pa.Array] = []
        self._open: list[str] = []

    def add(self, key: str) -> None:
        self._open.append(key)
        if len(self._open) == _CHUNK_KEYS:
            self.chunks()

    def chunks(self) -> list[pa.Array]:
        import pyarrow as pa

        self._chunks.append(pa.array(self._open, pa.large_string()))
        self._open = []
        return self._chunks


def sorted_keys(chunks: list[pa.Array]) -> pa.Array:
    import pyarrow as pa

    return pa.chunked_array(chunks, pa.large_string()).combine_chunks().sort()


def spaced(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly from the first to the last."""
    return sorted({step * (count - 1) // (most - 1) for step in range(most if count else 0)})


@dataclass(frozen=True)
class PackedKeys:
    """Some keys on their way to a rank, which needs no pyarrow to read them."""

    blocks: tuple[bytes, ...]

    @classmethod
    def of(cls, keys: pa.Array, indices: NDArray[Any]) -> PackedKeys:
        blocks = []
        for start in range(0, len(indices), _CHUNK_KEYS):
            chunk = keys.take(indices[start : start + _CHUNK_KEYS]).to_numpy(zero_copy_only=False)
            for at in range(0, len(chunk), _BLOCK_KEYS):
                blocks.append(zlib.compress("\0".join(chunk[at : at + _BLOCK_KEYS]).encode(), 1))
        return cls(tuple(blocks))

    def __iter__(self) -> Iterator[str]:
        return self.starting_at(0)

    def starting_at(self, index: int) -> Iterator[str]:
        blocks = islice(self.blocks, index // _BLOCK_KEYS, None)
        keys = chain.from_iterable(zlib.decompress(each).decode().split("\0") for each in blocks)
        return islice(keys, index % _BLOCK_KEYS, None)
