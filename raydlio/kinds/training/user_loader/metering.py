"""What a rank and its loader's workers use, by the kernel's counters."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from typing import NamedTuple

import psutil

from raydlio.rank.kernel import HostMeter, queued_for_cpu_s


class Usage(NamedTuple):
    """What a rank and its worker processes have used, by the kernel's counters."""

    cpu_s: float = 0.0
    read_bytes: int = 0
    """From files, less what was written: workers pass their batches on through pipes."""
    fetched_bytes: int = 0
    """From devices and network filesystems, and not from the page cache. Includes mapped files."""


class UsageMeter:
    def __init__(self, rank_pids: Collection[int], is_leader: bool, guardian_pid: int) -> None:
        """A host's first rank also counts its network, and Ray's workers, where Ray Data reads."""
        self._rank_pids, self._is_leader = rank_pids, is_leader
        self._guardian_pid = guardian_pid
        self._host = HostMeter()
        self._known: dict[psutil.Process, Usage] = {}
        self._ray_workers: dict[psutil.Process, Usage] = {}
        self._before, self._network_before = Usage(), 0
        self._queued: dict[psutil.Process, float] = {}
        self._queued_before = 0.0
        self.workers = 0
        """The most processes, besides the rank, that were at work at one time."""

    def start(self) -> None:
        self._before, self._network_before = self._total(), self._network()
        self._queued_before = sum(self._queued.values())

    def sample(self) -> Usage:
        """The usage since `start`."""
        now, before = self._total(), self._before
        return Usage(
            now.cpu_s - before.cpu_s,
            now.read_bytes - before.read_bytes,
            now.fetched_bytes - before.fetched_bytes,
        )

    def queued_s(self) -> float:
        """How long the step loop and the workers' main threads have waited for a CPU."""
        return sum(self._queued.values()) - self._queued_before

    def memory_bytes(self) -> int:
        """Of the rank and its workers, with the pages that they share counted once."""
        size_bytes = 0
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                size_bytes += process.memory_full_info().pss
        return size_bytes

    def network_bytes(self) -> int:
        return self._network() - self._network_before

    def _network(self) -> int:
        return int(self._host.sample().network_in_bytes) if self._is_leader else 0

    def _total(self) -> Usage:
        """The kernel adds a child's counters to its parent's once that has waited for it."""
        me = psutil.Process()
        workers = (each for each in me.children(recursive=True) if each.pid != self._guardian_pid)
        family, earlier = (me, *workers), self._known | self._ray_workers
        self._known = {each: _usage(each) or earlier.get(each, Usage()) for each in family}
        if self._is_leader and "ray.data" in sys.modules:
            found = ((each, _usage(each)) for each in self._other_ray_workers())
            self._ray_workers |= {each: usage for each, usage in found if usage}
        now = self._known | self._ray_workers
        for process in now:
            thread = "/proc/thread-self" if process == me else f"/proc/{process.pid}"
            self._queued[process] = queued_for_cpu_s(thread) or self._queued.get(process, 0.0)
        busy = [p for p, u in now.items() if p != me and u != earlier.get(p, Usage()) and earlier]
        self.workers = max(self.workers, len(busy))
        return Usage(*map(sum, zip(*now.values(), strict=True)))

    def _other_ray_workers(self) -> Iterator[psutil.Process]:
        for process in psutil.Process(os.getppid()).children():
            with contextlib.suppress(psutil.Error):
                if process.pid not in self._rank_pids and "ray::" in "".join(process.cmdline()[:1]):
                    yield process


def _usage(process: psutil.Process) -> Usage | None:
    try:
        cpu, io = process.cpu_times(), process.io_counters()
    except psutil.Error:  # It has just ended.
        return None
    return Usage(sum(cpu[:4]), io.read_chars - io.write_chars, io.read_bytes)
