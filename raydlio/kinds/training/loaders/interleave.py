"""tf.data's `TFRecordDataset` with `num_parallel_reads`: a record from each open file in turn.

The order is fixed, so one slow file holds up all. Beyond the files in the cycle, further ones are
opened in advance, and each open file is read a few records ahead.

tf.data has a thread for each open file. There are as many here, but any serves any file, and one
wakes the next only before it may have to wait. That spares most wake-ups when reads are quick.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raydlio.dataset.shards import Piece
from raydlio.kinds.training.loaders.source import Readers, ThreadedSource, left_unread
from raydlio.kinds.training.read_plan import RECORDS_AHEAD
from raydlio.storage.base import Lane

_BULK_FROM = 4 * RECORDS_AHEAD  # One request may bring thousands of small records.
_FILES_APART = 64  # After a wait, so many files are expected to wait too: a miss costs time.


@dataclass(slots=True)
class _FileReader:
    lane: Lane
    """Borrowed from the free lanes while the file is open."""
    assigned: Piece | None = None
    """The file to begin next."""
    requests: Iterator[int] | None = None
    """Each step makes a request of the open file, and the last closes it."""
    unread: int = 0
    busy: bool = False
    """Whether a thread is serving it, or it is queued for one."""
    buffered: int = 0
    """Records that have been read and not passed on."""
    left: int = 0
    """Records of the file that have not been passed on, whether read or not."""


class Interleave(ThreadedSource):
    def __init__(
        self,
        readers: Readers,
        pieces: Iterable[Piece],
        batch_size: int,
        cycle_length: int,
        prefetch_batches: int,
        reads_are_cheap: bool = False,
        opens_tell_of_waits: bool = False,
    ) -> None:
        """The lanes beyond `cycle_length` are for the files that are opened in advance.

        With `reads_are_cheap`, a read from the cache is too little work to share among threads.
        With `opens_tell_of_waits`, the same goes for opening and closing a file.
        """
        super().__init__(readers, batch_size, prefetch_batches * batch_size)
        self._pieces = iter(pieces)
        self._opens_tell_of_waits, self._files_apart = opens_tell_of_waits, 0
        self._opened_ahead: deque[_FileReader] = deque()
        self._runnable: deque[_FileReader] = deque()
        self._idle, self._threads_waking = self.wakeup(), 0
        self._open_files, self._has_more_files = 0, True
        # The one used last goes first, since its buffer is still in the CPU's cache.
        self._free_lanes = list(readers.lanes)
        for lane in readers.lanes:
            lane.before_waiting = self._before_blocking_read if reads_are_cheap else None
            self._assign(_FileReader(lane))
            self.add_thread(self._work, lane)
        cycle_length = min(cycle_length, len(self._opened_ahead))
        self._cycle = deque(self._opened_ahead.popleft() for _ in range(cycle_length))

    def _advance(self) -> None:
        cycle = self._cycle
        while cycle and self._ready < self._limit:
            reader = cycle[0]
            if reader.buffered:
                if reader.buffered > _BULK_FROM and self._pass_whole_rounds():
                    continue
                reader.buffered -= 1
                reader.left -= 1
                self._ready += 1
                if reader.buffered < RECORDS_AHEAD and reader.unread and not reader.busy:
                    self._schedule(reader)
            elif reader.left:
                return
            else:  # A file's end is found on its next turn, and its successor waits a round.
                self._assign(reader)
                if not self._opened_ahead:
                    cycle.popleft()
                    continue
                cycle[0] = self._opened_ahead.popleft()
            cycle.rotate(-1)

    def _pass_whole_rounds(self) -> bool:
        cycle = self._cycle
        spare = min(reader.buffered for reader in cycle) - RECORDS_AHEAD
        rounds = min(spare, (self._limit - self._ready) // len(cycle))
        if rounds <= 0:
            return False
        for reader in cycle:
            reader.buffered -= rounds
            reader.left -= rounds
        self._ready += rounds * len(cycle)
        return True

    def _assign(self, reader: _FileReader) -> None:
        if piece := next(self._pieces, None):
            reader.assigned, reader.left = piece, piece.samples
            self._opened_ahead.append(reader)
            self._open_files += 1
            if not reader.busy:
                self._schedule(reader)
        else:
            self._has_more_files = False
            self._wake_helper()  # To end the threads, if nothing is left.

    def _schedule(self, reader: _FileReader) -> None:
        reader.busy = True
        self._runnable.append(reader)
        self._wake_helper()

    def _wake_helper(self) -> None:
        """Wake one idle thread. Before that one reads, it wakes the next if work remains."""
        if not self._threads_waking and self._idle.waiting:
            self._threads_waking += 1
            self._idle.notify()

    def _before_blocking_read(self) -> None:
        with self.lock:
            self._files_apart = _FILES_APART
            if self._runnable:
                self._wake_helper()

    def _work(self, _: Lane) -> None:
        reader, samples = None, 0
        while True:
            with self.lock:
                if reader:
                    self._count_request(reader, samples)
                if not (reader := self._next_runnable()):
                    return
            try:
                samples = self._request(reader)
            except BaseException as error:
                self.fail(error, reader.lane.key)
                return

    def _next_runnable(self) -> _FileReader | None:
        while not (self._runnable or self.closed) and (self._open_files or self._has_more_files):
            self._idle.wait()
            self._threads_waking -= 1
        if self.closed or not self._runnable:
            self._idle.notify_all()
            return None
        reader = self._runnable.popleft()
        tells = self._opens_tell_of_waits and self._files_apart <= 0
        if reader.requests and reader.unread:
            tells = reader.lane.tells_of_waits
        elif not reader.requests and (piece := reader.assigned):
            # A part of a file may need its index, which is read on another lane.
            tells = tells and piece.samples == piece.file_samples
            self._files_apart -= 1
            reader.assigned, reader.unread = None, piece.samples
            reader.lane = self._free_lanes.pop()
            reader.requests = self.readers.read(piece, reader.lane)
        if self._runnable and not tells:
            self._wake_helper()
        return reader

    def _request(self, reader: _FileReader) -> int:
        assert reader.requests
        samples = next(reader.requests, 0)
        if not samples and reader.unread:
            raise left_unread(reader.lane.key, reader.unread)
        return samples

    def _count_request(self, reader: _FileReader, samples: int) -> None:
        """Count a finished request. With 0 samples, it closed the file."""
        if samples:
            reader.buffered += samples
            reader.unread -= samples
            if reader is self._cycle[0]:  # Otherwise the cycle waits for another file.
                self._threads_waking += 1  # This thread is free, so wake no other.
                self.progressed()
                self._threads_waking -= 1
            is_runnable = reader.buffered < RECORDS_AHEAD or not reader.unread
        else:
            reader.requests = None
            self._free_lanes.append(reader.lane)
            self._open_files -= 1
            is_runnable = reader.assigned is not None
        if is_runnable:
            self._runnable.append(reader)
        reader.busy = is_runnable
