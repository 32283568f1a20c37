"""How fast a loader makes batches in the long run, from the waits for them.

A long wait shows that it had none ready. Between two of those, no prefetch has helped it.
"""

from __future__ import annotations

from typing import NamedTuple

_CLEAR = (0.75, 1.15)  # Nearer to the demand than this, it is watched for longer.
_LONGER = 3


class _Moment(NamedTuple):
    at: float
    batches: int


class Supply:
    def __init__(self, step_s: float, window_s: float, least_batches: int) -> None:
        """A measure needs `window_s` and `least_batches`, since workers deliver in bursts."""
        self._step_s, self._window_s, self._least = step_s, window_s, least_batches
        self._first: _Moment | None = None
        self._last: _Moment | None = None
        """Both are the start of a long wait."""
        self._end = self._quick_since = _Moment(0.0, 0)

    def enter(self, asked: float, got: float) -> None:
        before, self._end = self._end.batches, _Moment(got, self._end.batches + 1)
        if got - asked >= self._step_s:
            self._last, self._quick_since = _Moment(asked, before), self._end
            self._first = self._first or self._last

    def stop_computing(self, now: float) -> None:
        """From here on, batches are taken as fast as they come."""
        self._quick_since = _Moment(now, self._end.batches)

    def is_settled(self, most_quick: int) -> bool:
        """Whether enough is known. That includes a loader that has long made nobody wait."""
        end, since = self._end, self._quick_since
        is_quick = end.at - since.at >= self._window_s or end.batches - since.batches >= most_quick
        return is_quick or self._is_measured()

    def share(self) -> float | None:
        """Of the batches that the steps need. None if too few came after a long wait to tell."""
        if self._is_measured():
            return self._share_until(self._last)
        # The batches ended inside a burst, which only the earlier moment leaves out.
        return max(filter(None, map(self._share_until, (self._last, self._end))), default=None)

    def _is_measured(self) -> bool:
        if not (self._first and self._last and (share := self._share_until(self._last))):
            return False
        is_clear = not _CLEAR[0] < share < _CLEAR[1]
        return self._last.at - self._first.at >= self._window_s * (1 if is_clear else _LONGER)

    def _share_until(self, end: _Moment | None) -> float | None:
        if (
            not (self._first and end)
            or (batches := end.batches - self._first.batches) < self._least
        ):
            return None
        return batches * self._step_s / (end.at - self._first.at)
