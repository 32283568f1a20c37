"""Runs that last a given time."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

from raydlio.config.value_types import LARGEST
from raydlio.config.workload import Workload
from raydlio.errors import SettingError
from raydlio.kinds.training.plan import metric_window

_STEP_RECORDS = 100_000
_FEW_EPOCHS = 10


def for_duration(workload: Workload, steps: int, duration_s: float | None) -> Workload:
    """With as many epochs as perfect storage would get through. `steps` are those of an epoch.

    Where only a few fit, each is cut short, so that they end on time.
    """
    if duration_s is None:
        return workload
    if not (step_s := workload.train.computation_time.mean_s):
        hint = "Add --step-time, or set the length with --params train.epochs=N."
        raise SettingError("duration", "--duration needs steps that take some compute time", hint)
    wanted = math.ceil(min(duration_s / step_s, LARGEST))
    changes = {"train.epochs": (epochs := math.ceil(wanted / steps))}
    if epochs <= _FEW_EPOCHS:
        fewest = steps - len(metric_window(workload, steps)) + 1
        changes["train.total_training_steps"] = min(steps, max(fewest, math.ceil(wanted / epochs)))
    if "output.max_step_records" not in workload.given_keys | workload.overrides.keys():
        changes["output.max_step_records"] = _STEP_RECORDS
    return workload.override(changes)


class Epochs:
    """Counts a run's epochs. With a duration, the last is the one that ends nearest to it."""

    def __init__(self, most: int, duration_s: float | None) -> None:
        self._most, self._duration_s = most, duration_s
        self._began, self.number = time.monotonic(), 0

    def __iter__(self) -> Iterator[int]:
        while not self.are_over():
            self.number += 1
            yield self.number

    def are_over(self) -> bool:
        elapsed_s = time.monotonic() - self._began
        if (
            self._duration_s
            and self.number
            and elapsed_s * (1 + 0.5 / self.number) >= self._duration_s
        ):
            self._most = self.number
        return self.number >= self._most
