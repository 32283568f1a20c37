"""The ranks waited for the storage: for its bandwidth, its metadata, its latency or its tail?"""

from __future__ import annotations

from dataclasses import replace

from raydlio.analysis import probing
from raydlio.analysis.case import Advice, Case, Tail
from raydlio.analysis.clients import client_cpu, cpu_remedy, cpu_shortage, crowded, others_fact
from raydlio.metrics.latency import Histogram
from raydlio.metrics.probe import Probe
from raydlio.results.base import Diagnosis
from raydlio.units import KIB, counted, format_rate, format_seconds, three_digits

TIMES_THE_MEDIAN = 5
"""A request that takes longer is an outlier."""
OUTLIERS_SHARE = 0.25  # Of the requests, at most.
_TAIL_SHARE = 0.4  # Of the requests' time.
_BY_CHANCE = 50  # More outliers than this do not fall on one rank by chance.
_FROM_MEMORY_S = 100e-6
_NEAR = 0.6  # A run that got less of the probe's rate was held back by something else.
AT_THE_CEILING = 0.8
_WORKING_CORES = 0.1  # A rank that computes less can hardly have lacked CPU for it.
_COLD_FACTOR = 2
_SMALL_REQUEST_BYTES = 256 * KIB  # Up to here a request's time is hardly that of its bytes.
_REREAD = "The probe read some files more than once, so a cache in the storage may have served it."

Facts = tuple[str, ...]


def storage_limit(case: Case) -> Diagnosis:
    """It is `client_cpu` where the probe itself ran out of CPU."""
    probe, facts, tail = case.probe, _facts(case), case.tail or _tail(case)
    if not probe:
        if _every_open_was_slow(case):
            return _slow_opens(case, facts)
        if case.tail:
            return _outliers(case, case.tail, facts)
        reason = "no probe told whether for its latency or its bandwidth"
        return undecided(case, facts, reason, "Run for longer, and without --no-probe.")
    needed, best = case.needed_bytes_per_s, probe.best_bytes_per_s
    own, got = probing.own_point(case, probe), case.bytes_per_s + case.other_bytes_per_s
    # Where read-ahead serves the usual request, the slow ones are just those that it missed.
    has_tail = bool(tail) and case.histogram.median_s() >= _FROM_MEMORY_S
    is_level = probing.levels_off(case, probe) and (probing.queues(probe) or not has_tail)
    is_short = best < probing.AMPLE * needed if needed else got >= _NEAR * best
    # A tail also keeps a run well below a ceiling that would have been high enough.
    is_tail = bool(tail) and got < AT_THE_CEILING * best and (not needed or best >= 0.9 * needed)
    if is_level and is_short and not is_tail:
        if shortage := probing.clients_ceiling(probe):
            return _with_facts(client_cpu(shortage, case.cpu), facts)
        return _ceiling(case, probe, facts)
    if _every_open_was_slow(case) or _opens_are_slow(case, probe):
        return _slow_opens(case, facts)
    if tail:
        return _outliers(case, tail, facts)
    if cold := _cold_reads(case, probe, facts):
        return cold
    was_slow_too = (
        own.bytes_per_s < probing.AMPLE * needed if needed else got >= _NEAR * own.bytes_per_s
    )
    fills_its_depth = case.mean_in_flight >= case.depth.in_flight / 2
    gains = best >= probing.HELPFUL_GAIN * own.bytes_per_s or not is_level
    if not was_slow_too and crowded(case.cpu) and (needed or fills_its_depth):
        if case.running_cores < _WORKING_CORES:
            if gains and not needed and _took_as_long(case, probe):
                return _latency(case, probe, facts)
            reason = "the probe was faster, on clients that other programs kept busy"
            return undecided(case, (*facts, *others_fact(case.cpu)), reason, cpu_remedy(case.cpu))
        fact = "The probe does less work for each byte than the job, and was faster."
        return _with_facts(client_cpu(fact, case.cpu), facts)
    if (was_slow_too and (gains or needed)) or (
        (gains or not (needed or fills_its_depth)) and _took_as_long(case, probe)
    ):
        return _latency(case, probe, facts)
    summary = f"The ranks waited for {case.requests}, yet just afterwards the storage was faster."
    step = "Look for other users of the storage, and for dips in the charts of `raydlio report`."
    return Diagnosis("unknown", facts, summary, step)


def undecided(case: Case, facts: Facts, reason: str, step: str) -> Diagnosis:
    summary = f"The ranks waited for the storage while {case.doing}, but {reason}."
    return Diagnosis("unknown", facts, summary, step)


def _facts(case: Case) -> Facts:
    verb = "read" if case.operation == "read" else "wrote"
    demand = f"The run {verb} {format_rate(case.bytes_per_s)} while it waited."
    if needed := case.needed_bytes_per_s:
        demand = f"The run {verb} {format_rate(case.bytes_per_s)}, and needs {format_rate(needed)}."
    if not (probe := case.probe):
        return (demand,)
    first, *others = probe.points
    rates = "".join(f", {format_rate(p.bytes_per_s)} with {p.reads_in_flight}" for p in others)
    depths = (
        f"Afterwards, {case.doing} at full speed gave {format_rate(first.bytes_per_s)} with "
        f"{first.reads_in_flight} in flight on each rank{rates}."
    )
    return (demand, depths, *[_REREAD] * any(point.reread for point in probe.points))


def _with_facts(found: Diagnosis, facts: Facts) -> Diagnosis:
    return replace(found, evidence=(*found.evidence, *facts))


def _advised(
    bottleneck: str, facts: Facts, summary: str, step: str, advice: Advice | None
) -> Diagnosis:
    return Diagnosis(
        bottleneck, facts, summary, step, settings=dict(advice.settings) if advice else {}
    )


def _deeper(case: Case, probe: Probe | None) -> Advice | None:
    """Only a depth at which the probe was clearly faster is advised."""
    if not probe:
        return None
    own = probing.own_point(case, probe)
    if case.requests_are_alike and (own.median_s or 0) < _NEAR * case.histogram.median_s():
        return None  # The probe met a warmer storage than the run, so its gain may not carry over.
    better = [p for p in probe.points if p.reads_in_flight > own.reads_in_flight]
    enough = probing.sufficient(case, probe)
    for point in (p for p in better if p.reads_in_flight >= enough.reads_in_flight):
        if point.bytes_per_s >= 1.2 * own.bytes_per_s:
            depths = filter(None, (case.deeper(probing.FACTOR**n) for n in (1, 2)))
            return next((d.advice for d in depths if d.in_flight == point.reads_in_flight), None)
    return None


def _ceiling(case: Case, probe: Probe, facts: Facts) -> Diagnosis:
    """More requests in flight brought no more, and too little."""
    best, lookups = probe.best_bytes_per_s, probe.lookups
    files_per_s = max(point.files_per_s or 0 for point in probe.points)
    got = max(probing.own_point(case, probe).bytes_per_s, case.bytes_per_s)
    is_shallow = got * probing.HELPFUL_GAIN <= best
    if is_shallow and (case.needed_bytes_per_s or 0) * 0.9 <= best:
        opens = _opens_are_slow(case, probe)
        return _slow_opens(case, facts) if opens else _latency(case, probe, facts)
    feeds, advice = case.lighter(best)
    if is_shallow and (deeper := _deeper(case, probe)):
        feeds, advice = f"Only more requests in flight reach even that: add {deeper.flags}.", deeper
    if lookups and files_per_s:
        fact = (
            f"It served {three_digits(files_per_s)} files a second, and "
            f"{three_digits(lookups.files_per_s)} with no data to move."
        )
        if lookups.files_per_s < probing.HELPFUL_GAIN * files_per_s:
            summary = (
                f"The storage serves no more than about {three_digits(lookups.files_per_s)} "
                "files a second, however few bytes each has."
            )
            step = f"{feeds} For more, use larger files, or add metadata capacity.".strip()
            return _advised("storage_metadata", (*facts, fact), summary, step, advice)
    if _opens_are_slow(case, probe):
        return _slow_opens(case, facts)
    summary = (
        f"The storage, or the network to it, gives no more than about {format_rate(best)} of "
        f"{case.requests}, however many are in flight."
    )
    step = f"{feeds} For more, add bandwidth, or hosts if their own links are full.".strip()
    found = _advised("storage_bandwidth", facts, summary, step, advice)
    return replace(found, also=("storage_latency",) * is_shallow)


def _opens_are_slow(case: Case, probe: Probe) -> bool:
    """Also with no data to move. Behind a saturated link, opens merely queue with the rest."""
    own, lookups = probing.own_point(case, probe), probe.lookups
    if not (lookups and own.files_per_s and case.open_share >= probing.MOSTLY_OPENING):
        return False
    file_s = case.ranks * own.reads_in_flight / own.files_per_s
    return lookups.mean_s >= 0.3 * file_s


def _every_open_was_slow(case: Case) -> bool:
    """A storage that freezes stops opens too, but leaves the usual one quick."""
    opens = case.opens.latency()
    is_usual = not opens or opens.p50_s >= opens.mean_s / 2
    return case.open_share >= probing.MOSTLY_OPENING and is_usual


def _slow_opens(case: Case, facts: Facts) -> Diagnosis:
    fact = f"Looking files up and opening them took {case.open_share:.0%} of the waiting."
    summary = "The ranks waited for files to be looked up and opened, not for their data."
    step = "Check the storage's metadata service and its load, or use larger files."
    if advice := _deeper(case, case.probe):
        step = f"Open more files at once, with {advice.flags}. Or use larger files."
    return _advised("storage_metadata", (fact, *facts), summary, step, advice)


def _tail(case: Case) -> Tail | None:
    if not (case.requests_are_alike and (latency := case.histogram.latency())):
        return None
    from_s = TIMES_THE_MEDIAN * latency.p50_s
    count, slow_s = case.histogram.beyond(from_s)
    if (
        not 0 < count <= OUTLIERS_SHARE * latency.reads
        or slow_s < _TAIL_SHARE * case.histogram.total_s
    ):
        return None
    # Unless they took a good part of the time lost, they are only the larger or unlucky ones.
    if latency.max_s < 0.02 * min(case.time_lost_s, 5.0) or (case.shortage and crowded(case.cpu)):
        return None
    fact = (
        f"{counted(count, case.operation)} of {latency.reads:,} took over "
        f"{format_seconds(from_s)}, and up to {format_seconds(latency.max_s)}."
    )
    return Tail(fact, "Look for requests that slow in the storage's own logs.")


def has_few_outliers(histogram: Histogram) -> bool:
    """They may have fallen on this rank or host by chance, so only its median tells of it."""
    count, _ = histogram.beyond(TIMES_THE_MEDIAN * histogram.median_s())
    return 0 < count < _BY_CHANCE


def _outliers(case: Case, tail: Tail, facts: Facts) -> Diagnosis:
    summary = f"Most {case.requests} are fast enough, but a few slow outliers hold the run back."
    step, advice = tail.next_step, tail.advice
    has_work_queued = case.mean_in_flight >= 0.75 * case.depth.in_flight
    if not advice and has_work_queued and (advice := _deeper(case, case.probe)):
        step = f"Let others go on meanwhile, with {advice.flags}. {step}"
    return _advised("storage_latency", (tail.fact, *facts), summary, step, advice)


def _took_as_long(case: Case, probe: Probe) -> bool:
    """Whether the run's requests were no slower than the probe's, and it waited for them."""
    latency, own = case.histogram.latency(), probing.own_point(case, probe)
    waited = case.mean_in_flight >= 0.5 or not case.needed_bytes_per_s
    return bool(latency and waited and latency.p50_s < _COLD_FACTOR * (own.median_s or 0))


def _cold_reads(case: Case, probe: Probe, facts: Facts) -> Diagnosis | None:
    """Small files were slow all through the run, and quick when the probe read them again."""
    latency, again_s = case.histogram.latency(), probing.own_point(case, probe).median_s
    if not (latency and again_s and case.operation == "read") or case.shortage:
        return None
    is_small = case.bytes_per_s * case.elapsed_s / latency.reads <= _SMALL_REQUEST_BYTES
    waited = case.histogram.total_s >= 0.5 * case.ranks * case.time_lost_s
    if not (is_small and waited and latency.p50_s >= _COLD_FACTOR * again_s):
        return None
    fact = (
        f"A read took {format_seconds(latency.p50_s)} in the run, and {format_seconds(again_s)} "
        "when the probe read the files again."
    )
    summary = "The storage answers slowly for a file's first read, as when its metadata is cold."
    # A probe that was so much quicker may well have lacked CPU, which says nothing of the run.
    return _slow_answers(case, probe, (fact, *facts), summary)


def _latency(case: Case, probe: Probe, facts: Facts) -> Diagnosis:
    own = probing.own_point(case, probe)
    if shortage := cpu_shortage(own.cpu, own.reads_in_flight):
        found = _with_facts(client_cpu(shortage, case.cpu), facts)
        if (advice := _deeper(case, probe)) and not crowded(case.cpu):
            step = f"Use more of the cores, with {advice.flags}."
            return replace(found, next_step=step, settings=dict(advice.settings))
        return found
    summary = (
        f"The storage has bandwidth to spare, but answers too slowly for so few {case.requests} "
        "at once."
    )
    return _slow_answers(case, probe, facts, summary)


def _slow_answers(case: Case, probe: Probe, facts: Facts, summary: str) -> Diagnosis:
    step = "Use storage that answers sooner, or larger files and requests."
    if advice := _deeper(case, probe):
        step = f"Keep more {case.requests} in flight, with {advice.flags}."
    return _advised("storage_latency", facts, summary, step, advice)
