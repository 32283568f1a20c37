"""The simulated accelerator: it sleeps for the compute time."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from itertools import repeat
from time import perf_counter, sleep
from typing import TYPE_CHECKING

import numpy as np

from raydlio.rank.activity import Activity

if TYPE_CHECKING:
    from raydlio.config.distribution import Distribution

_PR_SET_TIMERSLACK = 29


class Accelerator:
    """AU counts the measured sleep, so a late wake-up would flatter the storage. Each overshoot is
    therefore taken off the next sleep, and the mean stays the configured time."""

    def __init__(
        self,
        time: Distribution,
        seed: tuple[int, ...],
        activity: Activity,
        spin_s: float = 0.0,
        while_spinning: Callable[[], None] = lambda: None,
    ) -> None:
        """The last `spin_s` of each sleep are spent calling `while_spinning`."""
        self._durations = _durations(time, seed)
        self._activity = activity
        self._spin_s, self._while_spinning = spin_s, while_spinning
        self._owed_s = 0.0
        self.planned_s = 0.0
        self.late_s = self.latest_s = 0.0
        """The sum and the largest of the times by which sleeps overshot."""
        # By default the kernel lets this thread's timers fire up to 50 µs late.
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, 1, 0, 0, 0)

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
