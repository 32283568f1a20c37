"""A loader on a storage that answers only when told to. Nothing here depends on a clock."""

import threading
import time

from raydlio.dataset.names import Names
from raydlio.dataset.shards import PatternFiles
from raydlio.kinds.training.loaders.models import open_loader
from raydlio.kinds.training.loaders.reader import PieceReader
from raydlio.kinds.training.loaders.source import Readers
from raydlio.kinds.training.read_plan import plan_reading
from raydlio.rank.context import RankContext
from raydlio.storage.base import Lane, StorageOptions
from raydlio.storage.posix import PosixSource, PosixStorage


class ScriptedSource(PosixSource):
    def _fetch(self, offset, length):
        self.storage.arrive(self.storage.names.index(self.key), offset, length, self.lane)
        return super()._fetch(offset, length)


class ScriptedStorage(PosixStorage):
    """Requests for which `holds(file, offset)` is true wait until it is false."""

    is_cached = False
    """If set, a held request stands for one from the cache that is still being copied."""

    def __init__(self, root, names, holds):
        super().__init__(str(root), StorageOptions())
        self.names, self.holds = names, holds
        self.changed = threading.Condition()
        self.requests, self.waiting = [], []

    def open(self, key, lane):
        return (
            ScriptedSource(self, key, lane)
            if key.endswith(self.names.extension)
            else super().open(key, lane)
        )

    def arrive(self, file, offset, length, lane):
        if lane.tells_of_waits and not self.is_cached and self.holds(file, offset):
            lane.before_waiting()
        with self.changed:
            self.requests.append((file, offset, length))
            self.waiting.append((file, offset))
            self.changed.wait_for(lambda: not self.holds(file, offset))
            self.waiting.remove((file, offset))


class ScriptedRun:
    """One rank's epoch, over files in the order of their numbers."""

    def __init__(self, workload, folder, holds=lambda file, offset: False, objects=False):
        dataset, batch = workload.dataset, workload.reader.batch_size
        names = Names.of(workload, "train")
        files = PatternFiles(names, dataset.num_files_train, dataset.num_samples_per_file)
        self.steps = files.samples // batch
        self.storage = ScriptedStorage(folder, names, holds)
        self.reading = reading = plan_reading(workload, batch, objects=objects)
        self.reader = PieceReader(RankContext(), workload, self.storage)
        self.pauses = []
        self.reader.pause = self.pauses.append
        lanes = [Lane(reading.request_bytes) for _ in range(reading.reads_in_flight)]
        shard = files.deal(self.steps * batch, None)(0)
        self.loader = open_loader(
            reading, self.reader, Readers(self.reader.read, lanes), shard, batch
        )
        self.taken = 0
        self._loop = None
        self.loader.start()
        self._settle()

    @property
    def files(self):
        """Those that have been asked for."""
        return sorted({file for file, _, _ in self.storage.requests})

    @property
    def in_flight(self):
        return sorted(file for file, _ in self.storage.waiting)

    def take(self, batches):
        """Have the loop take this many more. Returns all that it has got once nothing moves."""

        def loop():
            for _ in range(batches):
                self.loader.next_batch()
                self.taken += 1
                self.loader.refill()

        self._loop = threading.Thread(target=loop, daemon=True)
        self._loop.start()
        return self._settle()

    def hold(self, holds):
        with self.storage.changed:
            self.storage.holds = holds
            self.storage.changed.notify_all()
        return self._settle()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.hold(lambda file, offset: False)
        self.loader.close(wait=True)

    def _settle(self):
        """Wait until every thread has ended, or waits for the storage or for another thread."""
        loader, storage, give_up = self.loader, self.storage, time.monotonic() + 60
        while time.monotonic() < give_up:
            with storage.changed, loader.lock:
                held = sum(storage.holds(*request) for request in storage.waiting)
                idle = sum(wakeup.waiting for wakeup in loader._wakeups)
                loop_runs = self._loop and self._loop.is_alive() and not loader._loop_waits
                if held + idle == loader._live_threads and not loop_runs:
                    return self.taken
            time.sleep(0.001)
        raise AssertionError("the loader never came to rest")
