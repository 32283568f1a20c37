"""What the hosts add: the rate of each alone, of 1, 2, 4 and more together, and which are slow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median_high

from raydlio.kinds.io.measured import Measured, Ranks
from raydlio.kinds.io.result import IoTest, SlowHost

_MOST_ALONE = 8
_SLOW_ALONE = 0.8  # Of the median host's rate.
_SLOW_TOGETHER = 0.5  # A saturated storage may also be unfair.
_FEWEST_OPERATIONS = 20  # Of a host.
_LEAST_S = 0.5  # Of a test.
_LEVEL = 0.9
_LAST_STEP = 1.5  # The least by which the curve's last step multiplies the hosts.


def peers(sites: Sequence[Sequence[int]], host_of: Callable[[int], str]) -> dict[int, int]:
    """Whose files each rank reads: those of a rank on the next host that sees the same storage."""
    found: dict[int, int] = {}
    for site in sites:
        by_host: dict[str, list[int]] = {}
        for rank in sorted(site):
            by_host.setdefault(host_of(rank), []).append(rank)
        hosts = list(by_host.values())
        for own, others in zip(hosts, [*hosts[1:], hosts[0]], strict=True):
            found |= {rank: others[place % len(others)] for place, rank in enumerate(own)}
    return found


def with_curve(
    test: IoTest, measured: Measured, ranks: Ranks, rate_of: Callable[[Sequence[str]], float]
) -> IoTest:
    """`rate_of` runs the test briefly on some hosts.

    Beside the others, a host may get only its share of a saturated storage. So each is tried alone,
    or of many hosts the slowest few and the median one.
    """
    together = {each.host: each.operations_per_s for each in test.hosts}
    by_rate = sorted(together, key=together.__getitem__)
    tried = by_rate
    if len(by_rate) > _MOST_ALONE:
        tried = [*_slow(together, ranks, _SLOW_ALONE)][: _MOST_ALONE - 1]
        tried += by_rate[len(by_rate) // 2 :][: len(tried) + 1]
    alone = {host: max(together[host], rate_of([host])) for host in tried}
    for host in _slow(alone, ranks, _SLOW_ALONE):  # One brief trial may have been unlucky.
        alone[host] = max(alone[host], rate_of([host]))
    hosts = tuple(replace(h, alone_operations_per_s=alone.get(h.host)) for h in test.hosts)
    slow = _slow(alone, ranks, _SLOW_ALONE)
    order, points = (
        sorted(ranks, key=slow.__contains__),
        [measured.point(1, median_high(alone.values()))],
    )
    while (count := 2 * points[-1].count) * _LAST_STEP <= len(order):
        points.append(measured.point(count, rate_of(order[:count])))
    points.append(measured.point(len(order)))
    best = max(point.operations_per_s for point in points)
    enough = next(point.count for point in points if point.operations_per_s >= _LEVEL * best)
    grows = enough == len(order)
    return replace(
        test,
        hosts=hosts,
        by_hosts=tuple(points),
        enough_hosts=None if grows else enough,
        limit="hosts" if grows and test.limit in ("storage", "unknown") else test.limit,
    )


def slow_hosts(tests: Sequence[IoTest], ranks: Ranks) -> tuple[SlowHost, ...]:
    """Each once, by what it did alone if that shows it."""
    found: dict[str, SlowHost] = {}
    everything = (each for test in tests for each in _slow_in(test, ranks))
    for each in sorted(everything, key=lambda each: (not each.alone, each.share)):
        found.setdefault(each.host, each)
    return tuple(found.values())


def _slow_in(test: IoTest, ranks: Ranks) -> Iterator[SlowHost]:
    for part in test.parts:
        yield from _slow_in(part, ranks) if part.name != "list" else ()
    alone = {h.host: h.alone_operations_per_s for h in test.hosts if h.alone_operations_per_s}
    for host, share in _slow(alone, ranks, _SLOW_ALONE).items():
        yield SlowHost(host=host, test=test.name, share=share, alone=True)
    least = max(_FEWEST_OPERATIONS * len(ranks), _LEAST_S * test.operations_per_s)
    if test.operations >= least and test.limit != "clients":
        together = {each.host: each.operations_per_s for each in test.hosts}
        for host, share in _slow(together, ranks, _SLOW_TOGETHER).items():
            if host not in alone:
                yield SlowHost(host=host, test=test.name, share=share, alone=False)


def _slow(rates: Mapping[str, float], ranks: Ranks, below: float) -> dict[str, float]:
    """The slowest first. A host that has fewer ranks must be behind for each rank too."""
    if not rates or not (usual := median_high(rates.values())):
        return {}
    usual_a_rank = median_high(rate / len(ranks[host]) for host, rate in rates.items())
    return {
        host: rates[host] / usual
        for host in sorted(rates, key=rates.__getitem__)
        if rates[host] < below * min(usual, usual_a_rank * len(ranks[host]))
    }
