"""Dividing a rank's shard among its workers, lazily, so that no list of its files is kept."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import TypeVar

from raydlio.dataset.shards import Piece

Item = TypeVar("Item")


def round_robin(items: Iterable[Item], workers: int) -> list[Iterator[Item]]:
    """Worker k gets items k, k + workers and so on. Each may iterate on a thread of its own."""
    if workers == 1:
        return [iter(items)]
    queues: list[deque[Item]] = [deque() for _ in range(workers)]
    assignments, lock = zip(items, cycle(queues)), threading.Lock()

    def draw(mine: deque[Item]) -> Iterator[Item]:
        while True:
            if not mine:
                with lock:
                    if not mine:
                        for item, queue in assignments:
                            queue.append(item)
                            if queue is mine:
                                break
                        else:
                            return
            yield mine.popleft()

    return [draw(queue) for queue in queues]


def batches(shard: Iterable[Piece], batch_size: int, cut_files: bool) -> Iterator[list[Piece]]:
    """The pieces to read for each batch.

    Without `cut_files`, a file is read whole for the batch that holds its first sample.
    """
    batch: list[Piece] = []
    filled = 0
    for piece in shard:
        filled += piece.samples
        if filled < batch_size:
            batch.append(piece)
            continue
        rest: Piece | None = piece
        while filled >= batch_size:
            filled -= batch_size
            if rest and cut_files and filled:
                samples = rest.samples - filled
                batch.append(rest._replace(samples=samples))
                rest = rest._replace(first=rest.first + samples, samples=filled)
            elif rest:
                batch.append(rest)
                rest = None
            yield batch
            batch = []
        if rest:
            batch.append(rest)


def cut(piece: Piece, edges: Iterable[int]) -> Iterator[Piece]:
    """Split the piece at these sample numbers of its file, which are in ascending order."""
    first, stop = piece.first, piece.first + piece.samples
    for edge in edges:
        if edge >= stop:
            break
        if edge > first:
            yield Piece(piece.key, first, edge - first, piece.file_samples)
            first = edge
    yield Piece(piece.key, first, stop - first, piece.file_samples)
