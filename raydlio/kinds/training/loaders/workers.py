"""Loaders whose workers each build whole batches, which the loop takes from them in turn.

PyTorch's DataLoader works this way, as does tf.data's interleave of generators. A slow batch holds
up those behind it, and a worker starts no new batch until one of its batches has been taken.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from raydlio.dataset.shards import Piece
from raydlio.kinds.training.loaders.source import Readers, ThreadedSource, left_unread
from raydlio.storage.base import Lane


class Worker(ABC):
    """One worker process of the real loader. It counts samples from the start of the epoch."""

    def __init__(self, loader: WorkerLoader) -> None:
        self.loader = loader
        self.ready = 0
        self.collected = 0
        """The samples that the loader has put in batches."""
        self.ordered = loader.depth_samples
        """The samples that the loader has asked for."""
        self.ended = False
        """Whether `ready` is final."""
        loader.add_worker(self)

    @abstractmethod
    def resume(self) -> None:
        """Called, with the lock held, when `ordered` has grown."""


class WorkerLoader(ThreadedSource):
    def __init__(
        self, readers: Readers, batch_size: int, batches_per_worker: int, prefetch_batches: int = 0
    ) -> None:
        """With `batches_per_worker=0`, reading begins only when the loop asks."""
        super().__init__(readers, batch_size, prefetch_batches * batch_size)
        self.depth_samples = batches_per_worker * batch_size
        self.missing_samples = batch_size
        """What the next batch lacks. A worker with fewer, and more to come, changes nothing."""
        self._rotation: deque[Worker] = deque()
        self._charged: deque[tuple[Worker, int]] = deque()
        """Ready samples that still count against each worker's prefetch depth, oldest first."""
        self._discharged = 0

    def add_worker(self, worker: Worker) -> None:
        self._rotation.append(worker)

    def _advance(self) -> None:
        rotation, charged = self._rotation, self._charged
        while rotation:
            worker, samples = rotation[0], self.missing_samples
            if worker.ready - worker.collected >= samples:
                rotation.rotate(-1)
            elif worker.ended:  # The next worker fills up this one's last batch.
                samples = worker.ready - worker.collected
                rotation.popleft()
            else:
                break
            worker.collected += samples
            self._ready += samples
            self.missing_samples = self._batch_size - self._ready % self._batch_size
            charged.append((worker, samples))
        while charged and self._discharged + charged[0][1] <= self._limit:
            worker, samples = charged.popleft()
            self._discharged += samples
            worker.ordered += samples if self.depth_samples else 0
            worker.resume()
        if not self.depth_samples and rotation and self._ready < self._limit:
            rotation[0].ordered = rotation[0].collected + self._limit - self._ready
            rotation[0].resume()


class _OneThreadWorker(Worker):
    def __init__(self, loader: WorkerLoader, lane: Lane) -> None:
        super().__init__(loader)
        self._wakeup = loader.wakeup()
        loader.add_thread(self._work, lane)

    def resume(self) -> None:
        if self.ready < self.ordered:
            self._wakeup.notify()

    @abstractmethod
    def _work(self, lane: Lane) -> None: ...

    def _end(self) -> None:
        with self.loader.lock:
            self.ended = True
            self.loader.progressed()


class SequentialWorker(_OneThreadWorker):
    """Makes one request at a time, and none beyond the samples that were ordered."""

    def __init__(
        self, loader: WorkerLoader, lane: Lane, samples: Callable[[Lane], Iterator[int]]
    ) -> None:
        """`samples` does the reading, and yields how many more are complete."""
        super().__init__(loader, lane)
        self._samples = samples

    def _work(self, lane: Lane) -> None:
        loader, source = self.loader, self._samples(lane)
        samples: int | None = 0
        while samples is not None:
            with loader.lock:
                self.ready += samples
                loader.progressed()
                while self.ready >= self.ordered and not loader.closed:
                    self._wakeup.wait()
                if loader.closed:
                    return
            samples = next(source, None)
        self._end()


class FileAheadWorker(_OneThreadWorker):
    """Reads a file to its end once one sample of it is ordered, as pyarrow's scanner does."""

    def __init__(self, loader: WorkerLoader, lane: Lane, pieces: Iterable[Piece]) -> None:
        super().__init__(loader, lane)
        self._pieces = pieces

    def _work(self, lane: Lane) -> None:
        loader = self.loader
        for piece in self._pieces:
            with loader.lock:
                while self.ready >= self.ordered and not loader.closed:
                    self._wakeup.wait()
                if loader.closed:
                    return
            for samples in loader.readers.read(piece, lane):
                with loader.lock:
                    self.ready += samples
                    loader.progressed()
                    if loader.closed:
                        return
        self._end()


class FetchingWorker(Worker):
    """Fetches pieces on several threads, up to a window ahead of those already in batches."""

    def __init__(
        self,
        loader: WorkerLoader,
        lanes: Sequence[Lane],
        pieces: Iterable[Piece],
        *,
        window: int,
        in_order: bool = True,
        chunk: int = 1,
        one_more_while_waiting: bool = False,
        prelude: Callable[[Lane], None] = lambda lane: None,
        prelude_threads: int = 1,
    ) -> None:
        """Pieces are used in order or as they arrive, and only once their whole `chunk` is there.

        With no `window`, a piece is begun as soon as one of its samples has been ordered.
        No piece is fetched before `prelude` has returned on all `prelude_threads`.
        """
        super().__init__(loader)
        self._pieces = iter(pieces)
        self._window, self._in_order, self._chunk = window, in_order, chunk
        self._one_more, self._room = one_more_while_waiting, 0
        """How many more pieces may be begun. With no window, how many more samples."""
        self._prelude, self._preludes = prelude, min(prelude_threads, len(lanes))
        self._next: Piece | None = None
        self._started = self._delivered = self._used = 0
        self._started_samples = self._used_samples = 0
        self._arrived: dict[int, int] = {}
        """The sample counts of pieces that arrived before an earlier one, by their position."""
        self._chunk_so_far: list[int] = []
        self._unused: deque[int] = deque()
        self._wakeup = loader.wakeup()
        for index, lane in enumerate(lanes):
            loader.add_thread(partial(self._work, index < self._preludes), lane)

    def resume(self) -> None:
        before, unused = self._room, self._unused
        while unused and self._used_samples < self.ordered:
            self._used_samples += unused.popleft()
            self._used += 1
        if self._window:
            is_waiting = self._one_more and self._used_samples < self.ordered
            in_begun_chunks = self._used + -self._used % self._chunk
            self._room = in_begun_chunks + self._window + is_waiting - self._started
        else:
            before, self._room = 0, self.ordered - self._started_samples
        if self._wakeup.waiting:
            self._wakeup.notify(self._room - before)

    def _work(self, has_prelude: bool, lane: Lane) -> None:
        loader = self.loader
        if has_prelude:
            self._prelude(lane)
            with loader.lock:
                self._preludes -= 1
                if not self._preludes:
                    self._next = next(self._pieces, None)
                    self.ended = not self._next
                    self.resume()
                    loader.progressed()
                    self._wakeup.notify_all()
        while True:
            with loader.lock:
                while not loader.closed and (self._preludes or (self._next and self._room <= 0)):
                    self._wakeup.wait()
                if loader.closed or not (piece := self._next):
                    return
                place, unread = self._started, piece.samples
                self._started += 1
                self._started_samples += unread
                self._room -= 1 if self._window else unread
                self._next = next(self._pieces, None)
                if not self._next:
                    self._wakeup.notify_all()
            for samples in loader.readers.read(piece, lane):
                unread -= samples
                if not unread:
                    with loader.lock:
                        self._deliver(place, piece.samples)
            if unread:
                raise left_unread(piece.key, unread)

    def _deliver(self, place: int, samples: int) -> None:
        if not self._in_order and self._chunk == 1:
            # Small objects come this way, in great numbers.
            self._delivered += 1
            self._unused.append(samples)
            self.ready += samples
        else:
            self._deliver_whole_chunks(place if self._in_order else self._delivered, samples)
        self.ended = not self._next and self._delivered == self._started
        self.resume()
        if self.ended or self.ready - self.collected >= self.loader.missing_samples:
            self.loader.progressed()

    def _deliver_whole_chunks(self, place: int, samples: int) -> None:
        chunk, self._arrived[place] = self._chunk_so_far, samples
        while self._delivered in self._arrived:
            chunk.append(self._arrived.pop(self._delivered))
            self._delivered += 1
        is_last = not self._next and self._delivered == self._started
        whole = len(chunk) if is_last else len(chunk) - len(chunk) % self._chunk
        self._unused += chunk[:whole]
        self.ready += sum(chunk[:whole])
        del chunk[:whole]
