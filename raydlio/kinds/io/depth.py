"""Finds the depth at which a test's rate levels off."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raydlio.analysis.probing import FACTOR, HELPFUL_GAIN, helpful_gain
from raydlio.kinds.io.measured import Measured
from raydlio.kinds.io.result import Limit

_GAIN = 1.1
_AS_GOOD = 0.98
_LONG_QUEUE_S = 0.1


@dataclass(frozen=True)
class Found:
    depth: int
    limit: Limit = "unknown"
    trials: Sequence[Measured] = ()

    def was_misled(self, test: Measured) -> bool:
        """A cache, or a burst allowance, may have served the trials and then run out."""
        return bool(self._faster_depths(test))

    def outdoes(self, test: Measured) -> bool:
        """Whether only a deeper queue is faster. If its own depth is too, the test met a bad spell,
        which counts."""
        return min(self._faster_depths(test), default=0) > test.depth

    def _faster_depths(self, test: Measured) -> list[int]:
        return [each.depth for each in self.trials if each.rate > HELPFUL_GAIN * test.rate]


def find_depth(trial: Callable[[int], Measured], deepest: int, longest_s: float) -> Found:
    """Tries 1, 4, 16 and so on, but no depth at which a request could outlast `longest_s`.

    One step that gains nothing may be chance, so it takes two, unless requests queue for long.
    """
    trials, level_steps = [trial(1)], 0
    while (last := trials[-1]).depth < deepest and level_steps < 2:
        request_s = last.slowest_median_s()
        if FACTOR * request_s > longest_s or (level_steps and request_s > _LONG_QUEUE_S):
            break
        deeper = trial(min(deepest, FACTOR * last.depth))
        gains = deeper.rate > _GAIN * max(each.rate for each in trials)
        level_steps = 0 if gains else level_steps + 1
        trials.append(deeper)
    best = max(each.rate for each in trials)
    depth = next(each.depth for each in trials if each.rate >= _AS_GOOD * best)
    if len(trials) == 1:
        return Found(depth, "unknown", trials)
    before = max(trials[:-1], key=lambda each: each.rate)
    grows = last.rate >= helpful_gain(last.depth / trials[-2].depth) * before.rate
    return Found(depth, "depth" if grows and not level_steps else "storage", trials)
