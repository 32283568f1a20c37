"""How one rank reads its shard: a format on a storage, and each worker's share of the pieces.

The shard is divided lazily, so that no list of its files is kept.
"""

from __future__ import annotations

import threading
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, cycle
from time import perf_counter, sleep
from typing import TypeVar

import numpy as np

from raydlio.config.locations import is_object_location, reads_files
from raydlio.config.workload import Workload
from raydlio.dataset.shards import Permutation, Piece, Sample, ScatteredShard, Shard
from raydlio.errors import StorageError
from raydlio.formats.base import Format
from raydlio.formats.registry import open_format
from raydlio.kinds.training.loaders.mapped_files import MappedFiles
from raydlio.kinds.training.read_plan import (
    Reading,
    downloads_shards,
    maps_files,
    may_drop_whole_files,
)
from raydlio.rank.byte_samples import sampler_of
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Source, Storage
from raydlio.units import KIB

_FILES_PER_STRIDE = 128  # Sample this many files, then as many of every second one, and so on.
_LONGEST_STRIDE = 61
_SMALL_FILE_BYTES = 256 * KIB  # Copying a larger one takes long enough for a second thread to help.

Item = TypeVar("Item")


class PieceReader:
    def __init__(
        self,
        context: RankContext,
        workload: Workload,
        storage: Storage,
        file_format: Format | None = None,
    ) -> None:
        self.storage = storage
        self.reads_files = reads_files(workload, storage.root)
        self._format = file_format or open_format(workload)
        self._sample_bytes = workload.dataset.sample_bytes
        self._group_rows = workload.dataset.parquet.row_group_size
        self._evicts = workload.reader.evict and storage.evicts
        self._has_cache = storage.evicts
        self._activity = context.activity
        self._sampler = sampler_of(context)
        self._preprocess_time = workload.reader.preprocess_time
        self._read_raw = self.fetch if self.reads_files else self._simulate_reads
        self.read = self._preprocessed if self._preprocess_time.mean_s > 0 else self._read_raw
        is_checked = workload.reader.verify or workload.dataset.compression != "none"
        self.reads_are_cheap = self.read == self.fetch and not is_checked
        """Whether a read is only the kernel's copy: no checks, decompression or preprocessing."""
        is_one_sample = workload.dataset.num_samples_per_file == 1
        self._skims_files = is_one_sample and may_drop_whole_files(workload)
        # However many reads are in flight, only `read_threads` workers preprocess.
        self._workers = threading.Semaphore(max(workload.reader.read_threads, 1))
        self._rng = np.random.default_rng((workload.train.seed % 2**64, context.rank))
        self.maps_files = self.reads_files and maps_files(workload)
        self.mapped_files = MappedFiles(self._evicts)
        self.downloads = downloads_shards(workload, is_object_location(storage.root))
        self._opens_each_sample = workload.dataset.format == "mds" and not self.downloads
        self._order_seed = workload.train.seed
        self._seed_step = int(workload.train.seed_change_epoch)
        self.in_blocks = False
        """Whether to read files as Python's `open` does."""
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.mapped_files.close()
        self.storage.settle()
        # A file that is evicted always has to be waited for.
        may_be_cached = self.reads_are_cheap and not self._evicts
        self.tells_of_waits = may_be_cached and self.storage.tell_of_waits()
        """Whether a whole file's lane hears of every wait, from its opening to its closing."""
        self._order_seed += self._seed_step
        self.cache = CacheControl(self._evicts, samples=not self.storage.options.direct)

    def skims_small_files(self, reading: Reading) -> bool:
        """Whether each sample is a file of its own, and too little work to share among threads."""
        is_small = reading.whole_files and reading.request_bytes <= _SMALL_FILE_BYTES
        return is_small and self._skims_files

    def tasks(self, shard: Iterable[Piece]) -> Iterable[Piece]:
        """Split the shard into the parts that the format lets threads read in parallel."""
        size = self._format.samples_per_task
        if not size:
            return shard
        return (part for piece in shard for part in cut(piece, range(0, piece.file_samples, size)))

    def block_starts(self, piece: Piece, lane: Lane, fresh: bool) -> Sequence[int]:
        if not self.reads_files:
            return range(0, piece.file_samples, self._group_rows)
        lane.opened_at = perf_counter()
        with self.storage.open(piece.key, lane) as source:
            self.cache.opened(source, piece._replace(samples=0))
            return self._format.block_starts(source, fresh)

    def map_files(self, shard: Shard) -> None:
        """Map each file of a scattered shard, and read its headers, as a job does at its start."""
        if not (self.maps_files and isinstance(shard, ScatteredShard)):
            return

        def map_file(file: Piece, lane: Lane) -> None:
            sum(self.fetch(Sample(file.key, 0, 0, file.file_samples), lane))

        for_each(shard.dataset, map_file, self._activity)

    def pause(self, seconds: float) -> None:
        self._activity.plan_sleep(seconds)
        sleep(seconds)

    def fetch(self, piece: Piece, lane: Lane) -> Generator[int]:
        key, first, samples, file_samples = piece
        if self._opens_each_sample and samples != 1:
            for index in range(first, first + samples):
                yield from PieceReader.fetch(self, Piece(key, index, 1, file_samples), lane)
            return
        if self.maps_files and isinstance(piece, Sample):
            yield from self._fetch_from_mapping(piece, lane)
            return
        lane.opened_at = perf_counter()
        source = self.storage.open(key, lane)
        try:
            if self._has_cache:
                self.cache.opened(source, piece)
            if self._sampler:
                source.witness = self._sampler.witness(key)
            if self.in_blocks:
                source.read_in_blocks()
            if self.maps_files:
                yield from read_mapped(self._format, source, piece, self._order_seed)
            elif self._opens_each_sample:
                for start, stop in self._format.sample_spans(source, first, file_samples):
                    deque(source.chunks(start, stop), maxlen=0)
                yield 1
            else:
                yield from self._format.read(source, first, samples, file_samples)
            if self._evicts or samples < file_samples:
                self.cache.finished(source, piece)
        finally:
            source.close()

    def _fetch_from_mapping(self, piece: Sample, lane: Lane) -> Generator[int]:
        """A piece of no samples only maps the file, and reads its headers."""
        try:
            source = self.mapped_files.source(piece.key, lane, partial(self._map, piece, lane))
            spans = self._format.sample_spans(source, piece.first, piece.file_samples)
            if piece.samples:
                if self._sampler:
                    source.witness = self._sampler.witness(piece.key)
                deque(source.touch(spans), maxlen=0)
                yield 1
        except StorageError:
            self.mapped_files.forget(piece.key)
            raise

    def _map(self, piece: Piece, lane: Lane) -> Source:
        lane.opened_at = perf_counter()
        with ExitStack() as stack:
            source = stack.enter_context(self.storage.open(piece.key, lane))
            self.cache.opened(source, piece._replace(samples=0))
            deque(source.touch(()), maxlen=0)  # It maps the file, and reads nothing.
            stack.pop_all()
        return source

    def _simulate_reads(self, piece: Piece, lane: Lane) -> Generator[int]:
        """Yield samples as real requests would, with no I/O, so that the threads cost as much."""
        at_once = max(1, int(lane.request_bytes // self._sample_bytes))
        for done in range(0, piece.samples, at_once):
            yield min(at_once, piece.samples - done)

    def _preprocessed(self, piece: Piece, lane: Lane) -> Generator[int]:
        for samples in self._read_raw(piece, lane):
            with self._workers:
                self.pause(float(self._preprocess_time.draw(self._rng, samples).sum()))
                self._activity.ticks += 1
            yield samples


def read_mapped(file_format: Format, source: Source, piece: Piece, seed: int) -> Iterator[int]:
    """Read random samples of a file that the real loader maps into memory.

    All readers of a file shuffle it alike, so an epoch has no sample twice.
    """
    name = zlib.crc32(piece.key.encode(errors="surrogateescape"))
    order = Permutation(piece.file_samples, (seed << 32) + name)
    indices = order.between(piece.first, piece.first + piece.samples).tolist()
    samples = [file_format.sample_spans(source, index, piece.file_samples) for index in indices]
    ends = (place == len(spans) for spans in samples for place in range(1, len(spans) + 1))
    for _, ends_a_sample in zip(source.touch(chain.from_iterable(samples)), ends, strict=True):
        if ends_a_sample:
            yield 1


class CacheControl:
    """Keeps one rank's files out of the page cache for an epoch, and opens none ahead of its read.

    A pass over the files before the epoch would leave their metadata cached, and so hide the cost
    of looking them up. Instead a reader drops a file's pages through the descriptor that it reads
    with: on opening it, in case another program left some, and when done with it.

    It also samples how much of a file was cached as it was opened.
    """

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
