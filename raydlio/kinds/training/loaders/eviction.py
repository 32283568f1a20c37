"""Keeping the dataset out of this host's page cache, with no file opened ahead of its read.

A pass over the files before the epoch would leave their metadata cached, and so hide the cost of
looking them up. Instead a reader drops a file's pages through the descriptor that it reads with:
on opening it, in case another program left some, and when done with it.
"""

from __future__ import annotations

import threading
from time import perf_counter

from raydlio.dataset.shards import Piece
from raydlio.storage.base import Source

_FILES_PER_STRIDE = 128  # Sample this many files, then as many of every second one, and so on.
_LONGEST_STRIDE = 61


class CacheControl:
    """For one epoch of one rank. It also samples how much of a file was cached as it was opened."""

    def __init__(self, evicts: bool, samples: bool) -> None:
        self._evicts, self._samples = evicts, samples
        self._lock = threading.Lock()
        self._unread: dict[str, int] = {}
        """For each file that is read in parts, how many of its samples are still unread."""
        self._until_sample = self._sampled = 0
        self._sampled_bytes = self._cached_bytes = 0.0

    @property
    def cached_share(self) -> float | None:
        return self._cached_bytes / self._sampled_bytes if self._sampled_bytes else None

    def opened(self, source: Source, piece: Piece) -> None:
        if piece.samples == piece.file_samples and piece.key not in self._unread:
            self._until_sample -= 1
            if self._evicts or self._until_sample <= 0:
                self._first_opened(source)
            return
        with self._lock:  # The other parts' readers must not get ahead of the eviction.
            if piece.key not in self._unread:
                self._unread[piece.key] = piece.file_samples
                self._until_sample -= 1
                self._first_opened(source)

    def finished(self, source: Source, piece: Piece) -> None:
        if piece.key in self._unread:
            with self._lock:
                if (unread := self._unread.pop(piece.key, 0) - piece.samples) > 0:
                    self._unread[piece.key] = unread
                    return
        if self._evicts:
            source.release()

    def _first_opened(self, source: Source) -> None:
        began = perf_counter()
        if self._evicts:
            source.evict()
        if self._until_sample <= 0:
            stride = min(1 + self._sampled // _FILES_PER_STRIDE, _LONGEST_STRIDE)
            self._until_sample, self._sampled = stride, self._sampled + 1
            if self._samples and (share := source.cached_share()) is not None:
                self._sampled_bytes += stride * source.size
                self._cached_bytes += stride * source.size * share
        source.lane.opened_at += perf_counter() - began  # This is not the storage's time.
