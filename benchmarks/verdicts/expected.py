"""The right answer to each scenario. It follows from what is planted, and from no run."""

from dataclasses import dataclass

from benchmarks.verdicts import loads, planting
from benchmarks.verdicts.scenarios import DAMAGE
from tests.support.delays import Spell

HEALTHY_MOST = 2
"""Where a search of healthy storage is told to stop."""
READY_WITHIN_S = 2.0

_NAMES = {
    "cap": "storage_bandwidth",
    "latency": "storage_latency",
    "tail": "storage_latency",
    "metadata": "storage_metadata",
    "slow_host": "straggler",
    "outage": "storage_outage",
    "slowdown": "storage_slowdown",
    "errors": "storage_errors",
}
_LIMITS = frozenset({"storage_bandwidth", "storage_latency", "storage_metadata"})


@dataclass(frozen=True, kw_only=True)
class Expected:
    passes: bool | None = None
    """None where either is right."""
    names: frozenset[str] = frozenset()
    """Any one of them is the planted cause."""
    also_true: frozenset[str] = frozenset()
    """These may be named beside it or before it, but not in its place."""
    host: str | None = None
    outage: Spell | None = None
    slowdown: Spell | None = None
    within_s: float = 1.0
    """How far an outage's time and length may be off."""
    may_fail: bool = False
    """Whether an error is a right way to name the cause."""
    names_file: bool = False
    """Whether only an error that names a damaged file is."""
    counts_failures: bool = False
    answer: int | None = None
    """Of a search."""

    def __str__(self):
        parts = [
            {True: "a pass", False: "no pass", None: ""}[self.passes],
            " or ".join([*sorted(self.names), *["an error"] * self.may_fail]),
            self.host and f"on {self.host}",
            self.outage and f"an outage of {self.outage.for_s:g} s",
            self.slowdown and "a slowdown",
            self.names_file and "an error that names a damaged file",
            self.counts_failures and "failed requests counted",
            self.answer is not None and f"the answer {self.answer}",
        ]
        return ", ".join(filter(None, parts)) or "no accusation"


def expected(scenario):
    fault, behaviour = scenario.fault, planting.planted(scenario)
    if fault in DAMAGE:
        return Expected(passes=False, names_file=True)
    also_true = {"client_cpu"} if scenario.busy else set()
    if fault == "healthy":
        return Expected(
            # Busy clients may fall short by themselves.
            passes=None if scenario.busy else True,
            # With no bar, the job runs into some limit, and to name it is no accusation.
            also_true=frozenset(also_true if scenario.has_bar else also_true | _LIMITS),
            answer=_answer(scenario),
        )
    names = {_NAMES[fault]}
    if scenario.storage == "s3" and fault == "metadata":
        names.add("storage_latency")  # An object has no open: its look-up is part of each request.
    if scenario.storage == "s3" and fault == "errors":
        names.add("storage_outage")  # To a client that tries again, no data moved.
    if fault == "slowdown" or (fault in ("outage", "errors") and behaviour.bytes_per_s):
        also_true.add("storage_bandwidth")  # A cap holds for part of the run.
    return Expected(
        passes=_passes(scenario),
        names=frozenset(names),
        also_true=frozenset(also_true),
        host=loads.HOSTS[1] if fault == "slow_host" else None,
        outage=behaviour.outage,
        slowdown=behaviour.slowdown,
        # A stop shows only between requests, and a checkpoint's take most of a second.
        within_s=1.5 if scenario.busy or scenario.kind == "checkpoint" else 1.0,
        # A suite stops a run that outlasts its time.
        may_fail=(fault == "errors" and not scenario.continues)
        or (fault, scenario.mode) == ("outage", "suite"),
        counts_failures=scenario.continues and scenario.storage == "fuse",
        answer=_answer(scenario),
    )


def _passes(scenario):
    """Every fault leaves training under 65% busy, and makes reading a KV cache slower than
    recomputing it. Checkpoints and model loads have no bar, and only errors must fail them."""
    if scenario.mode == "search":
        return None
    is_failed = (scenario.fault, scenario.storage) == ("errors", "fuse")
    return False if scenario.has_bar or is_failed else None


def _answer(scenario):
    if scenario.mode != "search" or scenario.kind == "kvcache":
        return None
    if scenario.fault == "healthy":
        return HEALTHY_MOST
    if scenario.fault != "cap":
        return 0
    if scenario.kind == "training":
        return int(planting.SEARCH_ACCELERATORS[scenario.strength])
    return int(READY_WITHIN_S / planting.SEARCH_REPLICA_S[scenario.strength])
