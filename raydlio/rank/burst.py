"""The one engine for requests at full speed, which the probe and `raydlio io` share.

All ranks start at a barrier, keep a number of requests in flight until one moment, and then let
those under way end. A `Load` says what the requests are.
"""

from __future__ import annotations

import contextlib
import math
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter, sleep
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydlio.metrics.burst import INTERVALS, Burst
from raydlio.metrics.latency import Histogram
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import CpuMeter, StorageMeter
from raydlio.storage.base import Lane, Storage
from raydlio.storage.deadline import expendable

_FOLD_EVERY_S = 0.1
_SHORTEST_SLEEP_S = 0.001
_STOPPING_S = 5.0

Worker = Callable[[], None]


class Window:
    """The time in which requests may start, and the record of those that have ended.

    A worker appends to `ends` and `durations` with no lock, while the task's thread folds them.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self.began, self.deadline = seconds, 0.0, math.inf
        self.ends, self.durations = array("d"), array("d")
        self.histogram, self.ended = Histogram(), np.zeros(INTERVALS, np.int64)
        self.last_end_s = 0.0
        self.is_open, self.is_over = threading.Event(), threading.Event()
        self.has_ended = threading.Event()
        """The load has closed its files too."""
        self.errors: list[BaseException] = []

    def open(self) -> None:
        self.began = perf_counter()
        self.deadline = min(self.deadline, self.began + self.seconds)
        self.is_open.set()

    def close(self, error: BaseException | None = None) -> None:
        """Before its time: no further request starts."""
        self.errors += [error] if error else []
        self.deadline = -math.inf

    @property
    def is_closed(self) -> bool:
        return self.deadline == -math.inf

    def log(self, row: tuple[Any, ...]) -> None:
        """For `Lane.reset`."""
        self.ends.append(row[2])
        self.durations.append(row[2] - row[0])

    def fold(self) -> None:
        self.histogram.add(_taken(self.durations))
        ends_s = _taken(self.ends) - self.began
        self.last_end_s = float(ends_s.max(initial=self.last_end_s))
        intervals = (ends_s * (INTERVALS / self.seconds)).astype(np.int64)
        self.ended += np.bincount(intervals[intervals < INTERVALS], minlength=INTERVALS)


class Load(ABC):
    is_read = True
    """Whether the kernel's count of bytes read shows what a cache served."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @abstractmethod
    def work(self, lane: Lane, window: Window) -> None:
        """One request after another, until the window's deadline or the end of the work."""

    def begin(self, context: RankContext, window: Window) -> Sequence[Worker]:
        """Untimed. Returns the work of each thread: by default there is one for each lane."""
        return [partial(self.work, lane, window) for lane in context.activity.lanes]

    def sync(self, lane: Lane) -> bool:
        """Timed, after the last request. Returns whether there was anything to sync."""
        return False

    def end(self, lanes: Sequence[Lane]) -> None:  # noqa: B027
        """Untimed, however the burst ended."""


def run_burst(
    context: RankContext,
    load: Load,
    phase: str,
    in_flight: int,
    request_bytes: int,
    seconds: float,
    stagger_s: float = 0.0,
) -> Burst:
    """Every rank enters the barrier once, so one that sits a burst out calls `context.meet`.

    The threads of all ranks start in turn within `stagger_s`. Equal requests that start together
    on a shared link also end together, and leave it idle between their waves.
    """
    window = context.state[Window] = Window(seconds)
    lanes = [Lane(request_bytes) for _ in range(in_flight)]
    for lane in lanes:
        lane.reset(window.log)
    context.activity.begin(phase, lanes=lanes, root=load.storage.root)
    with contextlib.ExitStack() as stack:
        stack.callback(window.has_ended.set)
        stack.callback(load.end, lanes)
        workers = load.begin(context, window)
        context.activity.done = 0
        meter, cpu = StorageMeter(load.storage), CpuMeter()
        turns = range(context.rank, context.ranks * len(workers), context.ranks)
        _start(workers, [stagger_s * turn / turns.stop for turn in turns], window, cpu)
        try:
            context.meet()
        except BaseException as error:
            window.close(error)
        cpu.start()
        window.open()
        while not window.is_over.wait(_FOLD_EVERY_S):
            window.fold()
        if window.errors:
            raise window.errors[0]
        synced_s = (
            perf_counter() - window.began if not window.is_closed and load.sync(lanes[0]) else 0
        )
        counters = cpu.counters()
    window.fold()
    size_bytes = sum(lane.bytes_read for lane in lanes)
    return Burst(
        seconds=seconds,
        ended=window.ended,
        last_end_s=window.last_end_s,
        sync_s=max(0.0, synced_s - window.last_end_s),
        histogram=window.histogram,
        tasks=context.activity.done,
        bytes=size_bytes,
        bytes_from_storage=meter.bytes_from_storage(size_bytes) if load.is_read else size_bytes,
        threads=len(workers),
        cpu=counters,
    )


def stop(context: RankContext) -> None:
    """End a burst that the driver has stopped waiting for, before its files are removed."""
    if window := context.state.get(Window):
        window.close()
        window.has_ended.wait(_STOPPING_S * window.is_open.is_set())


def _start(
    workers: Sequence[Worker], delays_s: Sequence[float], window: Window, cpu: CpuMeter
) -> None:
    """Before the barrier, since hundreds of threads take a while to start."""
    live, lock = len(workers), threading.Lock()

    def give_up(error: BaseException) -> None:
        window.close(error)
        window.is_over.set()

    def serve(worker: Worker, delay_s: float) -> None:
        nonlocal live
        window.is_open.wait()
        if delay_s > _SHORTEST_SLEEP_S:
            sleep(delay_s)
        try:
            with expendable(give_up):
                if not window.is_closed:
                    worker()
        except BaseException as error:
            window.close(error)
        cpu.count_reader()
        with lock:
            live -= 1
            if not live:
                window.is_over.set()

    for index, order in enumerate(zip(workers, delays_s, strict=True)):
        threading.Thread(target=serve, args=order, name=f"worker {index}", daemon=True).start()


def _taken(values: array[float]) -> NDArray[np.float64]:
    taken = values[:]
    del values[: len(taken)]
    return np.frombuffer(taken, np.float64)
