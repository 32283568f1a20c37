"""What the processes on Ray's head use: the driver, the GCS, and the raylet there."""

import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common.usage import cpu_s, processes

PARTS = ("the driver", "the GCS", "the head's raylet")
_IDLE_S = 4.0


class Head:
    """For a cluster that this process started, and whose first node runs no rank."""

    def __init__(self):
        (self._gcs,) = processes("gcs_server")
        raylet = min(processes("raylet"), key=psutil.Process.create_time)
        self._processes, self._idle = (psutil.Process(), self._gcs, raylet), 0.0

    def learn_idle(self):
        """What they use anyway is left out from now on: more ranks take longer on few cores."""
        self._idle = 0.0
        used = self.meter()
        time.sleep(_IDLE_S)
        self._idle = used() / _IDLE_S

    def meter(self):
        """Returns a function that gives the CPU seconds since now: each part's, and then those of
        the GCS's main thread."""
        began, before = time.monotonic(), self._cpu_s()
        return lambda: self._cpu_s() - before - self._idle * (time.monotonic() - began)

    def held(self):
        """The bytes of memory, and the open files, of the driver and of the GCS."""
        both = self._processes[:2]
        return np.array([(each.memory_full_info().uss, each.num_fds()) for each in both])

    def _cpu_s(self):
        whole = map(cpu_s, self._processes)
        main_thread = Path(f"/proc/{self._gcs.pid}/task/{self._gcs.pid}/schedstat")
        return np.array([*whole, int(main_thread.read_text().split()[0]) / 1e9])
