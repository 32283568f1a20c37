"""Noise that can be made, and checked, at any position and at the speed of memory.

It is one piece of noise that stays in the CPU's cache, under another mask for each piece and each
pass. So no storage can compress or deduplicate it, or find one block similar to another.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from raydlio.formats.noise import Noise

PAGE_BYTES = 4096
"""Positions and lengths are multiples of this."""
_PIECE_BYTES = 256 << 10
_WORD = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15  # Odd, so no two pieces share a mask.
_EACH_BYTE = 0x0101010101010101

Words = NDArray[np.uint64]


class Pattern:
    """Threads may share one. A check accepts the bytes of any pass over a position."""

    def __init__(self, seed: int) -> None:
        self._noise = np.frombuffer(Noise(seed).take(_PIECE_BYTES), np.uint64)
        self._page_starts: list[int] = self._noise[:: PAGE_BYTES // 8].tolist()

    def fill(self, buffer: memoryview, position: int, pass_number: int = 0) -> None:
        of_pass = pass_number % 256 * _EACH_BYTE
        for words, noise, mask in self._pieces(buffer, position):
            np.bitwise_xor(noise, np.uint64(mask ^ of_pass), out=words)

    def begins_page(self, word: int, position: int) -> bool:
        """Whether these are the first eight bytes of the page at this position."""
        piece, within = divmod(position, _PIECE_BYTES)
        rest = word ^ self._page_starts[within // PAGE_BYTES] ^ (piece * _STEP & _WORD)
        return rest == (rest & 255) * _EACH_BYTE

    def first_wrong(self, buffer: memoryview, position: int) -> int | None:
        """The offset in the buffer of the first word that is not the pattern's."""
        offset = 0
        for words, noise, mask in self._pieces(buffer, position):
            rest = words ^ noise
            of_one_pass = mask ^ ((rest.item(0) ^ mask) & 255) * _EACH_BYTE
            if np.count_nonzero(rest != np.uint64(of_one_pass)):  # Two passes may have overlapped.
                rest ^= np.uint64(mask)
                wrong = rest != (rest & np.uint64(255)) * np.uint64(_EACH_BYTE)
                if wrong.any():
                    return offset + 8 * int(wrong.argmax())
            offset += words.nbytes
        return None

    def _pieces(self, buffer: memoryview, position: int) -> Iterator[tuple[Words, Words, int]]:
        words = np.frombuffer(buffer, np.uint64)
        while len(words):
            piece, within = divmod(position, _PIECE_BYTES)
            noise = self._noise[within // 8 : within // 8 + len(words)]
            yield words[: len(noise)], noise, piece * _STEP & _WORD
            words, position = words[len(noise) :], position + noise.nbytes
