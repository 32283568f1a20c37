"""One rank's epochs, with raydlio's own readers."""

from __future__ import annotations

import gc
from itertools import islice

from raydlio.config.workload import Workload
from raydlio.dataset.shards import Shard
from raydlio.kinds.training.loaders.models import open_loader
from raydlio.kinds.training.loaders.reader import PieceReader
from raydlio.kinds.training.loaders.source import Readers
from raydlio.kinds.training.steps import Epoch as Epoch
from raydlio.kinds.training.steps import StepLoop
from raydlio.metrics.reads import ReadLog
from raydlio.metrics.records import EpochCounters
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import CpuMeter, StorageMeter, peak_memory_bytes
from raydlio.rank.recorder import Recorder
from raydlio.storage import page_cache
from raydlio.storage.base import Lane, Storage, StorageOptions

_DROP_PATIENCE = 10  # In stall timeouts: freeing a large cache shows no progress.


class Trainer:
    def __init__(self, context: RankContext, workload: Workload, storage: Storage) -> None:
        self._context = context
        self._activity = context.activity
        self._workload = workload
        self._storage = storage
        self.reader = PieceReader(context, workload, storage)
        self._lanes: list[Lane] = []
        self._loop = StepLoop(context, workload)

    def prepare(self, epoch: Epoch, shard: Shard) -> None:
        self._epoch, self._shard = epoch, shard
        lanes = self._begin("preparing")
        if epoch.warm_up and self.reader.reads_files:
            for piece in islice(shard, 1):
                sum(self.reader.fetch(piece._replace(samples=1), lanes[0]))
        self.reader.begin_epoch()
        drops = self._workload.reader.drop_caches and self._storage.evicts
        if drops and not self._context.local_rank:
            self._activity.rest(_DROP_PATIENCE * self._context.stall_timeout_s)
            page_cache.drop_all()

    def run(self) -> EpochCounters:
        context, epoch = self._context, self._epoch
        log = ReadLog(epoch.sampled_reads, (context.rank, epoch.number))
        lanes = self._begin(epoch.phase, log)
        accelerator = self._loop.accelerator(epoch)
        meter, retries = StorageMeter(self._storage), self._storage.retries
        recorder, cpu = Recorder(log, samples_host=not context.local_rank), CpuMeter()
        readers = Readers(self.reader.read, lanes, self._note_failure, cpu.count_reader)
        batches = open_loader(epoch.reading, self.reader, readers, self._shard, epoch.batch_size)
        recorder.start()
        try:
            context.meet()
            cpu.start()
            origin, began = self._loop.run(epoch, batches, accelerator)
        finally:
            batches.close()
            recorder.stop()
        return EpochCounters(
            rank=context.rank,
            phase=epoch.phase,
            epoch=epoch.number,
            bytes_read=batches.bytes_read,
            requests=sum(lane.requests for lane in lanes),
            lookups=sum(lane.lookups for lane in lanes),
            endpoint=self._storage.endpoint,
            cached_share=self.reader.cache.cached_share,
            retries=self._storage.retries - retries,
            bytes_from_storage=meter.bytes_from_storage(batches.bytes_read),
            planned_compute_s=accelerator.planned_s,
            start_s=began - origin,
            late_wake_s=accelerator.late_s,
            latest_wake_s=accelerator.latest_s,
            peak_memory_bytes=peak_memory_bytes(),
            cpu=cpu.counters(),
            reads=log.counters(origin),
            host_samples=recorder.host_samples(origin),
        )

    def _note_failure(self, key: str) -> None:
        self._activity.failed_key = key

    def _begin(self, phase: str, log: ReadLog | None = None) -> list[Lane]:
        reading = self._epoch.reading
        if len(self._lanes) != reading.reads_in_flight:
            self._lanes = [Lane(reading.request_bytes, i) for i in range(reading.reads_in_flight)]
        for lane in self._lanes:
            lane.reset(log.append if log else None)
        self._activity.begin(phase, self._epoch.number, self._lanes, self._storage.root)
        return self._lanes


def set_up(
    context: RankContext, workload: Workload, location: str, options: StorageOptions
) -> None:
    context.state[Trainer] = Trainer(context, workload, context.open_storage(location, options))
    gc.freeze()  # A full collection of all that Ray has imported would hold up a step.


def prepare_epoch(context: RankContext, epoch: Epoch, shard: Shard) -> None:
    context.state[Trainer].prepare(epoch, shard)


def run_epoch(context: RankContext) -> EpochCounters:
    trainer: Trainer = context.state[Trainer]
    return trainer.run()
