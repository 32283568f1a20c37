"""The bytes of a cache file: incompressible, unlike any other file's, and cheap to check.

They follow from its run and its name, which also tells it from anybody else's files.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from raydlio.errors import StorageError
from raydlio.formats.noise import Noise
from raydlio.storage.base import ALIGNMENT, Lane, Source, Storage
from raydlio.units import MIB
from raydlio.workspace.file_list import NAME, clue_named, listed_names
from raydlio.workspace.recipe import HEAD_BYTES, File, Match, Recipe
from raydlio.workspace.record import LeaseRecord

_BLOCK_WORDS = ALIGNMENT // 8

_ENDINGS = (".data", ".bin", ".pt")  # Release 0.2 gave LMCache's files the last.
_FOLDER = re.compile(r"[^/]+_r0(/[0-9a-f]{3}(/[0-9a-f]{2}_g\d+)?)?|rank_\d+")  # vLLM's, MLPerf's.
LARGEST_PIECE_BYTES = 8 * MIB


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
        last_piece_at = lane.busy_since
        lane.finish(0)
        return perf_counter() - last_piece_at

    def write_whole(self, key: str, size_bytes: int, lane: Lane) -> None:
        """In one request, with no sync."""
        whole = lane.buffer(size_bytes)[:size_bytes]
        for offset in range(0, size_bytes, self._piece_bytes):
            self._fill(whole[offset : offset + self._piece_bytes], key, offset)
        lane.key, lane.busy_since = key, perf_counter()
        self._storage.write(key, [whole])
        lane.finish(size_bytes)

    def read(self, key: str, size_bytes: int, lane: Lane) -> None:
        """From the storage, not the page cache. A word of every 4 KiB, and the last, is checked.

        The lane's requests are whole pieces, or the whole file.
        """
        with self._storage.open(key, lane) as source:
            if self._storage.evicts and not self._storage.options.direct:
                source.evict()
            for start in range(0, size_bytes, lane.request_bytes):
                view = source.read(start, min(lane.request_bytes, size_bytes - start))
                for at in range(0, len(view), self._piece_bytes):
                    self._check(source, view[at : at + self._piece_bytes], start + at)
            source.release()

    def check_end(self, key: str, size_bytes: int, lane: Lane) -> None:
        """Of the file's last block, from the storage."""
        at = size_bytes - ALIGNMENT
        start = at % self._piece_bytes // 8
        wanted = self._noise[start:][:_BLOCK_WORDS] ^ self._mask(key, at - 8 * start)
        with self._storage.open(key, lane) as source:
            source.evict()
            if source.read(at, ALIGNMENT) != wanted.tobytes():
                raise _wrong_bytes(source, ALIGNMENT, at)

    def _pieces(self, key: str, size_bytes: int, lane: Lane) -> Iterator[memoryview]:
        for offset in range(0, size_bytes, self._piece_bytes):
            length = min(self._piece_bytes, size_bytes - offset)
            self._fill(piece := lane.buffer(length)[:length], key, offset)
            yield piece
            lane.finish(length)
            lane.busy_since = perf_counter()

    def _fill(self, piece: memoryview, key: str, offset: int) -> None:
        words = np.frombuffer(piece, np.uint64)
        np.bitwise_xor(self._noise[: len(words)], self._mask(key, offset), out=words)

    def _check(self, source: Source, piece: memoryview, offset: int) -> None:
        words, mask = np.frombuffer(piece, np.uint64), self._mask(source.key, offset)
        starts = words[::_BLOCK_WORDS] ^ mask
        is_right = np.array_equal(starts, self._block_starts[: len(starts)])
        if not is_right or words[-1] ^ mask != self._noise[len(words) - 1]:
            raise _wrong_bytes(source, len(piece), offset)

    def _mask(self, key: str, offset: int) -> np.uint64:
        return _mask_of(self._storage.root.rpartition("/")[2], key, offset)


def _wrong_bytes(source: Source, size_bytes: int, offset: int) -> WrongBytesError:
    return WrongBytesError(
        f"{source.uri}: the {size_bytes:,} bytes at offset {offset:,} are not those that were "
        "written",
        "Check the storage, and any cache before it, for lost or mixed-up writes.",
    )


def _mask_of(run: str, key: str, offset: int) -> np.uint64:
    digest = blake2b(f"{run} {key} {offset}".encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest))


@dataclass(frozen=True)
class CacheRecipe(Recipe):
    what = "KV cache"
    run: str
    """The name that the run's folder had."""
    piece_bytes: int

    def names(self, key: str) -> bool:
        return key.endswith(_ENDINGS)

    def match(self, file: File) -> Match:
        if (size := file.status.size_bytes) < 8:  # Every whole word of a file shows its seed.
            return Match.FOREIGN if size else file.stub()
        return file.compare(self._pieces(file.key, size), size, min(HEAD_BYTES, size))

    def makes_folder(self, folder: str) -> bool:
        return not folder or bool(_FOLDER.fullmatch(folder))

    @classmethod
    def clue(cls, key: str) -> tuple[str, str] | None:
        return clue_named(NAME, key)

    @classmethod
    def recover(cls, storage: Storage, clues: Collection[str]) -> Iterator[LeaseRecord]:
        if listed_names(storage) not in (["*.pt", "*.bin"], ["rank_*.bin"]):
            return
        run = storage.root.rpartition("/")[2]
        # Release 0.2 did not note the size of its pieces.
        sizes = range(ALIGNMENT, LARGEST_PIECE_BYTES + 1, ALIGNMENT)
        by_first_word = {bytes(Noise(size).take(8)): size for size in sizes}
        piece_bytes = ALIGNMENT
        for key, _ in storage.walk():
            if key.endswith(_ENDINGS) and (storage.size(key) or 0) >= 8:
                with storage.open(key, Lane(0)) as source:
                    word = np.frombuffer(source.read(0, 8), np.uint64) ^ _mask_of(run, key, 0)
                if piece_bytes := by_first_word.get(word.tobytes(), 0):
                    break
        yield cls(run, piece_bytes or ALIGNMENT).recovered(None, finished=False)

    @cached_property
    def _noise(self) -> NDArray[np.uint64]:
        return np.frombuffer(Noise(self.piece_bytes).take(self.piece_bytes), np.uint64)

    def _pieces(self, key: str, size_bytes: int) -> Iterator[memoryview]:
        """Each piece comes in two parts, so that a look at its head makes no more than that."""
        for offset in range(0, size_bytes, self.piece_bytes):
            mask = _mask_of(self.run, key, offset)
            for words in np.split(self._noise, [HEAD_BYTES // 8]):
                yield (words ^ mask).data
