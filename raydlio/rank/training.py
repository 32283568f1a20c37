"""The training loop of one rank: wait for a batch, sleep for the compute time, meet the others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter

from raydlio.config.workload import Workload
from raydlio.metrics.records import PHASES, EpochTally, Phase
from raydlio.plan.reading import Reading
from raydlio.plan.shards import Piece
from raydlio.rank.accelerator import Accelerator
from raydlio.rank.activity import AT_BARRIER
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import StorageMeter
from raydlio.rank.pool import for_each
from raydlio.rank.prefetch import Prefetcher
from raydlio.rank.reader import PieceReader
from raydlio.storage.base import Lane, Storage, StorageOptions


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """The driver's orders for one epoch's training or evaluation, the same for every rank."""

    phase: Phase
    number: int
    steps: int
    batch_size: int
    reading: Reading
    checkpoint_steps: range = range(0)
    """The steps after which the loop calls the context's `save_checkpoint`."""


class Trainer:
    def __init__(self, context: RankContext, workload: Workload, storage: Storage) -> None:
        self._context = context
        self._activity = context.activity
        self._workload = workload
        self._storage = storage
        self._reader = PieceReader(context, workload, storage)
        self._lanes: list[Lane] = []
        self._origin: float | None = None

    def prepare(self, epoch: Epoch, shard: Iterable[Piece]) -> None:
        """Outside the timing, evict exactly what this host is about to read."""
        self._epoch, self._shard = epoch, shard
        self._begin("eviction")
        storage = self._storage
        if self._reader.reads_files and self._workload.reader.evict and storage.evicts:
            for_each(shard, lambda piece, lane: storage.evict(piece.key, lane), self._activity)

    def run(self) -> EpochTally:
        context, epoch, lanes = self._context, self._epoch, self._begin(self._epoch.phase)
        training = epoch.phase == "train"
        workload = self._workload
        time = workload.train.computation_time if training else workload.evaluation.eval_time
        seed = (workload.train.seed % 2**64, context.rank, epoch.number, training)
        accelerator = Accelerator(time, seed, self._activity)
        tasks = self._reader.tasks(self._shard)
        batches = Prefetcher(tasks, self._reader.read, lanes, epoch.reading.read_ahead_samples)
        meter, retries = StorageMeter(self._storage), self._storage.retries
        context.meet()
        try:
            self._steps(batches, accelerator)
            batches.finish()
        finally:
            batches.close()
            self._activity.failed_key = batches.failed_key
        return EpochTally(
            rank=context.rank,
            phase=epoch.phase,
            epoch=epoch.number,
            bytes_read=batches.bytes_read,
            requests=sum(lane.requests for lane in lanes),
            retries=self._storage.retries - retries,
            bytes_from_storage=meter.bytes_from_storage(batches.bytes_read),
            planned_compute_s=accelerator.planned_s,
        )

    def _steps(self, batches: Prefetcher, accelerator: Accelerator) -> None:
        epoch, activity, record = self._epoch, self._activity, self._context.steps.append
        phase, number, batch_size = PHASES.index(epoch.phase), epoch.number, epoch.batch_size
        # Training exchanges gradients each step, so the slowest rank sets the pace.
        barrier = self._context.barrier if epoch.phase == "train" else None
        asked = perf_counter()
        origin = self._origin = self._origin or asked
        recorded_bytes = 0
        batches.start()
        for step in range(1, epoch.steps + 1):
            activity.step, activity.state = step, "waiting for data"
            batches.take(batch_size)
            loaded = perf_counter()
            activity.state = "computing"
            batches.refill()
            read_bytes = batches.bytes_read - recorded_bytes
            recorded_bytes += read_bytes
            synced = computed = accelerator.compute(loaded)
            if barrier:
                activity.state = AT_BARRIER
                barrier()
                synced = perf_counter()
            saved = synced
            if step in epoch.checkpoint_steps:
                self._context.save_checkpoint(number, step)
                saved = perf_counter()
            times = (loaded - asked, computed - loaded, synced - computed, saved - synced)
            record((phase, number, step, asked - origin, *times, batch_size, read_bytes))
            activity.done, asked = step, saved
        activity.state = ""

    def _begin(self, phase: str) -> list[Lane]:
        reading = self._epoch.reading
        if len(self._lanes) != reading.reads_in_flight:
            self._lanes = [Lane(reading.request_bytes) for _ in range(reading.reads_in_flight)]
        for lane in self._lanes:
            lane.reset()
        self._activity.begin(phase, self._epoch.number, self._lanes, self._storage.root)
        return self._lanes


def set_up(
    context: RankContext, workload: Workload, location: str, options: StorageOptions
) -> None:
    context.kept[Trainer] = Trainer(context, workload, context.open_storage(location, options))


def prepare_epoch(context: RankContext, epoch: Epoch, shard: Iterable[Piece]) -> None:
    context.kept[Trainer].prepare(epoch, shard)


def run_epoch(context: RankContext) -> EpochTally:
    trainer: Trainer = context.kept[Trainer]
    return trainer.run()
