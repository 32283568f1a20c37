"""Which files an engine looks up, reads and writes for a prompt.

A file is a number: its chunk's hash times the parts of a chunk, plus its part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from raydlio.kinds.kvcache.requests import Request


class Found(NamedTuple):
    """In chunks, from the start of the prompt."""

    hits: int
    matched: int
    """Those whose layers of full attention are there. A hit also needs the others' last window."""


class PromptFiles:
    """Of layers with a sliding window, vLLM keeps only the window at the end of each prompt, and
    the one at the end of a prefix that it found without its window."""

    def __init__(self, chunk_tokens: int, windows: Sequence[int | None]) -> None:
        self._chunk_tokens, self.parts = chunk_tokens, len(windows)
        self._full = [part for part, window in enumerate(windows) if not window]
        self._sliding = [(part, -(-w // chunk_tokens)) for part, w in enumerate(windows) if w]

    @property
    def has_windows(self) -> bool:
        return bool(self._sliding)

    def to_look_up(self, request: Request) -> list[int]:
        """Both engines ask for all at once, and do not stop at the first miss."""
        chunks = request.chunks[: self._most_hits(request)]
        return [chunk * self.parts + part for chunk in chunks for part in range(self.parts)]

    def find(self, request: Request, is_there: Callable[[int], bool]) -> Found:
        chunks = request.chunks
        matched = self._most_hits(request)
        for part in self._full:
            missing = (i for i in range(matched) if not is_there(chunks[i] * self.parts + part))
            matched = next(missing, matched)
        hits = matched
        rows = [(self._runs(chunks[:matched], part, is_there), w) for part, w in self._sliding]
        while hits and any(runs[hits - 1] < min(window, hits) for runs, window in rows):
            hits -= 1
        return Found(hits, matched if self._full else hits)

    def to_read(self, chunks: Sequence[int], hits: int) -> list[int]:
        return self._whole(chunks[:hits]) + self._windows(chunks, 0, hits)

    def count_to_read(self, hits: int) -> int:
        return hits * len(self._full) + sum(min(hits, window) for _, window in self._sliding)

    def to_write(self, request: Request, found: Found) -> list[int]:
        chunks, start = request.chunks, found.hits
        ends = sorted({found.matched, self._most_hits(request), len(chunks)})
        windows = (file for end in ends for file in self._windows(chunks, start, end))
        return self._whole(chunks[start:]) + list(dict.fromkeys(windows))

    def lacking(self, request: Request, found: Found, hits: int) -> list[int]:
        """Files of which one or more were missing, since the request did not have so many hits."""
        if self._full and found.matched < hits:
            return self._whole([request.chunks[found.matched]])
        return self._windows(request.chunks, 0, hits)

    def _most_hits(self, request: Request) -> int:
        """With a window, the last token must be computed after a hit that ends before it."""
        return max(0, request.input_tokens - self.has_windows) // self._chunk_tokens

    def _whole(self, chunks: Sequence[int]) -> list[int]:
        return [chunk * self.parts + part for chunk in chunks for part in self._full]

    def _windows(self, chunks: Sequence[int], start: int, end: int) -> list[int]:
        return [
            chunk * self.parts + part
            for part, window in self._sliding
            for chunk in chunks[max(start, end - window) : end]
        ]

    def _runs(self, chunks: Sequence[int], part: int, is_there: Callable[[int], bool]) -> list[int]:
        """For each chunk, how many files of this part are there in a row, up to its own."""
        runs, run = [], 0
        for chunk in chunks:
            runs.append(run := run + 1 if is_there(chunk * self.parts + part) else 0)
        return runs


def with_a_perfect_cache(requests: Sequence[Request], files: PromptFiles) -> tuple[list[int], int]:
    """Each request's hits, and the files in all, with instant writes and no eviction."""
    stored: set[int] = set()
    hits = []
    for request in requests:
        found = files.find(request, stored.__contains__)
        stored.update(files.to_write(request, found))
        hits.append(found.hits)
    return hits, len(stored)
