"""The requests of the tests that move data, and those requests on whole files or objects."""

from __future__ import annotations

import itertools
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from time import perf_counter

import numpy as np

from raydlio.errors import NotFoundError, StorageError
from raydlio.kinds.io.bench import Bench
from raydlio.kinds.io.names import READS
from raydlio.rank.burst import Load, Window, Worker
from raydlio.rank.context import RankContext
from raydlio.storage.base import Lane

READ = -1
_DRAWN_AT_ONCE = 1024

Request = tuple[int, int]
"""An offset in a rank's stretch. Then `READ`, or the number of the pass that a write is of."""


class Blocks(Load):
    """A rank writes its own files, and reads those of its peer."""

    def __init__(
        self, bench: Bench, test: str, size_bytes: int, peer_blocks: int, write_share: float
    ) -> None:
        super().__init__(bench.storage)
        self.bench, self.test, self.size_bytes = bench, test, size_bytes
        self.is_read, self.is_write = test in (*READS, "check"), test in ("write", "fill")
        self._lock = threading.Lock()
        if self.is_write:
            self.requests = self._writes(once=test == "fill")
        elif test == "check":
            self.requests = zip(bench.to_check, itertools.repeat(READ))
        elif test == "read":
            self.requests = self._reads(peer_blocks)
        elif test == "randread":
            places = peer_blocks * bench.layout.block_bytes // size_bytes
            self.requests = zip(self._at_random(places), itertools.repeat(READ))
        else:
            self.requests = self._mixed(peer_blocks, write_share)

    @abstractmethod
    def move(self, request: Request, lane: Lane) -> None: ...

    def work(self, lane: Lane, window: Window) -> None:
        """However brief the burst, there is a request: the reads need something to read."""
        while True:
            with self._lock:
                if not (request := next(self.requests, None)):
                    return
            while True:
                try:
                    self.move(request, lane)
                    break
                except NotFoundError:
                    raise self.bench.lost(self.storage.uri(lane.key)) from None
                except StorageError as error:
                    self.bench.go_past(error, lane, window)
            if perf_counter() > window.deadline:
                return

    def _numbers(self, test: str) -> Iterator[int]:
        asked = self.bench.blocks_asked
        while True:
            asked[test] += 1
            yield asked[test] - 1

    def _writes(self, once: bool) -> Iterator[Request]:
        blocks = self.bench.layout.blocks
        left = blocks - self.bench.written_blocks if once else None
        for number in itertools.islice(self._numbers("write"), left):
            yield number % blocks * self.size_bytes, number // blocks

    def _reads(self, blocks: int) -> Iterator[Request]:
        return ((number % blocks * self.size_bytes, READ) for number in self._numbers("read"))

    def _mixed(self, blocks: int, write_share: float) -> Iterator[Request]:
        """Reads are of the first half of what is written, so that none meets a write."""
        bench, reads = self.bench, self._at_random(-(-blocks // 2))
        bench.mixed_from = bench.mixed_from or -(-bench.written_blocks // 2)
        writes, rest = self._numbers("mixed writes"), bench.layout.blocks - bench.mixed_from
        for number in self._numbers("mixed"):
            if int((number + 1) * write_share) > int(number * write_share):
                written = next(writes)
                yield bench.mixed_block(written) * self.size_bytes, 255 - written // rest % 256
            else:
                yield next(reads), READ

    def _at_random(self, places: int) -> Iterator[int]:
        rng = np.random.default_rng()
        while True:
            yield from (rng.integers(0, places, _DRAWN_AT_ONCE) * self.size_bytes).tolist()


class WholeFiles(Blocks):
    """On an object store, or any storage whose files are written only from start to end."""

    def begin(self, context: RankContext, window: Window) -> Sequence[Worker]:
        self._being_written: set[str] = set()
        return super().begin(context, window)

    def move(self, request: Request, lane: Lane) -> None:
        (offset, pass_number), bench, size_bytes = request, self.bench, self.size_bytes
        owner = bench.peer if pass_number == READ else bench.context.rank
        (key, within), position = (
            bench.layout.place(owner, offset),
            bench.layout.position(owner, offset),
        )
        if pass_number != READ:
            self._write(key, position, pass_number, lane)
            return
        lane.opened_at = perf_counter()
        with self.storage.open(key, lane) as source:
            if self.storage.evicts and not self.storage.options.direct:
                source.evict()
            bench.check(source.read(within, size_bytes), position, key, within, perf_counter())

    def _write(self, key: str, position: int, pass_number: int, lane: Lane) -> None:
        """Passes over a file whose last write is still under way, as when the other threads have
        gone round all files meanwhile: some mounts refuse a file's second writer."""
        with self._lock:
            if key in self._being_written:
                return
            self._being_written.add(key)
        try:
            buffer = lane.buffer(self.size_bytes)[: self.size_bytes]
            self.bench.layout.pattern.fill(buffer, position, pass_number)
            lane.key, lane.busy_since = key, perf_counter()
            self.storage.write(key, [buffer], sync=True)
            lane.finish(self.size_bytes)
        finally:
            self._being_written.remove(key)
