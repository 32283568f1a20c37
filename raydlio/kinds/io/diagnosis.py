"""What the tests show as a whole: the limit, the reasons for doubt, and what was required."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from raydlio.analysis.clients import client_cpu, crowded, others_fact
from raydlio.analysis.incidents import Incidents
from raydlio.analysis.judge import of_failures, of_outages
from raydlio.analysis.warnings import cache_unknown, page_cache
from raydlio.kinds.io.plan import IoPlan
from raydlio.kinds.io.rank import Traits
from raydlio.kinds.io.requirements import Requirement
from raydlio.kinds.io.result import IoFigures, IoTest, SlowHost
from raydlio.metrics.health import named
from raydlio.metrics.operations import HostCpu
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import Diagnosis, ResultWarning
from raydlio.units import counted, format_share

_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "overlay", "tmpfs"}
_MOST_FACTS = 8


def main_test(figures: IoFigures) -> IoTest:
    """The one that the diagnosis is about."""
    return figures.test("read") or figures.tests[0]


def is_cached(test: IoTest) -> bool:
    return (test.cached_percent or 0) > 100 * MAX_CACHED_SHARE


def from_memory(test: IoTest) -> IoTest:
    """On tmpfs, where writes and metadata reach no storage either."""
    return replace(test, cached_percent=100.0, parts=tuple(map(from_memory, test.parts)))


def checked(required: Sequence[Requirement], figures: IoFigures) -> Iterator[Requirement]:
    """Bytes that came from the clients' memory meet nothing."""
    for each in required:
        test = figures.test(each.name)
        assert test
        per_s = test.bytes_per_s if each.in_bytes else test.operations_per_s
        yield replace(each, measured_per_s=per_s, met=per_s >= each.per_s and not is_cached(test))


def slow_fact(slow: SlowHost) -> str:
    when = "Alone" if slow.alone else "Beside the others"
    share = format_share(slow.share)
    return f"{when}, {slow.host} got {share} of the median host's rate in {slow.test}."


def diagnose(
    plan: IoPlan, figures: IoFigures, incidents: Incidents, cpu: Sequence[HostCpu]
) -> Diagnosis:
    if incidents.failed_requests:
        return of_failures(incidents.failed_requests)
    if incidents.outages:
        return of_outages(incidents.outages)
    if slow := figures.slow_hosts:
        who = named([each.host for each in slow])
        return Diagnosis(
            "straggler",
            tuple(map(slow_fact, slow[:_MOST_FACTS])),
            f"{who} {'are' if slow[1:] else 'is'} slower than the other hosts.",
            f"Check the link, the mount and the load of {who}.",
            slow[0].host,
        )
    test = main_test(figures)
    if is_cached(test):
        summary = f"The clients' memory served {test.name}, so the storage is untested."
        return Diagnosis("unknown", (), summary, "Use a folder on a real device.")
    if test.parts:
        test = min(test.parts, key=lambda part: (part.name == "list", part.operations_per_s))
    return _limit_of(test, plan, cpu)


def _limit_of(test: IoTest, plan: IoPlan, cpu: Sequence[HostCpu]) -> Diagnosis:
    rate, hosts = f"The rate of {test.name}", len(test.hosts)
    moves_data = test.name in plan.tests
    of_data = "storage_iops" if test.name == "randread" else "storage_bandwidth"
    of_storage = of_data if moves_data else "storage_metadata"
    if test.cpu_shortage:
        has_cores = not crowded(cpu) and all(host.ranks < host.cpus for host in cpu)
        step = "Raise --num-processes." if has_cores else "" if crowded(cpu) else "Add hosts."
        found = client_cpu(test.cpu_shortage, cpu, step)
        summary = f"The clients' CPUs gave out in {test.name}, so the storage may be faster."
        return replace(found, summary=summary)
    if test.limit == "hosts":
        summary = (
            f"{rate} still grew with the last of {hosts:,} hosts, so the storage may have more."
        )
        return Diagnosis("unknown", (), summary, "Add hosts.")
    if test.limit == "depth":
        summary = f"{rate} still grew with the depth, so the storage may have more."
        lacks_room = moves_data and 4 * (test.depth or 0) * test.block_bytes > plan.file_bytes
        step = (
            "Raise --file-size, which bounds the depth." if lacks_room else "Raise --num-processes."
        )
        return Diagnosis("storage_latency", (), summary, step)
    if test.limit == "unknown":
        summary = (
            f"Only a depth of {test.depth} was tried, so {test.name} may not be at its ceiling."
        )
        step = "Leave out --depth." if plan.depth else "Lower --block-size." * moves_data
        return Diagnosis("unknown", (), summary, step)
    if test.enough_hosts:
        enough = counted(test.enough_hosts, "host")
        return Diagnosis(of_storage, (), f"{rate} levels off at {enough}: that is the ceiling.")
    summary = f"{rate} levels off at a depth of {test.depth}."
    step = "To tell the storage from this host's link to it, add hosts." * (hosts == 1)
    return Diagnosis(of_storage, tuple(others_fact(cpu)), summary, step)


def warnings_of(plan: IoPlan, figures: IoFigures, traits: Traits) -> Iterator[ResultWarning]:
    reads = [test for test in figures.tests if test.passes]
    shares = [t.cached_percent / 100 for t in figures.tests if t.cached_percent is not None]
    if cached := page_cache(max(shares, default=None), "Use a folder on a real device."):
        yield cached
    elif reads and not shares:
        if not plan.crosses_hosts:
            yield cache_unknown("With two hosts on it, each reads what the other wrote.")
        elif any((test.passes or 0) > 1 for test in reads):
            yield cache_unknown(
                "Some were read more than once. If the report's chart of the rate over time rises, "
                "a cache served those."
            )
    if not traits.capabilities.fsync and plan.times_writes:
        text = "This mount does not promise that fsync waits for the storage, so its cache may have"
        yield ResultWarning("fsync_ignored", f"{text} taken the writes.", flatters=True)
    is_remote = traits.mount and traits.mount.filesystem not in _LOCAL
    if "metadata" in plan.tests and is_remote and not plan.crosses_hosts:
        yield ResultWarning(
            "own_metadata",
            "Each host looked at the files that it had made, so its cache may have answered stat, "
            "open and list. With two hosts on the storage, each looks at those of the other.",
        )
