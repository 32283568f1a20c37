"""The CPUs, memory and open files that this process may use. A container may allow less."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

from raydlio.storage.mounts import unescape
from raydlio.units import MIB

RANK_BYTES = 160 * MIB
"""A rank's memory without its buffers, until a trial has measured it."""
_NO_LIMIT_BYTES = 1 << 60  # Version 1 gives "no limit" as a number near 2**63.


@dataclass(frozen=True)
class Limits:
    """The tightest of the process's cgroup and those above it. None where there is no limit."""

    cpus: float | None = None
    memory_bytes: int | None = None


@functools.cache
def cgroup_limits(process: Path = Path("/proc/self")) -> Limits:
    cpus, memory = [], []
    for folder in _cgroups(process):
        quota = _numbers(folder, "cpu.max") or _numbers(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if quota and quota[0] > 0:
            cpus.append(quota[0] / quota[1])
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            memory += [size for size in _numbers(folder, name) if size < _NO_LIMIT_BYTES]
    return Limits(min(cpus, default=None), min(memory, default=None))


def host_cpus() -> int:
    """The host's CPUs within the cgroup's quota, regardless of this process's affinity."""
    return _within_quota(os.cpu_count() or 1)


def usable_cpus() -> int:
    return _within_quota(len(os.sched_getaffinity(0)))


def cores_per_rank(local_ranks: int) -> int:
    return max(1, usable_cpus() // local_ranks)


def memory_bytes() -> int:
    """A cgroup's limit also bounds the page cache that its reads can fill."""
    total: int = psutil.virtual_memory().total
    return min(total, cgroup_limits().memory_bytes or total)


def _within_quota(cpus: int) -> int:
    return max(1, min(cpus, math.floor(cgroup_limits().cpus or cpus)))


def _cgroups(process: Path) -> Iterator[Path]:
    """The folders of the process's cgroups, of versions 1 and 2, and their visible parents."""
    try:
        groups = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        mounts = (process / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in mounts:
        root, point = map(unescape, line.split(" ")[3:5])
        filesystem, _, options = line.partition(" - ")[2].split(" ")[:3]
        served = {"cgroup2": [""], "cgroup": options.split(",")}.get(filesystem, [])
        for _, controllers, path in groups:
            if controllers.split(",")[0] in served and PurePath(path).is_relative_to(root):
                own = PurePath(path).relative_to(root)
                yield from (Path(point, each) for each in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files. Empty if one is missing, or says `max`."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def raise_open_files() -> int:
    """Raise the soft limit to the hard one. Returns the limit, which child processes inherit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
