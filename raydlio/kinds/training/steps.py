"""The step loop of one rank: wait for a batch, sleep for the compute time, meet the others."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from time import perf_counter, sleep
from typing import TYPE_CHECKING

import numpy as np

from raydlio.config.workload import Workload
from raydlio.kinds.training.loaders.source import BatchSource
from raydlio.kinds.training.plan import metric_window
from raydlio.kinds.training.read_plan import Reading
from raydlio.metrics.records import PHASES, Merging, Phase
from raydlio.rank.activity import AT_BARRIER, COMPUTING, WAITING_FOR_DATA, Activity
from raydlio.rank.context import RankContext

if TYPE_CHECKING:
    from raydlio.config.distribution import Distribution

_PR_SET_TIMERSLACK = 29


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """One epoch of training or evaluation, as the driver sends it to every rank."""

    phase: Phase
    number: int
    steps: int
    batch_size: int
    reading: Reading
    checkpoint_steps: range = range(0)
    """The steps after which the loop calls the context's `save_checkpoint`."""
    sampled_reads: int = 0
    """How many single reads each rank keeps, besides its histogram of all."""
    step_block: int = 1
    """Above 1, step records are merged in blocks of this many."""
    warm_up: bool = False
    """First read one sample untimed, so that a short trial does not measure a library's start."""


def step_loop(
    context: RankContext,
    epoch: Epoch,
    batches: BatchSource,
    accelerator: Accelerator,
    recorder: StepRecorder,
) -> None:
    activity = context.activity  # The watchdog reads it from another thread.
    exchanges_gradients = epoch.phase == "train" and context.ranks > 1

    with recorder.recording(epoch, batches):
        asked = recorder.epoch_began
        batches.start()
        for step in range(1, epoch.steps + 1):
            activity.step, activity.state = step, WAITING_FOR_DATA
            batches.next_batch()
            loaded = perf_counter()

            activity.state = COMPUTING
            batches.refill()  # This and the recording pass within the compute time, and cost no AU.
            recorder.record_previous_step()
            ended = synced = computed = accelerator.compute(loaded)

            if exchanges_gradients:  # So the slowest rank sets the pace.
                activity.state = AT_BARRIER
                context.barrier()
                ended = synced = perf_counter()

            if step in epoch.checkpoint_steps:
                context.save_checkpoint(epoch.number, step)
                ended = perf_counter()

            recorder.unrecorded = (step, asked, loaded, computed, synced, ended)
            asked = ended
        batches.close(wait=True)
    activity.state = ""


def accelerator_for(context: RankContext, workload: Workload, epoch: Epoch) -> Accelerator:
    is_training = epoch.phase == "train"
    time = workload.train.computation_time if is_training else workload.evaluation.eval_time
    seed = (workload.train.seed % 2**64, context.rank, epoch.number, is_training)
    return Accelerator(time, seed, context.activity, context.spin_s, context.warm_barrier)


class StepRecorder:
    """Turns the loop's clock readings into rows of the rank's `StepLog`, for a whole run."""

    def __init__(self, context: RankContext, workload: Workload) -> None:
        self._log, self._activity, self._workload = context.steps, context.activity, workload
        self._warm_up_steps = workload.output.metric.exclude_start_steps
        self.run_began = self.epoch_began = 0.0
        self.unrecorded: tuple[int, float, float, float, float, float] | None = None
        """The last step that has ended, until it is recorded."""

    @contextlib.contextmanager
    def recording(self, epoch: Epoch, batches: BatchSource) -> Iterator[None]:
        """Starts the epoch's clock. Every step that ends is recorded, even if the epoch fails."""
        self._epoch, self._phase, self._batches = epoch, PHASES.index(epoch.phase), batches
        # A step counts the bytes that were read between the last batch's arrival and its own.
        self._bytes_before = self._bytes_after = 0
        merging = Merging(epoch.step_block, metric_window(self._workload, epoch.steps))
        with self._log.merged(merging):
            self.epoch_began = perf_counter()
            self.run_began = self.run_began or self.epoch_began
            try:
                yield
                self._bytes_after = batches.bytes_read  # The last step also counts any read since.
            finally:
                self.record_previous_step()
                del self._batches

    def record_previous_step(self) -> None:
        if self.unrecorded:
            step, asked, loaded, computed, synced, ended = self.unrecorded
            self.unrecorded = None
            self._log.append(
                (
                    self._phase,
                    self._epoch.number,
                    step,
                    asked - self.run_began,
                    loaded - asked,
                    computed - loaded,
                    synced - computed,
                    ended - synced,
                    self._epoch.batch_size,
                    self._bytes_after - self._bytes_before,
                )
            )
            activity = self._activity
            activity.done = step
            if step > self._warm_up_steps:
                activity.compute_s += computed - loaded
                activity.steps_s += synced - asked
        self._bytes_before, self._bytes_after = self._bytes_after, self._batches.bytes_read


class Accelerator:
    """The simulated accelerator: it sleeps for the compute time.

    AU counts the measured sleep, so a late wake-up would flatter the storage. Each overshoot is
    therefore taken off the next sleep, and the mean stays the configured time.
    """

    def __init__(
        self,
        time: Distribution,
        seed: tuple[int, ...],
        activity: Activity,
        spin_s: float = 0.0,
        while_spinning: Callable[[], None] = lambda: None,
    ) -> None:
        """The last `spin_s` of each sleep are spent calling `while_spinning`."""
        self._durations: Iterator[float] = _durations(time, seed)
        self._activity = activity
        self._spin_s, self._while_spinning = spin_s, while_spinning
        self._owed_s = 0.0
        self.planned_s = 0.0
        self.late_s = self.latest_s = 0.0
        """The sum and the largest of the times by which sleeps overshot."""
        # By default the kernel lets this thread's timers fire up to 50 µs late.
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, 1, 0, 0, 0)

    def stop(self) -> None:
        """All further steps take no time."""
        self._durations = repeat(0.0)

    def compute(self, since: float) -> float:
        """Sleep until one compute time after `since`, and return the time of waking."""
        duration_s = next(self._durations)
        self.planned_s += duration_s
        until = since + duration_s - self._owed_s
        if (left_s := until - perf_counter()) > 0:
            self._activity.plan_sleep(left_s)
            if left_s > self._spin_s:
                sleep(left_s - self._spin_s)
            while (now := perf_counter()) < until:
                self._while_spinning()
            self.late_s += now - until
            if now - until > self.latest_s:
                self.latest_s = now - until
        else:
            now = perf_counter()
        self._owed_s = now - until
        return now


def _durations(time: Distribution, seed: tuple[int, ...]) -> Iterator[float]:
    if time.is_constant:
        yield from repeat(time.mean_s)
    rng = np.random.default_rng(seed)
    while True:
        yield from time.draw(rng, 256).tolist()
