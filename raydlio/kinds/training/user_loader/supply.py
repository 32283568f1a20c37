"""How fast a loader makes batches in the long run, from the waits for them.

A long wait shows that it had none ready. Between two of those, no prefetch has helped it.
"""

from __future__ import annotations

from typing import NamedTuple

_CLEAR = (0.75, 1.15)  # Nearer to the demand than this, it is watched for longer.
_LONGER = 3
_LEAST_WAITS = 3  # Fewer may be a hiccup, and not its pace.


class _Moment(NamedTuple):
    at: float
    batches: int


class Supply:
    def __init__(self, now: float, step_s: float, window_s: float, least_batches: int) -> None:
        """A measure needs `window_s` and `least_batches`, since workers deliver in bursts."""
        self._step_s, self._window_s, self._least = step_s, window_s, least_batches
        self._began = self._end = self._quick_since = _Moment(now, 0)
        self._first = self._last = self._began
        """The starts of long waits, once there has been one."""
        self._waits = 0

    def enter(self, asked: float, got: float) -> None:
        before, self._end = self._end.batches, _Moment(got, self._end.batches + 1)
        if got - asked >= self._step_s:
            self._last, self._quick_since = _Moment(asked, before), self._end
            self._first = self._first if self._waits else self._last
            self._waits += 1

    def stop_computing(self, now: float) -> None:
        """From here on, batches are taken as fast as they come."""
        self._quick_since = _Moment(now, self._end.batches)

    def is_settled(self, most_quick: int) -> bool:
        """Whether enough is known. That includes a loader that has long made nobody wait."""
        end, since = self._end, self._quick_since
        if end.at - since.at >= self._window_s or end.batches - since.batches >= most_quick:
            return True
        if not self.is_measured():
            return False
        is_clear = not _CLEAR[0] < self._share(self._first, self._last) < _CLEAR[1]
        return is_clear or self._last.at - self._first.at >= _LONGER * self._window_s

    def is_measured(self) -> bool:
        first, last = self._first, self._last
        is_long = (
            last.at - first.at >= self._window_s and last.batches - first.batches >= self._least
        )
        return is_long and self._waits >= _LEAST_WAITS

    def share(self) -> float | None:
        """Of the batches that the steps need. Unless it is measured, all that came count."""
        if self.is_measured():
            # Up to a burst more came after the last wait. Far more show that it has recovered.
            has_recovered = (
                self._end.batches - self._last.batches > self._last.batches - self._first.batches
            )
            return self._share(self._first, self._end if has_recovered else self._last)
        return self._share(self._began, self._end) if self._waits else None

    def _share(self, start: _Moment, end: _Moment) -> float:
        return (end.batches - start.batches) * self._step_s / (end.at - start.at)
