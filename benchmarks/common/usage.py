"""What the kernel says that the machine and a tool's processes have used."""

import contextlib
import threading
import time

import numpy as np
import psutil


def busy_cpu_s():
    """Of the whole machine, so that no helper process or kernel thread escapes the count."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def cpu_s(process):
    """By the process's own clock, since the kernel's tick counts are too coarse for a quiet one."""
    return time.clock_gettime((~process.pid << 3) | 2)  # As clock_getcpuclockid(3) makes it.


def processes(name):
    """This benchmark's own processes whose names begin so."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name().startswith(name):
                found.append(process)
    return found


def pss_bytes(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def family_pss_bytes():
    """Of this process and all that it has started."""
    return pss_bytes((psutil.Process(), *processes("")))


class Sampler:
    """Calls `measure` in the background, and keeps each value with its time."""

    def __init__(self, measure, interval_s):
        self.times, self.values = [], []
        self._stop = threading.Event()

        def sample():
            while not self._stop.wait(interval_s):
                self.values.append(measure())
                self.times.append(time.time())

        self._thread = threading.Thread(target=sample, daemon=True)

    def between(self, start, end):
        return float(np.diff(np.interp([start, end], self.times, self.values))[0])

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._thread.join()
