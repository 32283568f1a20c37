"""What limited a bulk transfer, such as a checkpoint's save or a model's load.

At any one depth, a slow storage and a saturated one look alike. So a probe after the run reads
the same files for a moment at two depths.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median_high
from typing import TYPE_CHECKING

from raydlio.metrics.hosts import HostFacts
from raydlio.metrics.progress import Progress
from raydlio.metrics.transfers import RankTransfer
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.rank.bulk_reading import BulkRead, ByteRange, drop_from_cache, read_ranges
from raydlio.results.base import Diagnosis
from raydlio.units import format_rate, format_seconds

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_DEPTH_FACTOR = 4
_HELPFUL_GAIN = 1.5
_PROBE_S = 1.5
_MIN_JUDGED_S = 0.5
_SLOW_HOST_FACTOR = 1.5
BUSY_CPU_SHARE = 0.75
MAX_CLIENT_SHARE = 0.25


@dataclass(frozen=True)
class DepthProbe:
    threads: tuple[int, int]
    bytes_per_s: tuple[float, float]


def probe_depths(
    group: RankGroup, order: BulkRead, ranges_of: Callable[[int], Sequence[ByteRange]]
) -> DepthProbe | None:
    """None if the clients' memory served the probe, which then shows nothing."""
    keys = sorted({each.key for rank in range(group.ranks) for each in ranges_of(rank)})
    depths, rates = (order.threads, _DEPTH_FACTOR * order.threads), []
    for threads in depths:
        stage = Progress(f"probing the storage with {threads} in flight a rank")
        group.all(drop_from_cache, order.location, keys, ranks=group.leaders, stage=stage)
        burst = replace(order, threads=threads, seconds=_PROBE_S, name="probe")
        parts = group.all(
            read_ranges, burst, per_rank_args=lambda rank: [ranges_of(rank)], stage=stage
        )
        if (cached_share(parts) or 0) > MAX_CACHED_SHARE:
            return None
        rates.append(sum(part.bytes for part in parts) / max(part.own_s for part in parts))
    return DepthProbe(depths, (rates[0], rates[1]))


def wants_probe(parts: Sequence[RankTransfer], hosts: Sequence[HostFacts]) -> bool:
    return bool(parts) and _without_probe(parts, hosts) is None


def cached_share(parts: Sequence[RankTransfer]) -> float | None:
    """Of the bytes read, how many came from the clients' memory. None if no rank could tell."""
    known = [part for part in parts if part.bytes_from_storage is not None and part.bytes]
    cached = sum(max(0, part.bytes - (part.bytes_from_storage or 0)) for part in known)
    return cached / sum(part.bytes for part in known) if known else None


def diagnose_transfers(
    parts: Sequence[RankTransfer], hosts: Sequence[HostFacts], probe: DepthProbe | None, deeper: str
) -> Diagnosis:
    """`parts` are of one operation. `deeper` tells the user how to keep more in flight."""
    if found := _without_probe(parts, hosts):
        return found
    doing, cpu = (
        _doing(parts),
        f"The ranks used {max(_cpu_shares(parts, hosts).values()):.0%} of the busiest host's CPUs.",
    )
    if not probe:
        summary = f"{doing} waited for the storage; no probe told whether for latency or bandwidth."
        return Diagnosis(
            "unknown",
            (cpu,),
            summary,
            "Repeat with more ranks: if the total rate stays, it is bandwidth.",
        )
    (narrow, wide), (few, many) = probe.bytes_per_s, probe.threads
    fact = (
        f"Reading the same files again gave {format_rate(narrow)} with {few} in flight on each "
        f"rank, and {format_rate(wide)} with {many}. A cache in the storage may have served that."
    )
    if wide >= _HELPFUL_GAIN * narrow:
        summary = "Loading had bandwidth to spare, but too few requests in flight to use it."
        return Diagnosis("storage_latency", (fact, cpu), summary, deeper)
    summary = (
        f"Loading got no more from the storage, or the network to it, than about "
        f"{format_rate(max(narrow, wide))}, however many reads were in flight."
    )
    step = "Add bandwidth. If the hosts' own links are full, add hosts."
    return Diagnosis("storage_bandwidth", (fact, cpu), summary, step)


def _without_probe(parts: Sequence[RankTransfer], hosts: Sequence[HostFacts]) -> Diagnosis | None:
    doing = _doing(parts)
    if (cached := cached_share(parts) or 0) > MAX_CACHED_SHARE:
        summary = (
            f"The clients' memory served {cached:.0%} of the bytes, so the storage is untested."
        )
        return Diagnosis("unknown", (), summary, "Use a real device, and O_DIRECT.")
    if (took_s := _duration_s(parts)) < _MIN_JUDGED_S:
        summary = f"{doing} took only {format_seconds(took_s)}, too little to show a limit."
        return Diagnosis("unknown", (), summary, "Use a larger model, or more ranks.")
    if slow := _slow_host(parts, hosts):
        return slow
    host, busy = max(_cpu_shares(parts, hosts).items(), key=lambda each: each[1])
    own = sum(part.client_s for part in parts) / sum(part.own_s for part in parts)
    if busy >= BUSY_CPU_SHARE or own > MAX_CLIENT_SHARE:
        facts = [f"The ranks used {busy:.0%} of the CPUs of {host}."]
        facts += [f"{own:.0%} of the time went on making or checking the bytes."] * (own > 0)
        summary = f"{doing} was limited by the clients' CPUs, so the storage may be faster."
        return Diagnosis(
            "client_cpu", tuple(facts), summary, "Put fewer ranks on a host, or add hosts."
        )
    return None


def _doing(parts: Sequence[RankTransfer]) -> str:
    return "Saving" if parts[0].operation == "save" else "Loading"


def _duration_s(parts: Sequence[RankTransfer]) -> float:
    longest: dict[str, float] = defaultdict(float)
    for part in parts:
        longest[part.name] = max(longest[part.name], part.own_s)
    return sum(longest.values())


def _by_host(
    parts: Sequence[RankTransfer], hosts: Sequence[HostFacts]
) -> dict[HostFacts, list[RankTransfer]]:
    host_of = [host for host in hosts for _ in range(host.ranks)]
    grouped = defaultdict(list)
    for part in parts:
        grouped[host_of[part.rank]].append(part)
    return grouped


def _cpu_shares(parts: Sequence[RankTransfer], hosts: Sequence[HostFacts]) -> dict[str, float]:
    return {
        host.name: sum(part.cpu_s for part in own) / (host.cpus * _duration_s(own))
        for host, own in _by_host(parts, hosts).items()
    }


def _slow_host(parts: Sequence[RankTransfer], hosts: Sequence[HostFacts]) -> Diagnosis | None:
    """One that took longer, and not just because it had more to move."""
    grouped = {host.name: own for host, own in _by_host(parts, hosts).items()}
    times = {name: _duration_s(own) for name, own in grouped.items()}
    rates = {
        name: sum(p.bytes for p in own) / times[name]
        for name, own in grouped.items()
        if any(p.bytes for p in own)
    }
    last, usual = max(rates, key=lambda name: times[name]), median_high(rates.values())
    others = [times[name] for name in rates if name != last]
    if (
        not others
        or min(usual / rates[last], times[last] / median_high(others)) < _SLOW_HOST_FACTOR
    ):
        return None
    fact = f"{last} moved {format_rate(rates[last])}, and the median host {format_rate(usual)}."
    step = f"Check the link, mount or endpoint of {last}, or run without that host."
    return Diagnosis("straggler", (fact,), f"All other hosts waited for {last}.", step, last)
