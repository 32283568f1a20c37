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
        self._rotation: deque[Worker] = deque()
        self._charged: deque[tuple[Worker, int]] = deque()
        """Ready samples that still count against each worker's prefetch depth, oldest first."""
        self._discharged = 0

    def add_worker(self, worker: Worker) -> None:
        self._rotation.append(worker)

    def _advance(self) -> None:
        rotation, charged = self._rotation, self._charged
        while rotation:
            worker = rotation[0]
            samples = self._batch_size - self._ready % self._batch_size
            if worker.ready - worker.collected >= samples:
                rotation.rotate(-1)
            elif worker.ended:  # The next worker fills up this one's last batch.
                samples = worker.ready - worker.collected
                rotation.popleft()
            else:
                break
            worker.collected += samples
            self._ready += samples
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
        self._one_more, self._extra = one_more_while_waiting, 0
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
        room = self._room() if self._window else 0
        while self._unused and self._used_samples < self.ordered:
            self._used_samples += self._unused.popleft()
            self._used += 1
        self._extra = self._one_more and self._used_samples < self.ordered
        self._wakeup.notify(self._room() - room)

    def _room(self) -> int:
        if not self._window:
            return max(0, self.ordered - self._started_samples)
        begun_chunks = -(-self._used // self._chunk)
        return begun_chunks * self._chunk + self._window + self._extra - self._started

    def _work(self, has_prelude: bool, lane: Lane) -> None:
        loader = self.loader
        if has_prelude:
            self._prelude(lane)
            with loader.lock:
                self._preludes -= 1
                if not self._preludes:
                    self._next = next(self._pieces, None)
                    self._deliver()
                    self._wakeup.notify_all()
        while claimed := self._next_piece():
            place, piece = claimed
            unread = piece.samples
            for samples in loader.readers.read(piece, lane):
                unread -= samples
                if not unread:
                    with loader.lock:
                        place = place if self._in_order else self._delivered
                        self._arrived[place] = piece.samples
                        self._deliver()
            if unread:
                raise left_unread(piece.key, unread)

    def _next_piece(self) -> tuple[int, Piece] | None:
        loader = self.loader
        with loader.lock:
            while not loader.closed and (self._preludes or (self._next and self._room() <= 0)):
                self._wakeup.wait()
            if loader.closed or not self._next:
                return None
            piece, self._next = self._next, next(self._pieces, None)
            if not self._next:
                self._wakeup.notify_all()
            self._started += 1
            self._started_samples += piece.samples
            return self._started - 1, piece

    def _deliver(self) -> None:
        chunk = self._chunk_so_far
        while self._delivered in self._arrived:
            chunk.append(self._arrived.pop(self._delivered))
            self._delivered += 1
        self.ended = not self._next and self._delivered == self._started
        whole = len(chunk) if self.ended else len(chunk) - len(chunk) % self._chunk
        self._unused += chunk[:whole]
        self.ready += sum(chunk[:whole])
        del chunk[:whole]
        self.resume()
        self.loader.progressed()
