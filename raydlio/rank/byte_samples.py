"""What a rank keeps of the bytes that it reads, for `byte_check` to judge after the timing.

Every request is probed for zeros. Of some files, a word of each page is kept as well. Generating a
file again costs more than reading it, so those are the first files, and then a small share.
"""

from __future__ import annotations

import threading
from collections import Counter
from typing import NamedTuple

import numpy as np

from raydlio.rank.context import RankContext
from raydlio.storage.base import ALIGNMENT, Witness
from raydlio.units import GIB, KIB, MIB

WORD_BYTES = 8
ZERO_RUN_BYTES = 2 * KIB  # Longer than the padding that ends a tar file.
FIRST_BYTES = 256 * MIB
"""A rank's first files are all sampled, until they have cost as much as generating this much."""
FILE_COST_BYTES = 256 * KIB
"""What generating a file costs besides its bytes."""

_PAGE_BYTES = 4 * KIB
_PROBE_STEP_BYTES = 128 * KIB
_SHORTEST_RUN_BYTES = 32
_REQUEST_COST_BYTES = 64 * KIB  # What a request costs besides its bytes.
_HEAD_BYTES = 512 * KIB
_HEAD_COST_BYTES = MIB  # Formats generate this much at once.
_FIRST_HEADS = 256
_WHOLE_ONE_IN, _HEAD_ONE_IN = 1024, 512  # Of the cost of all reads.
_HALVING_BYTES = GIB  # The share halves after each, which bounds the memory and the final wait.
_MOST_SUSPECTS, _MOST_RUNS = 2048, 64
_ANY_DEPTH = 1 << 62
_ZEROS = bytes(ZERO_RUN_BYTES)


class Words(NamedTuple):
    """Words of a file at even steps. The offset and the step are multiples of a word."""

    offset: int
    step_bytes: int
    content: bytes


class ByteSampler:
    """A rank's threads share one. A lost update of a count only shifts which file is sampled."""

    needs_whole_reads = False

    def __init__(self, file_bytes: int, slowness: int = 1, has_cheap_heads: bool = True) -> None:
        """`slowness` is how many times longer than plain noise a file's bytes take to generate."""
        self.words: dict[str, set[Words]] = {}
        self.zeros: dict[str, dict[int, int]] = {}
        """For each file, the offsets and lengths of the runs of zeros that probes hit."""
        self._file_bytes, self._slowness = file_bytes, slowness
        self.file_cost = slowness * file_bytes + FILE_COST_BYTES
        self._takes_heads = has_cheap_heads and file_bytes > _HEAD_COST_BYTES
        self._lock = threading.Lock()
        self._unfinished: dict[str, _SampledFile] = {}
        self._first_bytes, self._first_heads = FIRST_BYTES, _FIRST_HEADS * self._takes_heads
        self._read_cost = self._spent = self._due = 0
        self._whole_due = _WHOLE_ONE_IN * self.file_cost
        self._head_cost = slowness * _HEAD_COST_BYTES
        self._head_due = _HEAD_ONE_IN * self._head_cost if self._takes_heads else _ANY_DEPTH

    def witness(self, key: str) -> Witness:
        """For a file that has just been opened."""
        if self._read_cost < self._due:
            return self._unfinished.get(key, self)
        with self._lock:
            if key not in self._unfinished and (depth_bytes := self._next_depth()):
                left_bytes = 2 * self._file_bytes  # Sizes vary, and formats add their framing.
                words = self.words.setdefault(key, set())
                self._unfinished[key] = _SampledFile(self, words, depth_bytes, left_bytes)
            return self._unfinished.get(key, self)

    def see(self, key: str, offset: int, view: memoryview) -> None:
        size = len(view)
        self._read_cost += size + _REQUEST_COST_BYTES
        if 0 < size <= _PROBE_STEP_BYTES and view[size >> 1]:  # A fast path for small files.
            return
        at = size // 2 % _PROBE_STEP_BYTES
        while at < size:
            if not view[at]:
                length = min(ZERO_RUN_BYTES, size // 8)
                self._probe(key, offset + at, view[at : at + length], length)
            at += _PROBE_STEP_BYTES

    def see_pages(self, key: str, offset: int, pages: memoryview, step_bytes: int) -> None:
        first_bytes = bytes(pages[::ALIGNMENT])
        self._read_cost += len(first_bytes) * step_bytes
        page = -1
        while (page := first_bytes.find(0, page + 1)) >= 0:
            run = pages[page * ALIGNMENT :][:ZERO_RUN_BYTES]
            self._probe(key, offset + page * step_bytes, run, ZERO_RUN_BYTES)

    def finish(self, key: str) -> None:
        """Enough of the file has been read. Its next reader keeps no words."""
        self._unfinished.pop(key, None)

    def _probe(self, key: str, offset: int, run: memoryview, length: int) -> None:
        if length < _SHORTEST_RUN_BYTES or bytes(run) != _ZEROS[:length]:
            return
        with self._lock:
            if len(runs := self.zeros.setdefault(key, {})) < _MOST_RUNS:
                runs[offset] = length
            if len(self.zeros) > _MOST_SUSPECTS:  # Some formats have zeros in every file.
                self.zeros = {
                    key: self.zeros[key] for key in self.suspects()[: _MOST_SUSPECTS // 2]
                }

    def suspects(self) -> list[str]:
        """The files with zeros, those with the most first. A place that many share counts less."""
        files = Counter(offset for runs in self.zeros.values() for offset in runs)
        return sorted(self.zeros, key=lambda key: -sum(1 / files[at] for at in self.zeros[key]))

    def _next_depth(self) -> int:
        """How far into the next file to sample, if at all."""
        now, halvings = self._read_cost, self._spent // _HALVING_BYTES
        depth_bytes = 0
        if self._first_bytes > 0:
            fits = self.file_cost <= self._first_bytes
            depth_bytes = (
                _ANY_DEPTH if fits else max(_PAGE_BYTES, self._first_bytes // self._slowness)
            )
            self._first_bytes -= self.file_cost
        elif now >= self._whole_due:
            depth_bytes = _ANY_DEPTH
            self._whole_due += _WHOLE_ONE_IN * self.file_cost << halvings
            self._spent += min(self.file_cost, _HALVING_BYTES)
        elif self._first_heads:
            depth_bytes = _HEAD_BYTES
            self._first_heads -= 1
        elif now >= self._head_due:
            depth_bytes = _HEAD_BYTES
            self._head_due += _HEAD_ONE_IN * self._head_cost << halvings
            self._spent += self._head_cost
        if self._first_bytes <= 0 and not self._first_heads:
            self._due = min(self._whole_due, self._head_due)
        return depth_bytes


class _SampledFile:
    """The witness of a file whose words are kept, however many readers share it."""

    def __init__(
        self, sampler: ByteSampler, words: set[Words], depth_bytes: int, left_bytes: int
    ) -> None:
        self._sampler, self._words = sampler, words
        self._depth_bytes, self._left_bytes = depth_bytes, left_bytes
        self.needs_whole_reads = depth_bytes > _HEAD_BYTES

    def see(self, key: str, offset: int, view: memoryview) -> None:
        self._sampler.see(key, offset, view)
        if offset < self._depth_bytes:
            self._keep(offset, view[: self._depth_bytes - offset])
        self._count(key, len(view))

    def see_pages(self, key: str, offset: int, pages: memoryview, step_bytes: int) -> None:
        self._sampler.see_pages(key, offset, pages, step_bytes)
        for page, at in enumerate(range(offset, min(self._depth_bytes, _HEAD_BYTES), step_bytes)):
            self._keep(at, pages[page * ALIGNMENT :][:ALIGNMENT])
        self._count(key, len(pages) // ALIGNMENT * step_bytes)

    def _keep(self, offset: int, view: memoryview) -> None:
        """The middle word of each page, or of a short read a few words."""
        step = _PAGE_BYTES
        while step > WORD_BYTES and len(view) < 4 * step:
            step //= 8
        skip = (step // 2 // WORD_BYTES * WORD_BYTES - offset) % step
        if (count := (len(view) - skip - WORD_BYTES) // step + 1) > 0:
            words = np.ndarray(count, np.uint64, view, skip, (step,))
            self._words.add(Words(offset + skip, step, words.tobytes()))

    def _count(self, key: str, size_bytes: int) -> None:
        self._left_bytes -= max(size_bytes, _PAGE_BYTES)
        if self._left_bytes <= 0:
            self._sampler.finish(key)


def sampler_of(context: RankContext) -> ByteSampler | None:
    """None unless the job reads files that raydlio generated."""
    sampler: ByteSampler | None = context.state.get(ByteSampler)
    return sampler
