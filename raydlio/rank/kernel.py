"""The kernel's counters of I/O, CPU and memory, for this process and its host."""

from __future__ import annotations

import contextlib
import os
import resource
import threading
from pathlib import Path
from time import perf_counter, process_time

import psutil

from raydlio.metrics.reads import ReadLog
from raydlio.metrics.usage import CpuCounters, HostSample
from raydlio.storage.base import Storage
from raydlio.units import KIB

_INTERVAL_S = 0.5
_MAX_SAMPLES = 480


class StorageMeter:
    """How much of what this process reads from now on comes from storage, not from memory."""

    def __init__(self, storage: Storage) -> None:
        self._caching = storage.caching()
        self._before = _fetched_bytes()

    def bytes_from_storage(self, bytes_read: int) -> int | None:
        if self._caching == "memory":
            return 0
        if self._caching == "uncached" or not bytes_read:
            return bytes_read
        now = _fetched_bytes()
        if self._caching == "unknown" or now is None or self._before is None:
            return None
        return now - self._before


def _fetched_bytes() -> int | None:
    try:
        counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    except OSError:  # A kernel built without I/O accounting.
        return None
    return int(counters["read_bytes"])


class CpuMeter:
    """CPU time, and time spent waiting for a CPU. The step loop's thread owns it.

    Waiting shows what a host's load cannot: a container's quota, or ranks pinned to busy cores.
    """

    def __init__(self) -> None:
        self._readers: list[tuple[float, float, float]] = []
        self._clients = _client_threads_queued_s()

    def start(self) -> None:
        """Quick, unlike the constructor, so that it can follow the barrier that starts an epoch."""
        self._loop_queued_s = queued_for_cpu_s()
        self._loop_user_s = resource.getrusage(resource.RUSAGE_THREAD).ru_utime
        self._running_s = process_time()
        self._began = perf_counter()

    def count_reader(self) -> None:
        """Each reader thread calls this as it exits, since its counters vanish with it."""
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        self._readers.append((usage.ru_utime, usage.ru_stime, queued_for_cpu_s() or 0.0))

    def counters(self) -> CpuCounters:
        duration_s, running_s = perf_counter() - self._began, process_time() - self._running_s
        loop_user_s = resource.getrusage(resource.RUSAGE_THREAD).ru_utime - self._loop_user_s
        user_s, system_s, readers_queued_s = (sum(r[i] for r in self._readers) for i in range(3))
        queued_s = loop_queued_s = None
        if self._loop_queued_s is not None and (now_s := queued_for_cpu_s()) is not None:
            loop_queued_s = now_s - self._loop_queued_s
            clients = _client_threads_queued_s().items()
            clients_s = sum(now_s - self._clients.get(thread, 0.0) for thread, now_s in clients)
            queued_s = loop_queued_s + readers_queued_s + clients_s
        return CpuCounters(
            duration_s=duration_s,
            running_s=running_s,
            python_s=user_s + loop_user_s,
            reader_s=user_s + system_s,
            queued_s=queued_s,
            loop_queued_s=loop_queued_s,
        )


def queued_for_cpu_s(thread: str = "/proc/thread-self") -> float | None:
    try:
        with open(f"{thread}/schedstat", "rb", buffering=0) as counters:
            return int(counters.read().split()[1]) / 1e9
    except OSError:  # A kernel built without scheduler statistics, or a sandbox.
        return None


def _client_threads_queued_s() -> dict[Path, float]:
    """The CPU wait of the storage clients' threads. Ray's threads wait too, but delay no read."""
    found = {}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (thread / "comm").read_bytes().startswith((b"s3dlio", b"tokio")):
                found[thread] = queued_for_cpu_s(str(thread)) or 0.0
    return found


class NicenessMeter:
    """What a low priority costs this process from now on. It must be made by a rank's task."""

    def __init__(self) -> None:
        self.niceness = os.getpriority(os.PRIO_PROCESS, 0)
        self._before, self._began = self._queued_s(), perf_counter()

    def queued_share(self) -> float:
        """Of the time, the most that one thread of low priority has waited for a CPU."""
        waits_s = (now - self._before.get(each, 0.0) for each, now in self._queued_s().items())
        return max(waits_s, default=0.0) / (perf_counter() - self._began)

    def _queued_s(self) -> dict[str, float]:
        found = {}
        for thread in os.listdir("/proc/self/task") if self.niceness > 0 else ():
            with contextlib.suppress(ProcessLookupError):
                if os.getpriority(os.PRIO_PROCESS, int(thread)) > 0:
                    found[thread] = queued_for_cpu_s(f"/proc/self/task/{thread}") or 0.0
        return found


def peak_memory_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB


def _machine_cpu_s() -> tuple[float, float]:
    """The busy time and the whole time of all CPUs."""
    cpu = psutil.cpu_times()
    total_s = sum(cpu) - cpu.guest - cpu.guest_nice  # Those two are part of user and nice.
    return total_s - cpu.idle - cpu.iowait, total_s


class MachineMeter:
    """How busy all programs keep this machine from now on. A sandbox may hide that: then 0."""

    def __init__(self) -> None:
        self._before = (0.0, 0.0)
        with contextlib.suppress(OSError):
            self._before = _machine_cpu_s()

    def busy_share(self) -> float:
        if not self._before[1]:
            return 0.0
        busy_s, total_s = (
            now - then for now, then in zip(_machine_cpu_s(), self._before, strict=True)
        )
        return min(1.0, busy_s / total_s) if total_s > 0 else 0.0


class HostMeter:
    def __init__(self) -> None:
        names = [name for name in psutil.net_io_counters(pernic=True) if name != "lo"]
        # Bonds, bridges and VLANs count their devices' bytes again. A container has only those.
        devices = [name for name in names if Path("/sys/class/net", name, "device").exists()]
        self._interfaces = set(devices or names)

    def sample(self) -> HostSample:
        busy_s, total_s = _machine_cpu_s()
        counters = psutil.net_io_counters(pernic=True)
        links = [counters[name] for name in self._interfaces & counters.keys()]
        return HostSample(
            at_s=perf_counter(),
            cpu_busy_s=busy_s,
            cpu_total_s=total_s,
            network_in_bytes=sum(link.bytes_recv for link in links),
            network_out_bytes=sum(link.bytes_sent for link in links),
            memory_available_bytes=psutil.virtual_memory().available,
        )


class Recorder:
    """A thread that summarizes reads and samples the host, so that the timed threads need not.

    It runs for one epoch. Only one rank of each host samples that host.
    """

    def __init__(self, log: ReadLog, samples_host: bool) -> None:
        self._log = log
        self._meter: HostMeter | None = None
        if samples_host:
            with contextlib.suppress(OSError):  # A sandbox may hide parts of /proc.
                self._meter = HostMeter()
        self._samples: list[HostSample] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)

    def __enter__(self) -> None:
        self._sample()
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._sample()

    def host_samples(self, origin: float) -> tuple[HostSample, ...]:
        return tuple(sample._replace(at_s=sample.at_s - origin) for sample in self._samples)

    def _work(self) -> None:
        ticks, every = 0, 1
        while not self._stopped.wait(_INTERVAL_S):
            self._log.fold()
            ticks += 1
            if ticks % every == 0:
                self._sample()
            if len(self._samples) > _MAX_SAMPLES:  # They are running totals, so this loses none.
                del self._samples[1::2]
                every *= 2

    def _sample(self) -> None:
        if self._meter:
            with contextlib.suppress(OSError):
                self._samples.append(self._meter.sample())
