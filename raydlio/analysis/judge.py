"""What held a run back. A kind adds only its own causes; `unknown` is said rather than a guess."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

from raydlio.analysis import probing
from raydlio.analysis.case import Case, HostRequests
from raydlio.analysis.clients import client_cpu, crowded, others_fact
from raydlio.analysis.storage_limits import (
    AT_THE_CEILING,
    has_few_outliers,
    storage_limit,
    undecided,
)
from raydlio.metrics.health import named
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import Diagnosis
from raydlio.results.incidents import FailedRequests, Outage
from raydlio.units import counted, format_seconds

INCOMPLETE = Diagnosis("unknown", (), "The run did not complete.")
SLOW_FACTOR = 1.5
"""Ranks that share one saturated storage see nearly equal latencies."""
HELD_UP_PERCENT = 70
"""The share of the idle time that slow hosts must have caused."""
_LEAST_S = 0.5  # Less is noise, and not worth adding requests to the storage's own logs.
_FEWEST_REQUESTS = 4
_EXPLAINED = 0.5  # Of the time lost.
_EXPLAINED_WITHOUT_BAR = 0.2  # Of the whole time.
_ALL_EXPLAINED = 0.85
_LOOK_IN_THE_LOGS = "Look for that time in the logs of the storage and of the network."


def judge(case: Case, own: Diagnosis | None = None) -> Diagnosis:
    """`own` is a cause on the clients that the kind has found, such as a slow barrier."""
    if failed := case.incidents.failed_requests:
        return of_failures(failed)
    if not (incident := _incident(case)):
        return _lasting_limit(case, own)
    found, share = incident
    if case.needed_bytes_per_s is None or share >= _ALL_EXPLAINED:
        return found
    limit = _lasting_limit(case, own)
    is_second = limit.bottleneck in ("storage_bandwidth", "client_cpu", "barrier")
    return together(found, limit) if is_second else found


def wants_probe(case: Case) -> bool:
    """Whether the run itself leaves open what held it back."""
    if case.incidents.failed_requests or _without_probe(case):
        return False
    if incident := _incident(case):
        return case.needed_bytes_per_s is not None and incident[1] < _ALL_EXPLAINED
    return (case.time_lost_s >= _LEAST_S or case.is_trial) and bool(case.histogram.total_s)


def incident_cause(case: Case) -> Diagnosis | None:
    """An outage or a slowdown that explains much of the time lost."""
    return incident[0] if (incident := _incident(case)) else None


def together(first: Diagnosis, second: Diagnosis) -> Diagnosis:
    """Each of the two would hold the run back by itself."""
    summary = second.summary
    if second.bottleneck == "client_cpu":
        summary = "The clients' CPUs fell short as well."
    return replace(
        first,
        summary=f"{first.summary} {summary}",
        evidence=tuple(dict.fromkeys((*first.evidence, *second.evidence))),
        next_step=f"{first.next_step} Also: {second.next_step}",
        also=tuple(dict.fromkeys((*first.also, second.bottleneck, *second.also))),
    )


def of_failures(failed: FailedRequests) -> Diagnosis:
    summary = f"The storage failed {counted(failed.count, 'request')}, so this run cannot pass."
    files = "`raydlio verify` lists the files that are missing or unreadable. "
    step = files * bool(failed.skipped_samples) + _LOOK_IN_THE_LOGS
    return Diagnosis("storage_errors", (f"{failed}",), summary, step)


def of_outages(outages: Sequence[Outage]) -> Diagnosis:
    longest = max(outages, key=lambda outage: outage.duration_s)
    if longest.clients_paused:
        step = f"Check {named(longest.hosts)} for swapping, a CPU quota or a paused machine."
        return Diagnosis("client_cpu", (), f"{longest}.", step)
    total = format_seconds(sum(outage.duration_s for outage in outages))
    facts = [f"{counted(len(outages), 'outage')} took {total} in all."] * (len(outages) > 1)
    return Diagnosis("storage_outage", tuple(facts), f"{longest}.", _LOOK_IN_THE_LOGS)


def _incident(case: Case) -> tuple[Diagnosis, float] | None:
    """One that explains much of the time lost, with its share of that time."""
    outages, slowdowns, _ = case.incidents
    lost_s = max(case.time_lost_s, 1e-9)
    enough = _EXPLAINED if case.needed_bytes_per_s else _EXPLAINED_WITHOUT_BAR
    # Single requests that hang again and again, while the others pass, are a tail.
    if case.depth.in_flight > 1 and sum(outage.requests == 1 for outage in outages) > 2:
        outages = tuple(outage for outage in outages if outage.requests != 1)
    if (share := sum(outage.duration_s for outage in outages) / lost_s) >= enough:
        return of_outages(outages), share
    needed = case.needed_bytes_per_s or float("inf")
    costs_s = [
        each.duration_s * (1 - each.bytes_per_s / min(needed, each.usual_bytes_per_s))
        for each in slowdowns
    ]
    if (share := sum(costs_s) / lost_s) >= enough and not (case.shortage and crowded(case.cpu)):
        worst = slowdowns[costs_s.index(max(costs_s))]
        step = f"{_LOOK_IN_THE_LOGS} A cache or a burst allowance may also have run out."
        return Diagnosis("storage_slowdown", (), f"{worst}.", step), share
    return None


def _lasting_limit(case: Case, own: Diagnosis | None) -> Diagnosis:
    if found := _without_probe(case):
        return own or found
    clients = own or (client_cpu(case.shortage, case.cpu) if case.shortage else None)
    storage, probe = storage_limit(case), case.probe
    if not (probe and storage.blames_storage):
        return _clients_first(case, clients, storage)
    storage = replace(storage, evidence=(*storage.evidence, *others_fact(case.cpu)))
    if not clients:
        return storage
    # The probe does none of the job's own work, so it shows what the storage alone would allow.
    allowed, needed = probing.own_point(case, probe).bytes_per_s, case.needed_bytes_per_s
    got_it = case.bytes_per_s >= AT_THE_CEILING * allowed
    if needed is None:
        return storage if got_it else _clients_first(case, clients, storage)
    if allowed >= 0.9 * needed:
        return _clients_first(case, clients, storage)
    return storage if got_it and not own else together(storage, clients)


def _clients_first(case: Case, clients: Diagnosis | None, storage: Diagnosis) -> Diagnosis:
    if not clients:
        return storage
    facts = storage.evidence if case.probe else ()
    found = replace(clients, evidence=tuple(dict.fromkeys((*clients.evidence, *facts))))
    if storage.bottleneck == found.bottleneck and storage.settings and case.shortage:
        return replace(found, next_step=storage.next_step, settings=storage.settings)
    return found


def _without_probe(case: Case) -> Diagnosis | None:
    if (cached := case.cached_share or 0) > MAX_CACHED_SHARE and case.needed_bytes_per_s is None:
        summary = (
            f"The clients' memory served {cached:.0%} of the bytes, so the storage is untested."
        )
        return Diagnosis("unknown", (), summary, "Keep the files on a real device.")
    if case.needed_bytes_per_s is None and case.elapsed_s < _LEAST_S:
        reason = f"that took only {format_seconds(case.elapsed_s)}, too little to show a limit"
        return undecided(case, (), reason, "Give it more to move: more data, or more ranks.")
    return _straggler(case)


def _straggler(case: Case) -> Diagnosis | None:
    """Hosts whose requests were slower, and not just because they were larger or fewer."""
    known = [
        host
        for host in case.hosts
        if host.bytes and (host.elapsed_s or host.histogram.counts.sum() >= _FEWEST_REQUESTS)
    ]
    if len(known) < 2:
        return None
    usual = median_low(map(_seconds_a_byte, known))
    goes_in_step = known[0].held_up_percent is not None
    factor = SLOW_FACTOR if goes_in_step else 2.0
    late_s = SLOW_FACTOR * median_low(host.elapsed_s or 0.0 for host in known)
    slow = [
        h for h in known if _seconds_a_byte(h) > factor * usual and (h.elapsed_s or 0) >= late_s
    ]
    if case.requests_are_alike:  # A tail may fall on one host by chance, but leaves its median.
        usual_s = median_low(host.histogram.median_s() for host in known)
        slow = [
            host
            for host in slow
            if host.histogram.median_s() > SLOW_FACTOR * usual_s
            or not has_few_outliers(host.histogram)
        ]
    share = sum(host.held_up_percent or 0 for host in slow)
    if not slow or (goes_in_step and share < HELD_UP_PERCENT):
        return None
    worst = max(slow, key=lambda host: host.held_up_percent or _seconds_a_byte(host))
    name, others = worst.host, len(slow) - 1
    who = f"{name} and {counted(others, 'other host')}" if others else name
    facts = [
        f"A typical {case.operation} took {format_seconds(worst.histogram.typical_s() or 0)} on "
        f"{name}, {_seconds_a_byte(worst) / usual:,.1f} times as long as on the median host."
    ]
    facts += [f"{share:.0f}% of the idle time was spent waiting for {who}."] * goes_in_step
    step = f"Check the link, mount or endpoint of {name}, or run without that host."
    if (busy := crowded([each for each in case.cpu if each.host == name])) and case.shortage:
        facts += [case.shortage, *others_fact([busy])]
        step = f"Stop the other programs on {name}, or run without that host."
    summary = f"Slow {case.requests} on {who} held the run back."
    return Diagnosis("straggler", tuple(facts), summary, step, name)


def _seconds_a_byte(host: HostRequests) -> float:
    return (host.histogram.typical_s() or 0.0) * int(host.histogram.counts.sum()) / host.bytes
