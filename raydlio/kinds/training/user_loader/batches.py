"""On a rank: the user's iterable as a `BatchSource`, for a whole epoch or for a short trial."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

from raydlio.errors import RaydlioError, RunError
from raydlio.kinds.training.user_loader.metering import Usage, UsageMeter
from raydlio.kinds.training.user_loader.supply import Supply
from raydlio.rank.activity import Activity
from raydlio.units import counted

_LEAST_INTERVAL_S = 0.25
_METERING_SHARE = 0.01
WINDOW_SHARE = 1 / 3  # Of a trial's compute time.
_BURSTS, _QUICK_TRIALS = 2, 10
_END = object()


class UserBatches:
    def __init__(self, iterable: Iterable[Any], steps: int, meter: UsageMeter) -> None:
        self._iterable, self._steps, self._meter = iterable, steps, meter
        self._iterator: Iterator[Any] = iter(())
        self._next_sample_at = 0.0
        self.usage, self.bytes_read, self.taken = Usage(), 0, 0
        self.first_cpu_s = self.queued_s = self._first_queued_s = 0.0

    def start(self) -> None:
        with users_code(RunError, "the loader"):
            self._iterator = iter(self._iterable)

    def next_batch(self) -> None:
        if not self._take():
            raise RunError(
                f"the loader ended after {counted(self.taken, 'step')} of {self._steps:,}",
                "Every rank needs as many batches, or a real job would hang here. Lower --steps, "
                "or share the data out evenly.",
            )
        self.taken += 1

    def refill(self) -> None:
        if (began := perf_counter()) >= self._next_sample_at:
            is_first = not self._next_sample_at
            self._sample()
            if is_first:
                self.first_cpu_s, self._first_queued_s = self.usage.cpu_s, self._meter.queued_s()
            took_s = perf_counter() - began
            self._next_sample_at = began + max(_LEAST_INTERVAL_S, took_s / _METERING_SHARE)

    def close(self, wait: bool = False) -> None:
        if wait:
            self._sample()
            self._let_go()
            self._sample()

    def _take(self) -> bool:
        with users_code(RunError, "the loader"):
            self._batch = next(self._iterator, _END)  # Held during the step, as training would.
        return self._batch is not _END

    def _let_go(self) -> None:
        self._iterable = self._iterator = iter(())  # A loader then joins its workers.
        self._batch = None

    def _sample(self) -> None:
        self.usage = usage = self._meter.sample()
        self.queued_s = self._meter.queued_s() - self._first_queued_s
        counts = (usage.read_bytes, usage.fetched_bytes, self._meter.network_bytes())
        self.bytes_read = max(self.bytes_read, *counts)


class TrialBatches(UserBatches):
    """The steps stand for the middle of a long epoch. So the loader starts before them, and is
    emptied after them, which shows whether it kept up or lived on its prefetch."""

    def __init__(
        self, iterable: Iterable[Any], steps: int, meter: UsageMeter, step_s: float
    ) -> None:
        super().__init__(iterable, steps, meter)
        self._step_s, self._is_settled, self.has_ended = step_s, False, False
        self.on_end: Callable[[], None] = lambda: None
        """Called if the batches end early. The remaining steps are then not real."""
        self.start_s, self.at_start = 0.0, Usage()
        self.start_bytes = self.before = self.after = self.memory_bytes = 0
        """`before` and `after` count the batches outside the steps."""

    def warm_up(self, steps: int, activity: Activity) -> None:
        """Untimed steps, until there have been so many."""
        asked = perf_counter()
        if not self.before:
            self._meter.start()
            super().start()
        while self.before < steps and not self.has_ended:
            self.has_ended = not self._take()
            self.start_s += perf_counter() - asked
            self.before = activity.done = self.before + (not self.has_ended)
            activity.plan_sleep(self._step_s)
            sleep(self._step_s)
            self._sample()
            asked = perf_counter()

    def start(self) -> None:
        """The loader runs already. Its usage counts anew."""
        self.at_start, self.start_bytes, self.bytes_read = self.usage, self.bytes_read, 0
        least = _BURSTS * max(2, self._meter.workers)
        window_s = WINDOW_SHARE * self._steps * self._step_s
        self.supply = Supply(perf_counter(), self._step_s, window_s, least)

    def next_batch(self) -> None:
        self.taken += self._take_and_time()

    def close(self, wait: bool = False) -> None:
        if wait:
            self.supply.stop_computing(perf_counter())
            self._sample()

    def sprint(self, count: int, activity: Activity) -> bool:
        """Takes batches with no compute in between. Returns whether the supply is known."""
        until = self.after + count
        while self.after < until and self._take_and_time():
            self.after = activity.done = self.after + 1
        self._is_settled |= self.supply.is_settled(_QUICK_TRIALS * self._steps)
        return self._is_settled

    def end(self) -> None:
        self._sample()
        self.memory_bytes = self._meter.memory_bytes()
        self._let_go()

    def _take_and_time(self) -> bool:
        asked = perf_counter()
        if not self.has_ended and self._take():
            self.supply.enter(asked, perf_counter())
            return True
        self.has_ended = True
        self.on_end()
        return False


@contextlib.contextmanager
def users_code(kind: type[RaydlioError], what: str) -> Iterator[None]:
    """Its error shows its own frames, without raydlio's."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames, ours = error.__traceback__, (str(Path(__file__).parent), contextlib.__file__)
        while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        first = "".join(f": {line}" for line in str(error).splitlines()[:1])
        raise kind(f"{what} raised {type(error).__name__}{first}", text) from None
