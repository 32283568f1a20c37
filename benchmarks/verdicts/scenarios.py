"""The scenarios that a seed draws. A number means the same scenario whatever the count."""

import itertools
import random
from dataclasses import dataclass

KINDS = ("training", "checkpoint", "model-load", "kvcache")
MODES = ("alone", "search", "suite", "compared")
STORAGES = ("fuse", "s3")
STEADY = ("cap", "latency", "tail", "metadata", "slow_host")
TIMED = ("outage", "slowdown", "errors")
DAMAGE = ("lost_writes", "wrong_bytes")
FAULTS = ("healthy", *STEADY, *TIMED, *DAMAGE)
STRENGTHS = 3

_SEARCHED = {
    "training": ("healthy", "healthy", "cap", "cap", "cap", "latency", "metadata", "wrong_bytes"),
    "model-load": ("healthy", "cap", "cap", "wrong_bytes"),
    "kvcache": ("healthy", "lost_writes", "lost_writes", "wrong_bytes"),
}
_S3_SHARE = 0.4
_BUSY_SHARE = 0.15


@dataclass(frozen=True, kw_only=True)
class Scenario:
    number: int = 0
    kind: str
    mode: str = "alone"
    fault: str
    strength: int = 1
    """From 0, the mildest. Even that is beyond doubt."""
    storage: str = "fuse"
    busy: bool = False
    """Whether other programs fill the clients' CPUs."""
    variant: int = 0
    """0 or 1: which sort of damage, and whether training goes on after errors."""
    at_s: float = 2.0
    """When a timed fault begins, after the timing has."""
    against_mild: bool = False
    """In a comparison: the better side has the same fault at its mildest, and is not healthy."""

    @property
    def has_bar(self):
        return self.kind in ("training", "kvcache")

    @property
    def continues(self):
        is_plain_training = (self.kind, self.mode) == ("training", "alone")
        return self.fault == "errors" and is_plain_training and self.variant == 1

    def __str__(self):
        mode = f"{self.mode} with a milder one" if self.against_mild else self.mode
        clients = "busy clients" if self.busy else "idle clients"
        fault = f"{self.fault} {self.strength + 1}/{STRENGTHS}"
        return ", ".join([self.kind, mode, self.storage, clients, fault])


def drawn(seed, count):
    """Dealt from shuffled decks of 200, so that each deck has every kind with every fault."""
    draw = random.Random(seed)
    cards = itertools.chain.from_iterable(_deck(draw) for _ in itertools.count())
    return [_scenario(number, *next(cards), draw) for number in range(1, count + 1)]


def _deck(draw):
    cards = []
    for kind in KINDS:
        alone = itertools.product(("healthy", *FAULTS), range(STRENGTHS))
        cards += [(kind, "alone", fault, strength) for fault, strength in alone]
        last = "lost_writes" if kind == "kvcache" else draw.choice(("outage", "slowdown"))
        others = {
            "compared": (*["healthy"] * 3, "cap", *draw.sample(STEADY[1:], 2), last),
            "search": _SEARCHED.get(kind, ()),
            "suite": ("healthy", "outage", draw.choice(("cap", "latency", "wrong_bytes"))),
        }
        for mode, faults in others.items():
            cards += [(kind, mode, fault, draw.randrange(STRENGTHS)) for fault in faults]
    draw.shuffle(cards)
    return cards


def _scenario(number, kind, mode, fault, strength, draw):
    against_mild = draw.random() < 0.5 and mode == "compared" and fault in ("cap", "latency")
    # On busy clients, nobody can say what a search should find, or that two runs should agree.
    may_be_busy = mode == "alone" or (mode != "search" and fault != "healthy")
    return Scenario(
        number=number,
        kind=kind,
        mode=mode,
        fault=fault,
        strength=STRENGTHS - 1 if against_mild else strength,
        storage="s3" if draw.random() < _S3_SHARE else "fuse",
        busy=draw.random() < _BUSY_SHARE and may_be_busy,
        variant=draw.randrange(2),
        at_s=round(draw.uniform(1.6, 2.2), 2),
        against_mild=against_mild,
    )
