"""The storage's behaviour in a scenario. Each tuple has a value for each strength."""

from dataclasses import replace

from benchmarks.verdicts import loads
from tests.support.damage import LOST_WRITES, WRONG_BYTES, Damage
from tests.support.delays import Behaviour, Spell

_HEALTHY_LATENCY_S = 0.01
_SHORTFALL = {
    "training": (2, 3, 5),
    "kvcache": (1.8, 2.3, 3),
    "checkpoint": (1.5, 2, 3),
    "model-load": (1.3, 1.6, 2.1),
}
_LATENCY_S = {
    "training": (0.16, 0.24, 0.4),
    "kvcache": (0.2, 0.28, 0.4),
    "checkpoint": (0.07, 0.1, 0.15),
    "model-load": (0.04, 0.06, 0.09),
}
_METADATA_S = {
    "training": (0.08, 0.09, 0.11),
    "kvcache": (0.05, 0.06, 0.07),
    "checkpoint": (0.08, 0.11, 0.15),
    "model-load": (0.25, 0.35, 0.5),
}
"""On a mount, a file costs at least a look-up and an open, and a folder's look-ups take turns."""
_S3_METADATA_S = {
    "training": (0.16, 0.2, 0.3),
    "kvcache": (0.1, 0.13, 0.16),
    "checkpoint": (0.08, 0.11, 0.15),
    "model-load": (0.04, 0.06, 0.09),
}
_TAIL_EVERY = {"training": 17, "kvcache": 7, "checkpoint": 7, "model-load": 13}
_TAIL_S = {True: (0.7, 0.9, 1.2), False: (0.25, 0.35, 0.5)}
"""By whether there is a bar. Training reads 160 to 320 ms ahead, and an outage takes 2 s."""
_SLOW_HOST_FACTOR = (3, 3.5, 4)
_OUTAGE_S = (3, 4, 5)
_SLOWDOWN_FACTOR = (3, 3.5, 4)
_SLOWDOWN_S = 4.5
_ERRORS_S = {"fuse": (0.7, 1.2, 2), "s3": (3, 4, 5)}
"""An S3 client tries again, and would hide a short spell."""
_DAMAGED_SHARE = (0.3, 0.8, 1.0)
SEARCH_ACCELERATORS = (2.2, 1.4, 0.5)
"""How many the cap feeds. One more than the whole number is at most 74% busy."""
SEARCH_REPLICA_S = (1.25, 1.45, 3.0)
"""The time that the cap allows for each replica."""


def healthy(scenario):
    """For a kind with a bar, far more than it needs. For the others, a steady limit."""
    kind, rate = scenario.kind, loads.BYTES_PER_S[scenario.kind]
    if not scenario.has_bar:
        return Behaviour(bytes_per_s=rate * (3 if scenario.mode == "search" else 1))
    if scenario.fault == "healthy" and scenario.strength == 1:
        room = 3 if kind == "training" else 8
        return Behaviour(latency_s=_HEALTHY_LATENCY_S, bytes_per_s=room * rate)
    is_further = scenario.fault == "healthy" and scenario.strength == 2
    return Behaviour(latency_s=_HEALTHY_LATENCY_S * (2 if is_further else 1))


def planted(scenario, slow_host_pid=1):
    """Where time goes on waiting, there is no cap, so that bandwidth is never a second cause."""
    kind, level, usual = scenario.kind, scenario.strength, healthy(scenario)
    rate, uncapped = loads.BYTES_PER_S[kind], Behaviour(latency_s=_HEALTHY_LATENCY_S)
    match scenario.fault:
        case "cap":
            return Behaviour(bytes_per_s=_cap(scenario), latency_s=usual.latency_s / 5)
        case "latency":
            return Behaviour(latency_s=_LATENCY_S[kind][level])
        case "tail":
            tail_s = _TAIL_S[scenario.has_bar][level]
            return replace(uncapped, tail_every=_TAIL_EVERY[kind], tail_s=tail_s)
        case "metadata":
            times = _S3_METADATA_S if scenario.storage == "s3" else _METADATA_S
            return Behaviour(metadata_s=times[kind][level])
        case "slow_host":
            share = rate / len(loads.HOSTS) / _SLOW_HOST_FACTOR[level]
            link = share if scenario.has_bar else 2.5 * share
            return replace(uncapped, slow_host_pid=slow_host_pid, slow_host_bytes_per_s=link)
        case "outage":
            return replace(usual, outage=Spell(_start_s(scenario), _OUTAGE_S[level]))
        case "slowdown":
            spell, slower = Spell(scenario.at_s, _SLOWDOWN_S), rate / _SLOWDOWN_FACTOR[level]
            return replace(usual, slowdown=spell, slowdown_bytes_per_s=slower)
        case "errors":
            return replace(usual, errors=Spell(scenario.at_s, _ERRORS_S[scenario.storage][level]))
        case "lost_writes" | "wrong_bytes":
            sorts = LOST_WRITES if scenario.fault == "lost_writes" else WRONG_BYTES
            return replace(usual, damage=Damage(sorts[scenario.variant], _DAMAGED_SHARE[level]))
    return usual


def better_side(scenario):
    """Of a comparison. It is nowhere slower than the other, so it has a cap only if that has."""
    if scenario.against_mild:
        return planted(replace(scenario, strength=0))
    worse = planted(scenario)
    if scenario.has_bar or worse.bytes_per_s:
        return healthy(scenario)
    return Behaviour(latency_s=min(worse.latency_s, _HEALTHY_LATENCY_S))


def slowness(scenario):
    """About how many times as long as it should a step of training takes."""
    behaviour, allowed_s = planted(scenario), loads.READERS * loads.STEP_S
    rate = loads.BYTES_PER_S["training"]
    look_ups = 4 if scenario.storage == "fuse" else 1
    return max(
        2.5 if behaviour.tail_every else 1,
        (behaviour.latency_s + look_ups * behaviour.metadata_s) / allowed_s,
        rate / (behaviour.bytes_per_s or rate),
        loads.ACCELERATOR_BYTES_PER_S / (behaviour.slow_host_bytes_per_s or rate),
    )


def described(behaviour):
    usual = vars(Behaviour())
    return ", ".join(
        f"{name}={round(value):,}" if name.endswith("bytes_per_s") else f"{name}={value}"
        for name, value in vars(behaviour).items()
        if value != usual[name] and name != "slow_host_pid"
    )


def _cap(scenario):
    kind, level = scenario.kind, scenario.strength
    if scenario.mode != "search":
        return loads.BYTES_PER_S[kind] / _SHORTFALL[kind][level]
    if kind == "training":
        return SEARCH_ACCELERATORS[level] * loads.ACCELERATOR_BYTES_PER_S
    return loads.MODEL_BYTES / SEARCH_REPLICA_S[level]


def _start_s(scenario):
    """A suite's runs are shorter."""
    return round(scenario.at_s / 2, 2) if scenario.mode == "suite" else scenario.at_s
