"""Tells the files of a KV cache from anybody else's. Their bytes follow from their run and name."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from raydlio.formats.noise import Noise
from raydlio.kinds.kvcache.content import mask_of
from raydlio.storage.base import ALIGNMENT, Lane, Storage
from raydlio.units import MIB
from raydlio.workspace.comparison import HEAD_BYTES, File, Match
from raydlio.workspace.file_list import NAME, clue_named, listed_names
from raydlio.workspace.recipe import Recipe
from raydlio.workspace.record import LeaseRecord

_ENDINGS = (".pt", ".bin")
_FOLDER = re.compile(r"[^/]+_r0(/[0-9a-f]{3}(/[0-9a-f]{2}_g0)?)?|rank_\d+")  # vLLM's, MLPerf's.
_LARGEST_PIECE_BYTES = 8 * MIB  # Of release 0.2, which did not note the size.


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
        sizes = range(ALIGNMENT, _LARGEST_PIECE_BYTES + 1, ALIGNMENT)
        by_first_word = {bytes(Noise(size).take(8)): size for size in sizes}
        piece_bytes = ALIGNMENT
        for key, _ in storage.walk():
            if key.endswith(_ENDINGS) and (storage.size(key) or 0) >= 8:
                with storage.open(key, Lane(0)) as source:
                    word = np.frombuffer(source.read(0, 8), np.uint64) ^ mask_of(run, key, 0)
                if piece_bytes := by_first_word.get(word.tobytes(), 0):
                    break
        yield cls(run, piece_bytes or ALIGNMENT).recovered(None, finished=False)

    @cached_property
    def _noise(self) -> NDArray[np.uint64]:
        return np.frombuffer(Noise(self.piece_bytes).take(self.piece_bytes), np.uint64)

    def _pieces(self, key: str, size_bytes: int) -> Iterator[memoryview]:
        """Each piece comes in two parts, so that a look at its head makes no more than that."""
        for offset in range(0, size_bytes, self.piece_bytes):
            mask = mask_of(self.run, key, offset)
            for words in np.split(self._noise, [HEAD_BYTES // 8]):
                yield (words ^ mask).data
