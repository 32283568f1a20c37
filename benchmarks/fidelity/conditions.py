"""How the storage misbehaves, and the diagnosis that each planted cause deserves."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.fidelity.loaders import LARGE, PIECES_PER_STEP
from tests.support.delays import Behaviour

BASE_LATENCY_S = 0.01


@dataclass(frozen=True, kw_only=True)
class Condition:
    name: str
    settings: Callable[..., dict]
    """Of the `Behaviour`, from the loader and the files' sizes by key."""
    cause: str
    cause_on_s3: str | None = None
    """Also right there."""
    also_right: tuple[str, ...] = ()
    ranks: int = 1

    def behaviour(self, loader, sizes):
        usual = {"only": "train/", "latency_s": BASE_LATENCY_S}
        return Behaviour(**usual | self.settings(loader, sizes))

    def suits(self, loader):
        return not loader.is_large or self.name in LARGE

    def steps(self, loader, usual):
        # FUSE makes a folder's look-ups one at a time, so a step of 8 cold files takes 0.64 s.
        is_slow = self.name == "cold-metadata" and loader.pieces_per_file == 1 and not loader.on_s3
        return usual // 4 if is_slow else round(usual * loader.share_of_steps)

    def causes(self, loader):
        on_s3 = [self.cause_on_s3] if loader.on_s3 and self.cause_on_s3 else []
        return [self.cause, *on_s3, *self.also_right]


def _places(loader, sizes, every):
    """The middle of one piece in each run of that many: always the same, and not near its ends."""
    keys, chance, places = sorted(sizes), random.Random(0), defaultdict(list)
    for start in range(0, len(keys) * loader.pieces_per_file - every * 4 // 5, every):
        piece = start + chance.randrange(every // 5, every * 4 // 5)
        file, within = divmod(piece, loader.pieces_per_file)
        places[keys[file]].append(int(sizes[keys[file]] * (within + 0.5) / loader.pieces_per_file))
    return dict(places)


def _needed_bytes_per_s(loader, sizes):
    piece_bytes = sum(sizes.values()) / len(sizes) / loader.pieces_per_file
    return piece_bytes * PIECES_PER_STEP / loader.step_s


CONDITIONS = (
    # The control: what is lost here is the loader's own work in the training loop.
    Condition(name="healthy", settings=lambda loader, sizes: {}, cause="none"),
    Condition(
        name="steady",
        settings=lambda loader, sizes: {"latency_s": loader.starving_latency_s},
        cause="storage_latency",
    ),
    Condition(
        name="tail",
        settings=lambda loader, sizes: {
            "slow_places": _places(loader, sizes, every=loader.tail[0]),
            "slow_s": loader.tail[1],
        },
        cause="storage_latency",
    ),
    Condition(
        name="freezes",
        settings=lambda loader, sizes: {
            "freezing_places": _places(loader, sizes, every=250),
            "freeze_s": 2.0,
        },
        cause="storage_outage",
        also_right=("storage_latency",),  # Two seconds is just the length from which it is one.
    ),
    Condition(
        name="cold-metadata",
        settings=lambda loader, sizes: loader.cold_metadata,
        cause="storage_metadata",
        cause_on_s3="storage_latency",  # A client cannot tell a GET's look-up from its first byte.
    ),
    Condition(
        name="bandwidth",
        settings=lambda loader, sizes: {"bytes_per_s": _needed_bytes_per_s(loader, sizes) * 2 / 3},
        cause="storage_bandwidth",
    ),
    Condition(
        name="slow-rank",
        settings=lambda loader, sizes: {"slow_client_s": loader.starving_latency_s},
        cause="straggler",
        ranks=4,
    ),
)
