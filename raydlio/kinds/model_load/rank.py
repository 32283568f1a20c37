"""A rank's side of a load: it reads its part of the model as an engine's worker would."""

from __future__ import annotations

import contextlib
import copy
import mmap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import NamedTuple

from raydlio.kinds.model_load.files import ModelFile
from raydlio.kinds.model_load.shares import header_ranges, mapped_spans, ranges_of, requests_of
from raydlio.kinds.model_load.strategies import BUFFERED_READ_BYTES, CACHED, Strategy
from raydlio.metrics.reads import ReadCounters, ReadLog
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.activity import Activity
from raydlio.rank.bulk_reading import ByteRange, timed_load
from raydlio.rank.byte_samples import sampler_of
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import Recorder
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Source, Storage, StorageOptions

# Run:ai's Model Streamer fills this many buffers, of at most this size, and opens a file for each.
_BUFFERS, _BUFFER_BYTES = 18, 40 * 10**9 // 18


@dataclass(frozen=True, kw_only=True)
class Load:
    """What the driver sends to every rank."""

    name: str
    location: str
    files: Sequence[ModelFile]
    lookup_s: float
    """Of a file that this host does not know yet."""
    strategy: Strategy
    tensor_parallel: int
    concurrency: int
    request_bytes: int
    options: StorageOptions
    sampled: int


class Place(NamedTuple):
    """Of a rank among those of its replica."""

    in_replica: int
    on_host: int
    ranks_on_host: int


class Loaded(NamedTuple):
    transfer: RankTransfer
    reads: ReadCounters
    opening_s: float
    """The time in which it looked files up and opened them, one at a time."""


def load(context: RankContext, order: Load, place: Place | None) -> Loaded:
    """A rank with no place only meets the others."""
    storage = context.open_storage(order.location, order.options)
    log, is_cached = ReadLog(order.sampled, (context.rank,)), order.strategy in CACHED
    lanes = [Lane(order.request_bytes, n) for n in range(1 if is_cached else order.concurrency)]
    for lane in lanes:
        lane.reset(log.append)
    context.activity.begin(order.name, 0, lanes, order.location)
    loader = _Loader(context, storage, order)
    with Recorder(log, samples_host=False), contextlib.ExitStack() as afterwards:
        read_all = loader.prepared(place, afterwards) if place else lambda: None
        part = timed_load(context, storage, order.name, read_all)
    counters = log.counters(perf_counter() - (time.time() - part.started_unix_s))
    return Loaded(part, counters, loader.opening_s)


class _Loader:
    def __init__(self, context: RankContext, storage: Storage, order: Load) -> None:
        self._storage, self._order, self._activity = storage, order, context.activity
        self._sampler, self._opener = sampler_of(context), Lane(0)
        self.opening_s = 0.0

    def prepared(self, place: Place, afterwards: contextlib.ExitStack) -> Callable[[], None]:
        """The timed work."""
        order, activity = self._order, self._activity
        activity.side_lanes = [(order.location, self._opener)]
        afterwards.callback(setattr, activity, "side_lanes", ())
        share = (place.in_replica, order.tensor_parallel, order.request_bytes)
        if order.strategy not in CACHED:
            ranges = ranges_of(order.files, order.strategy, *share)
            return partial(self._stream, ranges, afterwards)

        def read_all() -> None:
            self._look_up_files()
            if order.strategy == "prefetch":
                keys = [file.key for file in order.files[place.on_host :: place.ranks_on_host]]
                afterwards.enter_context(_prefetching(self._storage, keys, order.concurrency))
            each = self._read_whole if order.strategy == "eager" else partial(self._map, share)
            for_each(order.files, each, activity)

        return read_all

    def _look_up_files(self) -> None:
        """Engines begin with that. raydlio's check of the model has already had the host's cache
        learn the answers, so each takes at least as long as it did then."""
        for file in self._order.files if self._storage.evicts else ():
            with self._opening(file.key):
                due = perf_counter() + self._order.lookup_s
                self._storage.size(file.key)
                time.sleep(max(0.0, due - perf_counter()))

    def _map(self, share: tuple[int, int, int], file: ModelFile, lane: Lane) -> None:
        """safetensors maps a file for its header, and PyTorch maps it again for the tensors."""
        with self._open(file.key, lane) as first:
            for _ in first.touch([(0, file.header_bytes)]):
                pass
            with self._open(file.key, lane) as source:
                source.expect_sequential()
                for _ in source.touch(mapped_spans(file, *share)):
                    pass

    def _read_whole(self, file: ModelFile, lane: Lane) -> None:
        """The engine reads a file into new memory, and then copies each tensor to new memory while
        the storage idles. So does this, a piece at a time."""
        with self._open(file.key, lane) as source:
            sizes = [_copy_to_new_memory(chunk) for chunk in source.chunks()]
        for size in sizes:
            _copy_to_new_memory(lane.buffer(size)[:size])
            self._activity.ticks += 1

    def _stream(self, ranges: Sequence[ByteRange], afterwards: contextlib.ExitStack) -> None:
        """The headers' lengths, then the headers, then the tensors."""
        order = self._order
        self._look_up_files()
        total = sum(file.size_bytes for file in order.files)
        buffer_bytes = min(_BUFFER_BYTES, -(-total // _BUFFERS))
        for stage in (*header_ranges(order.files), ranges):
            requests = self._opened(stage, buffer_bytes, afterwards)
            queued = list(islice(requests, order.concurrency))  # It submits a full queue at once.
            for_each(chain(queued, requests), _read_request, self._activity)

    def _opened(
        self, ranges: Sequence[ByteRange], buffer_bytes: int, afterwards: contextlib.ExitStack
    ) -> Iterator[tuple[Source, int, int]]:
        """Each request with its open file. One thread does all of the streamer's opening."""
        source, room = None, buffer_bytes
        for each in ranges:
            if (room := room - (size := each.stop - each.start)) < 0:
                source, room = None, buffer_bytes - size
            if not source or source.key != each.key:
                source = afterwards.enter_context(self._open(each.key, self._opener))
            yield from ((source, *span) for span in requests_of(each, self._order.request_bytes))

    def _open(self, key: str, lane: Lane) -> Source:
        with self._opening(key):
            source = self._storage.open(key, lane)
        if self._sampler:
            source.witness = self._sampler.witness(key)
        return source

    @contextlib.contextmanager
    def _opening(self, key: str) -> Iterator[None]:
        opener = self._opener
        opener.key, opener.busy_since = key, (began := perf_counter())
        yield
        opener.busy_since = 0.0
        self.opening_s += perf_counter() - began
        self._activity.ticks += 1


def _copy_to_new_memory(view: memoryview) -> int:
    with mmap.mmap(-1, len(view), mmap.MAP_PRIVATE) as memory:
        return memory.write(view)


def _read_request(request: tuple[Source, int, int], lane: Lane) -> None:
    shared, start, stop = request
    source = copy.copy(shared)
    source.lane, lane.key = lane, shared.key
    sum(source.drained(start, stop))


@contextlib.contextmanager
def _prefetching(storage: Storage, keys: Sequence[str], threads: int) -> Iterator[None]:
    """Reads the files into the page cache meanwhile. An engine does not wait for that to end."""
    stopped, background = threading.Event(), Activity()
    background.begin("prefetching", lanes=[Lane(BUFFERED_READ_BYTES) for _ in range(threads)])

    def read(key: str, lane: Lane) -> None:
        with storage.open(key, lane) as source:
            for _ in source.skimmed():
                if stopped.is_set():
                    return

    with ThreadPoolExecutor(1, "prefetch") as pool:
        wanted = (key for key in keys if not stopped.is_set())
        done = pool.submit(for_each, wanted, read, background)
        try:
            yield
        finally:
            stopped.set()
    done.result()
