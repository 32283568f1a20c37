"""The bytes of a checkpoint's file: noise that any range of it can be checked against.

The last word of each sector is chosen so that the sector's words add up to a value that depends on
the run's seed, the file and the position. That looks as random to storage as the rest, and a load
checks it with one pass of additions, several times faster than generating the bytes again.

The first word depends on the file's key alone. It tells raydlio's own files from anybody else's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from raydlio.formats.noise import Noise
from raydlio.storage.base import Lane
from raydlio.units import MIB

SECTOR_BYTES = 512
SIGNATURE_BYTES = 8
BLOCK_BYTES = 4 * MIB
_WORDS = SECTOR_BYTES // 8
_STRIDE = np.uint64(0x9E3779B97F4A7C15)  # Odd, so no two sectors of a file have the same sum.
_BLOCKS_AHEAD_PER_THREAD = 4
_LARGEST_WRITE_BYTES = _BLOCKS_AHEAD_PER_THREAD * BLOCK_BYTES


def signature(key: str) -> bytes:
    return blake2b(f"raydlio {key}".encode(errors="replace"), digest_size=SIGNATURE_BYTES).digest()


class CheckpointContent:
    def __init__(self, seed: str, key: str, size_bytes: int) -> None:
        self.key, self.size_bytes = key, size_bytes
        self._tag = int.from_bytes(blake2b(f"{seed} {key}".encode(), digest_size=8).digest())
        self._whole_bytes = size_bytes - size_bytes % SECTOR_BYTES

    @classmethod
    def beginning_with(cls, sector: bytes, key: str, size_bytes: int) -> CheckpointContent:
        """The content of the file that begins with this sector, whatever its run's seed was."""
        content = cls("", key, size_bytes)
        content._tag = int(_add_up(_sectors(memoryview(sector)))[0])
        return content

    def block(self, offset: int) -> memoryview:
        """The block that starts here, in a new buffer."""
        view = Noise(self._tag, offset).take(min(BLOCK_BYTES, self.size_bytes - offset))
        if offset == 0:
            view[:SIGNATURE_BYTES] = signature(self.key)[: len(view)]
        sectors = _sectors(view)
        sectors[:, -1] += self._sums(offset, len(sectors)) - _add_up(sectors)
        view[sectors.nbytes :] = self._tail() if len(view) > sectors.nbytes else b""
        return view

    def first_damage(self, offset: int, view: memoryview) -> int | None:
        """Where these bytes first differ from those saved, to the sector. They start at a sector's
        start, and end at a sector's end or at the file's."""
        sectors = _sectors(view)
        wrong = _add_up(sectors) != self._sums(offset, len(sectors))
        if wrong.any():
            return offset + int(wrong.argmax()) * SECTOR_BYTES
        if len(view) > sectors.nbytes and bytes(view[sectors.nbytes :]) != self._tail():
            return self._whole_bytes
        return None

    def _sums(self, offset: int, count: int) -> NDArray[np.uint64]:
        first = offset // SECTOR_BYTES
        return np.arange(first, first + count, dtype=np.uint64) * _STRIDE + np.uint64(self._tag)

    def _tail(self) -> bytes:
        """What follows the last whole sector."""
        start = b"" if self._whole_bytes else signature(self.key)
        noise = Noise(self._tag, self.size_bytes, 1).take(SECTOR_BYTES)
        return (start + bytes(noise))[: self.size_bytes % SECTOR_BYTES]


class ReadCheck:
    """Checks reads that start and end anywhere: each sector that one holds, or two in a row do."""

    def __init__(self, content: CheckpointContent) -> None:
        self._content, self._rest, self._stop = content, b"", 0

    def first_damage(self, offset: int, view: memoryview) -> int | None:
        content, skip, stop = self._content, -offset % SECTOR_BYTES, offset + len(view)
        rest = self._rest if offset == self._stop else b""
        self._rest, self._stop = b"", stop
        if skip > len(view):
            return None
        if rest:
            sector = memoryview(rest + view[:skip])
            if (at := content.first_damage(offset - len(rest), sector)) is not None:
                return at
        whole = len(view) - (0 if stop == content.size_bytes else stop % SECTOR_BYTES)
        self._rest = bytes(view[whole:])
        return content.first_damage(offset + skip, view[skip:whole])


def in_writes(
    blocks: Iterator[memoryview], sizes: Iterable[int], lane: Lane
) -> Iterator[memoryview]:
    """The same bytes in chunks of these sizes, or of `_LARGEST_WRITE_BYTES` where they are more."""
    block = memoryview(b"")
    for size in sizes:
        for start in range(0, size, _LARGEST_WRITE_BYTES):
            length, block = min(_LARGEST_WRITE_BYTES, size - start), block or next(blocks)
            if length <= len(block):
                yield block[:length]
                block = block[length:]
                continue
            joined, held = lane.buffer(_LARGEST_WRITE_BYTES), 0
            while held < length:
                block = block or next(blocks)
                part, block = block[: length - held], block[length - held :]
                # numpy copies without the GIL, which a training loop may be waiting for.
                np.frombuffer(joined, np.uint8, len(part), held)[:] = np.frombuffer(part, np.uint8)
                held += len(part)
            yield joined[:length]


def blocks(files: Iterable[CheckpointContent], threads: int) -> Generator[memoryview, None, None]:
    """The files' blocks in order, generated a few ahead while the caller writes."""
    pending: deque[Future[memoryview]] = deque()
    pool = ThreadPoolExecutor(threads, "checkpoint content")
    try:
        for file in files:
            for offset in range(0, file.size_bytes, BLOCK_BYTES):
                pending.append(pool.submit(file.block, offset))
                if len(pending) > threads * _BLOCKS_AHEAD_PER_THREAD:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _sectors(view: memoryview) -> NDArray[np.uint64]:
    return np.frombuffer(view, "<u8", len(view) // SECTOR_BYTES * _WORDS).reshape(-1, _WORDS)


def _add_up(sectors: NDArray[np.uint64]) -> NDArray[np.uint64]:
    sums: NDArray[np.uint64] = np.einsum("ij->i", sectors)
    return sums
