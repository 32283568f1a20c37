"""The bytes of a cache file: incompressible, unlike any other file's, and cheap to check."""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import blake2b
from time import perf_counter

import numpy as np

from raydlio.errors import StorageError
from raydlio.formats.noise import Noise
from raydlio.storage.base import ALIGNMENT, Lane, Storage

_BLOCK_WORDS = ALIGNMENT // 8


class WrongBytesError(StorageError):
    """The storage returned something other than what was written."""


class CacheContent:
    """Each piece of a file is the same noise, XORed with a hash of its name and offset."""

    def __init__(self, storage: Storage, piece_bytes: int) -> None:
        self._storage, self._piece_bytes = storage, piece_bytes
        self._noise = np.frombuffer(Noise(piece_bytes).take(piece_bytes), np.uint64)
        self._block_starts = self._noise[::_BLOCK_WORDS].copy()

    def write(self, key: str, size_bytes: int, lane: Lane, *, sync: bool) -> float:
        """Returns the seconds from the last piece until the file was complete: the sync."""
        lane.key, lane.busy_since = key, perf_counter()
        self._storage.write(key, self._pieces(key, size_bytes, lane), sync=sync)
        last_piece_at, lane.busy_since = lane.busy_since, 0.0
        return perf_counter() - last_piece_at

    def read(self, key: str, size_bytes: int, lane: Lane) -> None:
        """From the storage, not the page cache. A word of every 4 KiB, and the last, is checked."""
        with self._storage.open(key, lane) as source:
            if self._storage.evicts and not self._storage.options.direct:
                source.evict()
            for offset in range(0, size_bytes, self._piece_bytes):
                piece = source.read(offset, min(self._piece_bytes, size_bytes - offset))
                words, mask = np.frombuffer(piece, np.uint64), self._mask(key, offset)
                starts = words[::_BLOCK_WORDS] ^ mask
                is_right = np.array_equal(starts, self._block_starts[: len(starts)])
                if not is_right or words[-1] ^ mask != self._noise[len(words) - 1]:
                    raise WrongBytesError(
                        f"{source.uri}: the {len(piece):,} bytes at offset {offset:,} are not "
                        "those that were written",
                        "Check the storage, and any cache before it, for lost or mixed-up writes.",
                    )
            source.release()

    def _pieces(self, key: str, size_bytes: int, lane: Lane) -> Iterator[memoryview]:
        for offset in range(0, size_bytes, self._piece_bytes):
            length = min(self._piece_bytes, size_bytes - offset)
            piece = lane.buffer(length)[:length]
            words = np.frombuffer(piece, np.uint64)
            np.bitwise_xor(self._noise[: len(words)], self._mask(key, offset), out=words)
            yield piece
            lane.finish(length)
            lane.busy_since = perf_counter()

    def _mask(self, key: str, offset: int) -> np.uint64:
        return mask_of(self._storage.root.rpartition("/")[2], key, offset)


def mask_of(run: str, key: str, offset: int) -> np.uint64:
    digest = blake2b(f"{run} {key} {offset}".encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest))
