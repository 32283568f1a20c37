"""The tasks behind the host checks: versions, limits, the clock and the barrier's latency."""

from __future__ import annotations

import functools
import os
import platform
import resource
import socket
import time
from importlib import metadata

import psutil

import raydlio
from raydlio.config.host_variables import missing_files
from raydlio.metrics.health import BUSY_SHARE, LIBRARIES, HostCheck
from raydlio.rank import limits
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import MachineMeter
from raydlio.storage.objects.aws import s3_proxy

_LOOKS_S = (0.03, 0.15, 0.3)


def examine(context: RankContext) -> HostCheck:
    memory = psutil.virtual_memory()
    interfaces = (
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.address == context.address for entry in entries)
    )
    return HostCheck(
        name=context.host,
        hostname=socket.gethostname(),
        address=context.address,
        interface=next(interfaces, ""),
        versions={
            "raydlio": raydlio.__version__,
            "python": platform.python_version(),
            **{name: _version(name) for name in ("ray", *LIBRARIES)},
        },
        memory_bytes=limits.memory_bytes(),
        available_memory_bytes=min(memory.available, limits.memory_bytes()),
        open_files_limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        s3_proxy=s3_proxy(context.rank),
        missing_files=missing_files(os.environ),
    )


def busy_share(context: RankContext) -> float:
    """Of the host's CPU time. A glance settles it for an idle host, and a burst does not count."""
    for seconds in _LOOKS_S:
        meter = MachineMeter()
        time.sleep(seconds)
        if (share := meter.busy_share()) < BUSY_SHARE:
            break
    return share


def clock(context: RankContext) -> float:
    return time.time()


def time_barriers(context: RankContext, rounds: int) -> list[float]:
    context.activity.begin("barrier check")
    context.meet()  # The ranks get the task at different times.
    waits_s = []
    for _ in range(rounds):
        began = time.perf_counter()
        context.meet()
        waits_s.append(time.perf_counter() - began)
        context.activity.done += 1
    return waits_s


@functools.cache
def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
