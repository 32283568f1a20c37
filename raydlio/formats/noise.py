"""Bytes that storage can neither compress nor deduplicate, and ways to make a file of them."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from raydlio.storage.base import Chunk

CHUNK_BYTES = 1 << 20  # Small enough to stay in the CPU's cache between generating and writing.


class Noise:
    """A stream that is the same for the same seed, and unrelated to that of any other seed."""

    def __init__(self, *seed: int) -> None:
        self.seed = seed
        self._bits = np.random.SFC64(seed)

    def take(self, size_bytes: int) -> memoryview:
        """The next bytes, in a new writable buffer. Other threads run meanwhile."""
        words = self._bits.random_raw(-(-size_bytes // 8))
        return words.view(np.uint8)[:size_bytes].data

    def chunks(self, size_bytes: int) -> Iterator[memoryview]:
        for start in range(0, size_bytes, CHUNK_BYTES):
            yield self.take(min(CHUNK_BYTES, size_bytes - start))


def gathered(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The same bytes with small chunks joined, so that a small file is one write."""
    held = bytearray()
    for chunk in chunks:
        small = len(chunk) < CHUNK_BYTES
        if small:
            held += chunk
        if held and (not small or len(held) >= CHUNK_BYTES):
            yield held
            held = bytearray()
        if not small:
            yield chunk
    if held:
        yield held


def varint(number: int) -> bytes:
    """An integer in groups of seven bits, as Protocol Buffers and Thrift write it."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


class Sink(io.RawIOBase):
    """A file that a library writes from front to back, and that is emptied as it goes."""

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self._size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._held.append(data := bytes(data))
        self._size += len(data)
        return len(data)

    def tell(self) -> int:
        return self._size

    def drain(self) -> list[bytes]:
        held, self._held = self._held, []
        return held
