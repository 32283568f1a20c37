"""Time that passes only while every thread waits, and storage that is slow in that time.

The real step loop, loaders and probe then run as on clients of infinite speed. Their figures are
those of the storage alone, whatever the machine and its load. Ranks must be threads.
"""

import contextlib
import heapq
import itertools
import os
import re
import sys
import threading
import time
from unittest.mock import patch

from raydlio.metrics.usage import CpuCounters
from raydlio.rank.kernel import CpuMeter
from raydlio.storage import posix

_REAL = {name: getattr(time, name) for name in ("perf_counter", "monotonic", "sleep")}
_READING_S = 1e-7  # Reading the clock moves it, so that nothing takes no time at all.
_TOGETHER_S = 1e-4  # Sleeps that end this close together end at once, which is much quicker.
_LOOK_UP_S = 0.1  # The probe opens files for a second, which free look-ups would never use up.
_STATUS = re.compile(rb"^(?:State|\w*voluntary_ctxt_switches):\s+(\w+)", re.M)


class _Clock:
    running = None

    def __init__(self):
        self.outsiders = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
        self._base_s, self._readings = _REAL["monotonic"](), itertools.count()
        self._sleepers, self._over = [], threading.Event()

    def now(self):
        return self._base_s + next(self._readings) * _READING_S

    def sleep(self, seconds):
        (alarm := threading.Lock()).acquire()
        is_work = threading.current_thread().name != "operations"  # That one only looks on.
        heapq.heappush(self._sleepers, (self.now() + seconds, next(self._readings), is_work, alarm))
        while not (alarm.acquire(timeout=5) or self._over.is_set()):
            pass

    @contextlib.contextmanager
    def ticking(self):
        thread = threading.Thread(target=self._tick, name="simulated time")
        thread.start()
        _Clock.running = self
        try:
            yield
        finally:
            _Clock.running = None
            self._over.set()
            thread.join()

    def _tick(self):
        self.outsiders.add(str(threading.get_native_id()))
        while not self._over.is_set():
            # A thread that woke between the two looks has been switched to, which is counted.
            is_due = any(is_work for _, _, is_work, _ in self._sleepers[:])
            if is_due and (seen := self._all_waiting()) and seen == self._all_waiting():
                self._wake_next()
            _REAL["sleep"](0.00005)

    def _wake_next(self):
        due = [heapq.heappop(self._sleepers)]
        while self._sleepers and self._sleepers[0][0] < due[0][0] + _TOGETHER_S:
            due.append(heapq.heappop(self._sleepers))
        self._base_s += max(0.0, due[-1][0] - self.now())
        for *_, alarm in due:
            alarm.release()

    def _all_waiting(self):
        """Each thread's count of context switches, or None if any runs or waits for a disk."""
        seen = {}
        for thread in set(os.listdir("/proc/self/task")) - self.outsiders:
            try:
                with open(f"/proc/self/task/{thread}/status", "rb", buffering=0) as status:
                    state, *seen[thread] = _STATUS.findall(status.read(8192))
            except OSError:
                return None
            if state != b"S":
                return None
        return seen


def _stand_in(name, simulated):
    """A module that is first imported in simulated time keeps this, so it outlives the clock."""

    def stand_in(*arguments):
        clock = _Clock.running
        if clock and str(threading.get_native_id()) not in clock.outsiders:
            return simulated(clock, *arguments)
        return _REAL[name](*arguments)

    return stand_in


_STAND_INS = {
    name: _stand_in(name, _Clock.sleep if name == "sleep" else _Clock.now) for name in _REAL
}


@contextlib.contextmanager
def simulated_time():
    counters = CpuMeter.counters

    def no_cpu_used(meter):
        return CpuCounters(duration_s=counters(meter).duration_s, queued_s=0, loop_queued_s=0)

    ours = [module for name, module in sys.modules.items() if name.startswith("raydlio.")]
    with contextlib.ExitStack() as stack:
        for module, name in itertools.product([time, *ours], _REAL):
            if vars(module).get(name) is _REAL[name]:
                stack.enter_context(patch.object(module, name, _STAND_INS[name]))
        stack.enter_context(patch.object(CpuMeter, "counters", no_cpu_used))
        stack.enter_context(_Clock().ticking())
        yield


class Queue:
    """Serves one caller at a time, each for this long."""

    def __init__(self, each_s):
        self._each_s, self._lock, self._free_at = each_s, threading.Lock(), 0.0

    def __call__(self, key):
        with self._lock:
            self._free_at = due = max(time.monotonic(), self._free_at) + self._each_s
        time.sleep(max(0, due - time.monotonic()))


@contextlib.contextmanager
def slow_files(opening=lambda key: None, reading=lambda key: None):
    """Simulated time, with `opening(key)` before each open and `reading(key)` before each read."""

    class Slow(posix.PosixSource):
        was_read = False

        def __init__(self, storage, key, lane):
            opening(key)
            super().__init__(storage, key, lane)

        def close(self):
            if not self.was_read:
                time.sleep(_LOOK_UP_S)
            super().close()

        def _fetch(self, offset, length):
            self.was_read = True
            began = time.monotonic()
            reading(self.key)
            if time.monotonic() - began < 1e-4 and threading.current_thread().name[:6] == "worker":
                time.sleep(_LOOK_UP_S)  # Nor would the probe's free reads.
            return super()._fetch(offset, length)

    with patch.object(posix, "PosixSource", Slow), simulated_time():
        yield
