"""`reader.delivery=any`: threads share all reads, and whatever has arrived makes a batch."""

from __future__ import annotations

from collections.abc import Iterable

from raydlio.dataset.shards import Piece
from raydlio.kinds.training.loaders.source import Readers, ThreadedSource, left_unread
from raydlio.storage.base import Lane


class Pool(ThreadedSource):
    def __init__(
        self, readers: Readers, pieces: Iterable[Piece], batch_size: int, ahead_samples: int
    ) -> None:
        super().__init__(readers, batch_size, ahead_samples)
        self._pieces = iter(pieces)
        self._claimed = 0  # Samples that are ready, plus one for each read under way.
        self._allowed = self._limit
        self._room = self.wakeup()
        for lane in readers.lanes:
            self.add_thread(self._work, lane)

    def _advance(self) -> None:
        if self._limit > self._allowed:
            self._allowed = self._limit
            self._room.notify(self._limit - self._claimed)

    def _claim(self) -> bool:
        """With the lock held, wait for room for one more sample."""
        while self._claimed >= self._limit and not self.closed:
            self._room.wait()
        self._claimed += 1
        return not self.closed

    def _work(self, lane: Lane) -> None:
        lock, read = self.lock, self.readers.read
        # Take a piece before claiming room for it. Otherwise a reader that finds no piece left
        # would exit holding room that another needs.
        with lock:
            piece = next(self._pieces, None)
            if piece is None or not self._claim():
                return
        while current := piece:
            left = current.samples
            for samples in read(current, lane):
                left -= samples
                with lock:
                    self._ready += samples
                    self._claimed += samples - 1
                    self.progressed()
                    if not left:
                        piece = next(self._pieces, None)
                    if piece and not self._claim():
                        return
            if left:
                raise left_unread(current.key, left)
