"""Records a rank's operations during the timing, from the counters of its lanes.

So any kind whose tasks show their lanes to the watchdog has its outages and slowdowns found.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from time import perf_counter, process_time, sleep
from typing import NamedTuple

from raydlio.metrics.operations import INTERVAL_S, Failures, Recorded, Row, Stop
from raydlio.rank.activity import WAITING_FOR_DATA, Activity
from raydlio.storage.base import Lane

_LEAST_STOP_S = 1.0


class Counts(NamedTuple):
    """Running totals of some lanes, and what they wait for now."""

    bytes: int = 0
    requests: int = 0
    waited_s: float = 0.0
    waiting: int = 0
    oldest: float = 0.0
    """When the oldest of the waiting requests began."""
    unsynced_bytes: int = 0
    served_s: float = 0.0

    @classmethod
    def of(cls, lanes: Sequence[Lane], now: float) -> Counts:
        size_bytes = requests = unsynced_bytes = 0
        served_s, began = 0.0, []
        for lane in lanes:
            size_bytes += lane.bytes_read
            requests += lane.requests
            served_s += lane.busy_s
            if since := lane.busy_since:
                began.append(min(now, lane.opened_at or since))
                unsynced_bytes += lane.unsynced_bytes
        waited_s = served_s + len(began) * now - sum(began)
        oldest = min(began, default=now)
        return cls(size_bytes, requests, waited_s, len(began), oldest, unsynced_bytes, served_s)


_NOTHING = Counts()


class Follower:
    """Turns readings of one phase's counts into rows and stops. It has no clock of its own."""

    def __init__(self, rank: int, phase: str, at_s: float, counts: Counts = _NOTHING) -> None:
        self._rank, self._phase = rank, phase
        self._last, self._last_s, self._answered_s = counts, at_s, at_s
        self.stop: Stop | None = None
        """The one under way, however short."""

    def read(self, counts: Counts, at_s: float, into: Recorded) -> None:
        """`counts.oldest` is on the same clock as `at_s`."""
        last = self._last if counts.requests >= self._last.requests else _NOTHING
        size_bytes, requests = counts.bytes - last.bytes, counts.requests - last.requests
        waited_s, middle_s = max(0.0, counts.waited_s - last.waited_s), (self._last_s + at_s) / 2
        if requests or waited_s:
            served_s = counts.served_s - last.served_s
            into.rows.append(Row(self._phase, middle_s, size_bytes, requests, waited_s, served_s))
        if requests or size_bytes or not counts.waiting:
            self.end(middle_s, into, size_bytes)
            self._answered_s = middle_s
        if counts.waiting:
            start_s = max(self._answered_s, counts.oldest)
            stop = self.stop or Stop(self._rank, self._phase, start_s, at_s, 0, 0.0, 0)
            self.stop = stop._replace(
                end_s=at_s,
                requests=counts.waiting,
                waited_s=stop.waited_s + counts.waiting * (at_s - max(start_s, self._last_s)),
                bytes=counts.unsynced_bytes,
                is_sync=bool(counts.unsynced_bytes),
            )
        self._last, self._last_s = counts, at_s

    def end(self, at_s: float, into: Recorded, size_bytes: int = 0) -> None:
        if (stop := self.stop) and at_s - stop.start_s >= _LEAST_STOP_S:
            waited_s = stop.waited_s + stop.requests * max(0.0, at_s - stop.end_s)
            into.stops.append(
                stop._replace(end_s=at_s, waited_s=waited_s, bytes=stop.bytes or size_bytes)
            )
        self.stop = None


class OperationRecorder:
    def __init__(self, rank: int, activity: Activity) -> None:
        self._rank, self._activity = rank, activity
        self.origin, self._cpu_s = perf_counter(), process_time()
        self._lock = threading.RLock()
        self._recorded, self._read_s, self.is_on = Recorded(), 0.0, True
        self._own: Follower | None = None
        self._side = Follower(rank, "writing", 0.0)
        activity.changing_phase = self._changing_phase
        work = (weakref.ref(self), self.origin)
        threading.Thread(target=_follow, args=work, name="operations", daemon=True).start()

    def silent_s(self) -> float:
        """For how long requests have now been waiting with no answer."""
        stops = (each.stop for each in (self._own, self._side) if each)
        return max((s.end_s - s.start_s for s in stops if s and not s.is_sync), default=0.0)

    def failed(self, message: str, skipped_samples: int = 0) -> None:
        at_s = perf_counter() - self.origin
        with self._lock:
            self._recorded.failures.merge(Failures(1, skipped_samples, at_s, at_s, [message]))

    def take(self) -> Recorded:
        with self._lock:
            taken, self._recorded = self._recorded, Recorded()
            stops = (each.stop for each in (self._own, self._side) if each)
            taken.ongoing = [s for s in stops if s and s.end_s - s.start_s >= _LEAST_STOP_S]
        return taken

    def close(self) -> float:
        """Returns the cores that this process has used."""
        self.read()
        self.is_on = False
        return (process_time() - self._cpu_s) / (perf_counter() - self.origin)

    def read(self) -> bool:
        """Returns whether to go on."""
        with self._lock:
            if not self.is_on:
                return False
            activity, now, recorded = self._activity, perf_counter(), self._recorded
            last_s, at_s = self._read_s, now - self.origin
            if at_s - last_s >= _LEAST_STOP_S and activity.lanes:
                paused = Stop(self._rank, "", last_s, at_s, 0, 0.0, 0, is_pause=True)
                recorded.stops.append(paused)
            side_lanes = [*activity.writers, *(lane for _, lane in activity.side_lanes)]
            for follower, counts in (
                (self._own, self._own_counts(now)),
                (self._side, Counts.of(side_lanes, now)),
            ):
                if follower:
                    follower.read(
                        counts._replace(oldest=counts.oldest - self.origin), at_s, recorded
                    )
            self._read_s = at_s
        return True

    @contextlib.contextmanager
    def _changing_phase(self) -> Iterator[None]:
        """The last phase's lanes are read once more, so that none of its requests is lost."""
        with self._lock:
            if self.read() and self._own:
                self._own.end(self._read_s, self._recorded)
            yield
            counts = self._own_counts(perf_counter())
            self._own = Follower(self._rank, self._activity.phase, self._read_s, counts)

    def _own_counts(self, now: float) -> Counts:
        activity = self._activity
        if activity.lanes:
            writers = set(activity.writers)
            return Counts.of([lane for lane in activity.lanes if lane not in writers], now)
        # A user's loader shows only its batches. The first also waits for its workers to start.
        waits = activity.state == WAITING_FOR_DATA and activity.step > 1
        return Counts(requests=activity.step, waiting=int(waits), oldest=now - INTERVAL_S / 2)


def _follow(recorder: weakref.ref[OperationRecorder], origin: float) -> None:
    """It also ends with its recorder, which a run that failed has not closed."""
    while True:
        sleep(INTERVAL_S - (perf_counter() - origin) % INTERVAL_S + 1e-4)
        if not (alive := recorder()) or not alive.read():
            return
        del alive
