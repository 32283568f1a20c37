"""The ranks' side of training: `set_up` once, then `prepare_epoch` and `run_epoch` in turn."""

from __future__ import annotations

import gc
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

from raydlio.config.workload import Workload
from raydlio.dataset.shards import Shard
from raydlio.kinds.training.loaders.models import open_loader
from raydlio.kinds.training.loaders.reader import PieceReader
from raydlio.kinds.training.loaders.source import Readers
from raydlio.kinds.training.patient_reader import PatientReader
from raydlio.kinds.training.recounting import AsFound, Recounting
from raydlio.kinds.training.steps import Epoch as Epoch
from raydlio.kinds.training.steps import StepRecorder, accelerator_for, step_loop
from raydlio.metrics.reads import ReadLog
from raydlio.metrics.records import EpochCounters
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import CpuMeter, Recorder, StorageMeter, peak_memory_bytes
from raydlio.rank.patience import PATIENCE
from raydlio.storage import page_cache
from raydlio.storage.base import Lane, Storage, StorageOptions

_DROP_PATIENCE = 10  # In stall timeouts: freeing a large cache shows no progress.


@dataclass
class Trainer:
    """What a rank keeps from one task to the next."""

    workload: Workload
    storage: Storage
    reader: PieceReader
    steps: StepRecorder
    recounts: bool
    lanes: list[Lane] = field(default_factory=list)
    epoch: Epoch = field(init=False)
    shard: Shard = field(init=False)


def set_up(
    context: RankContext,
    workload: Workload,
    location: str,
    options: StorageOptions,
    goes_on: bool = False,
    recounts: bool = False,
) -> int | None:
    """`recounts` says that the files' counts are estimates. Returns `Storage.kept_bytes`."""
    context.stall_timeout_s *= PATIENCE if goes_on else 1
    storage = context.open_storage(location, options)
    file_format = AsFound(workload) if recounts else None
    reader = (PatientReader if goes_on else PieceReader)(context, workload, storage, file_format)
    steps = StepRecorder(context, workload)
    context.state[Trainer] = Trainer(workload, storage, reader, steps, recounts)
    gc.freeze()  # A full collection of all that Ray has imported would hold up a step.
    return storage.kept_bytes()


def prepare_epoch(context: RankContext, epoch: Epoch, shard: Shard) -> None:
    """All that is not timed."""
    trainer: Trainer = context.state[Trainer]
    trainer.epoch, trainer.shard = epoch, shard
    lanes = _begin_phase(context, trainer, "preparing")
    if epoch.warm_up and trainer.reader.reads_files:
        for piece in islice(shard, 1):
            sum(trainer.reader.fetch(piece._replace(samples=1), lanes[0]))
    trainer.reader.begin_epoch()
    if trainer.workload.reader.drop_caches and trainer.storage.evicts and context.local_rank == 0:
        context.activity.rest(_DROP_PATIENCE * context.stall_timeout_s)
        page_cache.drop_all()
    trainer.reader.map_files(shard)


def run_epoch(context: RankContext) -> EpochCounters:
    trainer: Trainer = context.state[Trainer]
    epoch, storage, reader = trainer.epoch, trainer.storage, trainer.reader

    def note_failure(key: str) -> None:
        context.activity.failed_key = key

    reads = ReadLog(epoch.sampled_reads, (context.rank, epoch.number))
    lanes = _begin_phase(context, trainer, epoch.phase, reads)
    accelerator = accelerator_for(context, trainer.workload, epoch)
    storage_meter, retries_before = StorageMeter(storage), storage.retries
    recorder, cpu = Recorder(reads, samples_host=context.local_rank == 0), CpuMeter()
    recounting = Recounting(reader.read, trainer.shard, epoch.reading) if trainer.recounts else None
    readers = Readers((recounting or reader).read, lanes, note_failure, cpu.count_reader)
    batches = open_loader(epoch.reading, reader, readers, trainer.shard, epoch.batch_size)

    with recorder, closing(batches):
        context.meet()
        cpu.start()
        step_loop(context, epoch, batches, accelerator, trainer.steps)

    origin = trainer.steps.run_began
    return EpochCounters(
        rank=context.rank,
        phase=epoch.phase,
        epoch=epoch.number,
        bytes_read=batches.bytes_read,
        requests=sum(lane.requests for lane in lanes),
        lookups=sum(lane.lookups for lane in lanes),
        repeated_samples=recounting.repeated_samples if recounting else 0,
        endpoint=storage.endpoint,
        cached_share=reader.cache.cached_share,
        retries=storage.retries - retries_before,
        bytes_from_storage=storage_meter.bytes_from_storage(batches.bytes_read),
        planned_compute_s=accelerator.planned_s,
        start_s=trainer.steps.epoch_began - origin,
        late_wake_s=accelerator.late_s,
        latest_wake_s=accelerator.latest_s,
        peak_memory_bytes=peak_memory_bytes(),
        cpu=cpu.counters(),
        reads=reads.counters(origin),
        host_samples=recorder.host_samples(origin),
    )


def _begin_phase(
    context: RankContext, trainer: Trainer, phase: str, reads: ReadLog | None = None
) -> list[Lane]:
    """Returns the lanes, with their counters reset and their buffers kept."""
    reading = trainer.epoch.reading
    if len(trainer.lanes) != reading.reads_in_flight:
        trainer.lanes = [Lane(reading.request_bytes, i) for i in range(reading.reads_in_flight)]
    context.activity.begin(phase, trainer.epoch.number, trainer.lanes, trainer.storage.root)
    for lane in trainer.lanes:
        lane.reset(reads.append if reads else None)
    return trainer.lanes
