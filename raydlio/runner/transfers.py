"""A bulk transfer, such as a checkpoint's save or a model's load, as a case for the judge."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.analysis.case import Advice, Case, Depth
from raydlio.analysis.clients import MAX_OWN_SHARE
from raydlio.analysis.incidents import find_incidents
from raydlio.analysis.probing import MOST_IN_FLIGHT
from raydlio.analysis.warnings import cached_share
from raydlio.metrics.health import BUSY_SHARE
from raydlio.metrics.latency import Histogram
from raydlio.metrics.probe import Probe
from raydlio.metrics.reads import ReadCounters
from raydlio.metrics.transfers import RankTransfer
from raydlio.runner.recording import by_host

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


def transfer_case(
    group: RankGroup,
    parts: Sequence[RankTransfer],
    requests: Sequence[ReadCounters],
    depth: Depth,
    deeper: Callable[[int], Depth | None],
    probe: Probe | None,
) -> Case:
    """`parts` are of one operation, and `requests` has each rank's over all of them."""
    is_load = parts[0].operation == "load"
    of_host: dict[str, list[RankTransfer]] = defaultdict(list)
    sizes = [0] * len(requests)
    for part in parts:
        of_host[group.host_of(part.rank)].append(part)
        sizes[part.rank] += part.bytes
    ranks = sorted({part.rank for part in parts})
    hosts = by_host(group, [(r, sizes[r], requests[r].histogram) for r in ranks])
    cpus = {host.name: host.cpus for host in group.facts}
    return Case(
        operation="read" if is_load else "write",
        hosts=[replace(host, elapsed_s=_duration_s(of_host[host.host])) for host in hosts],
        ranks=len(ranks),
        depth=depth,
        elapsed_s=_duration_s(parts),
        opens=Histogram.merged(own.opens for own in requests),
        requests_are_alike=is_load,
        cached_share=cached_share((part.bytes, part.bytes_from_storage) for part in parts),
        shortage=_shortage(of_host, cpus),
        running_cores=sum(part.cpu_s for part in parts) / sum(part.own_s for part in parts),
        deeper=deeper,
        incidents=find_incidents(group.operations),
        cpu=group.operations.cpu,
        probe=probe,
    )


def deeper_by(
    own: Depth, advice: Callable[[int], Advice | None], most_bytes: int
) -> Callable[[int], Depth | None]:
    """For a job whose `advice` gives any depth. Its buffers stay within `most_bytes` a rank."""

    def deeper(factor: int) -> Depth | None:
        count = min(factor * own.in_flight, MOST_IN_FLIGHT, most_bytes // own.request_bytes)
        return Depth(count, own.request_bytes, advice(count)) if count > own.in_flight else None

    return deeper


def _duration_s(parts: Sequence[RankTransfer]) -> float:
    longest: dict[str, float] = defaultdict(float)
    for part in parts:
        longest[part.name] = max(longest[part.name], part.own_s)
    return sum(longest.values())


def _shortage(of_host: dict[str, list[RankTransfer]], cpus: dict[str, int]) -> str | None:
    parts = [part for own in of_host.values() for part in own]
    if (share := sum(p.client_s for p in parts) / sum(p.own_s for p in parts)) > MAX_OWN_SHARE:
        return f"{share:.0%} of the time went on making or checking the bytes."
    share, host = max(
        (sum(part.cpu_s for part in own) / (cpus[name] * _duration_s(own)), name)
        for name, own in of_host.items()
    )
    return f"The ranks used {share:.0%} of the CPUs of {host}." if share >= BUSY_SHARE else None
