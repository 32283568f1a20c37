"""Reading files whose counts are estimates, as a real loader does: by the samples that it finds.

The estimate fixes the steps, and nothing else. Each step gets a batch of real samples, so it asks
the storage for what a real step would, however wrong the estimate of any one file is.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat

from raydlio.config.workload import Workload
from raydlio.dataset.measuring import may_be_empty
from raydlio.dataset.shards import Piece, Shard
from raydlio.errors import DatasetError
from raydlio.formats.base import Format, Shape
from raydlio.formats.common.streams import StreamFormat
from raydlio.formats.noise import Noise
from raydlio.formats.registry import open_format
from raydlio.kinds.training.loaders.source import Read
from raydlio.kinds.training.read_plan import Reading
from raydlio.storage.base import Chunk, Lane, Source
from raydlio.units import KIB

_PERHAPS_EMPTY_BYTES = 16 * KIB  # A tar with no members has 10 KiB.


class AsFound(Format):
    """The workload's format. But `read` yields what its part of a file really holds, even none."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self._format = workload, open_format(workload)

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        return self._format.encode(shape, noise)

    def count_samples(self, source: Source) -> int:
        return self._format.count_samples(source)

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        if not source.size and may_be_empty(self.workload, source.key):
            return iter(())
        if isinstance(self._format, StreamFormat):
            if not first:
                return self._format.read_found(source, count / total)
            if source.size > _PERHAPS_EMPTY_BYTES:  # Counting would mean reading all of it.
                return self._format.read(source, first, count, total)
        found = self.count_samples(source)
        start, stop = (found * samples // total for samples in (first, first + count))
        return self._format.read(source, start, stop - start, found) if start < stop else iter(())


@dataclass
class _Feed:
    """The file that a lane has open."""

    requests: Iterator[int] = field(default_factory=lambda: iter(()))
    spare_samples: int = 0
    is_repeat: bool = False


class Recounting:
    """One epoch's reads. A piece now only says how many samples its lane must give.

    The lane first goes on with the file that it has open, then takes the piece's file, and then
    any that no lane has begun. If the shard runs out, it is read again from its start.
    """

    def __init__(self, read: Read, shard: Shard, reading: Reading) -> None:
        self._read, self._lock = read, threading.Lock()
        self._by_position = reading.fetching == "samples"
        self._unread = OrderedDict((piece.key, piece) for piece in shard)
        self._again = chain.from_iterable(repeat(shard))
        self._files, self._empty_in_a_row = len(self._unread), 0
        self._feeds: dict[Lane, _Feed] = defaultdict(_Feed)
        self.repeated_samples = 0

    def read(self, piece: Piece, lane: Lane) -> Iterator[int]:
        if self._by_position:  # Workers share each file, and each reads its fraction of it.
            for _ in self._read(piece, lane):
                pass
            yield piece.samples
            return
        feed, wanted = self._feeds[lane], piece.samples
        while wanted:
            while not feed.spare_samples:
                if not (samples := next(feed.requests, 0)):
                    samples = self._begin_file(feed, piece, lane)
                feed.spare_samples = samples
            given = min(wanted, feed.spare_samples)
            feed.spare_samples -= given
            wanted -= given
            if feed.is_repeat:
                with self._lock:
                    self.repeated_samples += given
            yield given
        if not feed.spare_samples:  # Where the estimate was right, this closes the file.
            feed.spare_samples = next(feed.requests, 0)

    def _begin_file(self, feed: _Feed, dealt: Piece, lane: Lane) -> int:
        with self._lock:
            feed.is_repeat = not self._unread
            if feed.is_repeat:
                piece = next(self._again)
            else:
                key = dealt.key if dealt.key in self._unread else next(iter(self._unread))
                piece = self._unread.pop(key)
        feed.requests = self._read(piece, lane)
        samples = next(feed.requests, 0)
        self._empty_in_a_row = 0 if samples else self._empty_in_a_row + 1
        if self._empty_in_a_row > 2 * self._files:
            raise DatasetError(
                f"none of this rank's files holds a sample, such as {piece.key}",
                "Leave the empty files out with a glob, or use fewer accelerators.",
            )
        return samples
