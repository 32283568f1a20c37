"""Builds the loader that the read plan names. docs/loaders.md describes each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from raydlio.dataset.shards import Piece, ScatteredShard, Shard
from raydlio.kinds.training.loaders.interleave import Interleave
from raydlio.kinds.training.loaders.reader import PieceReader, batches, cut, round_robin
from raydlio.kinds.training.loaders.source import (
    BatchSource,
    Read,
    Readers,
    ThreadedSource,
    left_unread,
)
from raydlio.kinds.training.loaders.turns import Turns
from raydlio.kinds.training.loaders.workers import (
    FetchingWorker,
    FileAheadWorker,
    SequentialWorker,
    WorkerLoader,
)
from raydlio.kinds.training.read_plan import Reading
from raydlio.storage.base import Lane

_S3DLIO_FOOTERS_AT_ONCE = 16


def open_loader(
    reading: Reading, reader: PieceReader, readers: Readers, shard: Shard, batch_size: int
) -> BatchSource:
    if isinstance(shard, ScatteredShard) and reader.downloads:
        shard = shard.by_file
    elif isinstance(shard, ScatteredShard) and reader.maps_files:
        readers = _closing_mapped_files(readers, reader)
    if reading.fetching == "pool":
        return Pool(readers, reader.tasks(shard), batch_size, reading.read_ahead_samples)
    if reading.fetching == "interleave":
        return Interleave(
            readers,
            shard,
            batch_size,
            reading.workers,
            reading.prefetch_batches,
            reader.reads_are_cheap,
            reader.tells_of_waits,
        )
    loader = WorkerLoader(readers, batch_size, reading.batches_per_worker, reading.prefetch_batches)
    workers = reading.workers
    if reading.loader in ("pytorch-map", "pytorch-mmap", "mosaic-local"):
        orders = batches(shard, batch_size, cut_files=reading.fetching in ("samples", "mapped"))
        is_light = reader.tells_of_waits and reader.skims_small_files(reading)
        turns = Turns(loader) if is_light and workers > 1 else None
        for lane, mine in zip(readers.lanes, round_robin(orders, workers), strict=True):
            work = partial(_whole_batches, readers.read, mine, batch_size)
            if turns:
                turns.add_worker(lane, work(lane))
            else:
                SequentialWorker(loader, lane, work)
        return loader
    shares: Sequence[Iterable[Piece]]
    if reading.loader in ("tensorflow-generator", "litdata-local", "litdata-download"):
        each, more = divmod(shard.samples, workers)
        edges = (index * each + min(index, more) for index in range(workers + 1))
        shares = [shard.between(start, stop) for start, stop in pairwise(edges)]
    else:
        shares = round_robin(shard, workers)
    for index, share in enumerate(shares):
        _add_iterable_worker(loader, reading, reader, index, share)
    return loader


def _closing_mapped_files(readers: Readers, reader: PieceReader) -> Readers:
    """The last thread to end closes them."""
    others_running = reversed(range(len(readers.lanes)))

    def at_exit() -> None:
        if not next(others_running):
            reader.mapped_files.close()
        readers.at_exit()

    return replace(readers, at_exit=at_exit)


def _add_iterable_worker(
    loader: WorkerLoader, reading: Reading, reader: PieceReader, index: int, share: Iterable[Piece]
) -> None:
    lanes, window = loader.readers.lanes[index :: reading.workers], reading.window
    if reading.fetching == "stream":
        # s3dlio queues as many finished objects as it keeps in flight.
        FetchingWorker(loader, lanes, share, window=2 * window, in_order=False)
    elif reading.fetching == "chunks":
        FetchingWorker(
            loader,
            lanes,
            share,
            window=window,
            chunk=window,
            prelude=lambda lane: reader.pause(index * reading.stagger_s),
        )
    elif reading.fetching == "shards":
        FetchingWorker(loader, lanes, share, window=window)
    elif reading.fetching == "row-groups":
        keeps_footers = reading.loader == "parquet-s3dlio"
        # The block that ends a buffered read often takes a round trip of its own.
        reader.in_blocks = not keeps_footers
        groups = _RowGroups(reader, share, reading.groups_per_read, fresh=not keeps_footers)
        if window:
            FetchingWorker(
                loader,
                lanes,
                groups.parts(),
                window=window,
                one_more_while_waiting=not keeps_footers,
                prelude=groups.read_footers,
                prelude_threads=_S3DLIO_FOOTERS_AT_ONCE if keeps_footers else 1,
            )
        else:
            SequentialWorker(loader, lanes[0], partial(groups.on_demand, loader.readers.read))
    elif reading.loader == "huggingface-parquet":
        FileAheadWorker(loader, lanes[0], share)
    else:
        read = loader.readers.read
        if reading.samples_at_once > 1:
            read = partial(_in_blocks, read, reading.samples_at_once)
        SequentialWorker(loader, lanes[0], partial(_one_by_one, read, share))


def _whole_batches(
    read: Read, orders: Iterable[list[Piece]], batch_size: int, lane: Lane
) -> Iterator[int]:
    for batch in orders:
        for piece in batch:
            if unread := piece.samples - sum(read(piece, lane)):
                raise left_unread(piece.key, unread)
        yield batch_size


def _one_by_one(read: Read, pieces: Iterable[Piece], lane: Lane) -> Iterator[int]:
    for piece in pieces:
        yield from read(piece, lane)


def _in_blocks(read: Read, block_samples: int, piece: Piece, lane: Lane) -> Iterator[int]:
    held = 0
    for samples in read(piece, lane):
        blocks, held = divmod(held + samples, block_samples)
        if blocks:
            yield blocks * block_samples
    if held:
        yield held


class _RowGroups:
    """A worker's files, cut where their footers say that row groups begin."""

    def __init__(
        self, reader: PieceReader, pieces: Iterable[Piece], groups_per_read: int, fresh: bool
    ) -> None:
        self._reader, self._groups_per_read, self._fresh = reader, groups_per_read, fresh
        self._pieces = list(pieces)
        self._without_footer = iter(self._pieces)
        self._edges: dict[Piece, Iterable[int]] = {}

    def read_footers(self, lane: Lane) -> None:
        for piece in self._without_footer:
            self._edges[piece] = self._read_footer(piece, lane)

    def parts(self) -> Iterator[Piece]:
        for piece in self._pieces:
            yield from cut(piece, self._edges.pop(piece))

    def on_demand(self, read: Read, lane: Lane) -> Iterator[int]:
        for piece in self._pieces:
            yield from _one_by_one(read, cut(piece, self._read_footer(piece, lane)), lane)

    def _read_footer(self, piece: Piece, lane: Lane) -> Iterable[int]:
        return self._reader.block_starts(piece, lane, self._fresh)[:: self._groups_per_read]


class Pool(ThreadedSource):
    """`reader.delivery=any`: threads share all reads, and whatever has arrived makes a batch."""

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
