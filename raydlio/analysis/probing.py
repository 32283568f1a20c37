"""Which depths the probe tries, and what its rates show.

A run holds its requests in flight constant, and at any one depth a slow storage and a saturated
one look alike. Only a rate that stops growing with the depth shows a ceiling.
"""

from __future__ import annotations

from collections.abc import Sequence

from raydlio.analysis.case import Case, Depth
from raydlio.analysis.clients import cpu_shortage
from raydlio.metrics.probe import Probe, ProbePoint

FACTOR = 4
MOST_IN_FLIGHT = 256
"""With more threads than this, a probe would measure Python."""
HELPFUL_GAIN = 1.5
"""For `FACTOR` times the requests in flight."""
MOSTLY_OPENING = 0.5
AMPLE = 1.2
"""Times the needed rate. With less, a short delay is never made up."""
_PROPORTIONAL = 0.75
_QUICK_REQUEST_S = 3.0
_LEVEL = 0.7  # Of the best rate.
_CPU_SHARE = 0.3  # A ceiling in the storage leaves a deep queue far below this.


def next_depth(case: Case, points: Sequence[ProbePoint], longest_s: float) -> Depth | None:
    """`points` are by depth. No depth is tried at which a request would outlast `longest_s`."""
    own, tried = case.depth, {point.reads_in_flight for point in points}
    if not points:
        return own
    deepest, needed = points[-1], case.needed_bytes_per_s
    shallower = own._replace(in_flight=max(1, own.in_flight // FACTOR), advice=None)
    deeper = case.deeper(FACTOR if deepest.reads_in_flight == own.in_flight else FACTOR**2)
    # On saturated storage, a deeper queue makes each request wait that much longer.
    request_s = FACTOR * (deepest.median_s or 0.0)
    if not deeper or deeper.in_flight < 2 * deepest.reads_in_flight or request_s > longest_s:
        deeper = None
    if len(points) == 1:
        if deeper and (request_s <= _QUICK_REQUEST_S or own.in_flight == 1):
            return deeper
        return None if shallower.in_flight in tried else shallower
    if _gains(case, points[-2], deepest):
        is_enough = needed is not None and deepest.bytes_per_s >= AMPLE * needed
        return None if is_enough and deepest.reads_in_flight > own.in_flight else deeper
    is_open = all(map(lacked_cpu, points)) and shallower.in_flight not in tried
    return shallower if is_open else None


def wants_lookups(case: Case, probe: Probe) -> bool:
    """A limit on operations and a limit on bytes look alike, until there are no bytes to move."""
    return levels_off(case, probe) or case.open_share >= MOSTLY_OPENING


def own_point(case: Case, probe: Probe) -> ProbePoint:
    return min(probe.points, key=lambda point: abs(point.reads_in_flight - case.depth.in_flight))


def levels_off(case: Case, probe: Probe) -> bool:
    return not _gains(case, probe.narrow, probe.wide)


def queues(probe: Probe) -> bool:
    """At a ceiling every request waits longer in a deeper queue. A tail leaves most as they are."""
    return (probe.wide.median_s or 0) >= HELPFUL_GAIN * (probe.narrow.median_s or 0)


def lacked_cpu(point: ProbePoint) -> str | None:
    return cpu_shortage(point.cpu, point.reads_in_flight, _CPU_SHARE)


def clients_ceiling(probe: Probe) -> str | None:
    """The evidence that the level is the clients': they lacked CPU at every depth that got it."""
    level = [p for p in probe.points if p.bytes_per_s >= _LEVEL * probe.best_bytes_per_s]
    return lacked_cpu(level[0]) if all(map(lacked_cpu, level)) else None


def sufficient(case: Case, probe: Probe) -> ProbePoint:
    """The shallowest point that gave all that is needed, or about all that there is."""
    wanted = min(0.85 * probe.best_bytes_per_s, AMPLE * (case.needed_bytes_per_s or float("inf")))
    return next(point for point in probe.points if point.bytes_per_s >= wanted)


def helpful_gain(times: float) -> float:
    """With less than this from so many times the requests in flight, a rate has levelled off."""
    return 1 + (HELPFUL_GAIN - 1) * min(1.0, (times - 1) / (FACTOR - 1))


def _gains(case: Case, narrow: ProbePoint, wide: ProbePoint) -> bool:
    times = wide.reads_in_flight / narrow.reads_in_flight
    gain = helpful_gain(times)
    if wide.reads_in_flight <= case.depth.in_flight:  # Then only growth in step promises more.
        gain = _PROPORTIONAL * times
    return wide.bytes_per_s >= gain * narrow.bytes_per_s
