"""What a rank keeps from one burst to the next, and how it checks the bytes that it reads."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from raydlio.errors import StorageError, WrongBytesError
from raydlio.formats.pattern import PAGE_BYTES
from raydlio.kinds.io.layout import Layout
from raydlio.rank.burst import Window
from raydlio.rank.context import RankContext
from raydlio.rank.patience import Patience
from raydlio.storage.base import Lane, Storage
from raydlio.units import KIB

_CHECKING_SHARE = 0.01  # Of a rank's time, for comparing reads whole.
_CHECKING_CREDIT_S = 1.0
_SPOT_EVERY_BYTES = 128 * KIB
_LARGE_PRIME = 0x9E3779B97F4A7C55


@dataclass(kw_only=True)
class Bench:
    context: RankContext
    storage: Storage
    layout: Layout
    peer: int
    """The rank whose files this one reads: on another host, if any sees the same storage."""
    peer_host: str
    patience: Patience | None
    blocks_asked: Counter[str] = field(default_factory=Counter)
    """By test. Each burst goes on where the last one stopped."""
    has_kernel_queue: dict[str, bool] = field(default_factory=dict)
    """By test, once its first burst has shown that."""
    mixed_from: int = 0
    """The first block that `mixed` may write."""
    to_check: Sequence[int] = ()
    """The offsets of the peer's blocks to read back after the timing, and to compare whole."""
    compared_bytes: int = 0
    compare_from: float = 0.0
    """When there is time again to compare a read whole."""

    @property
    def written_blocks(self) -> int:
        return min(self.blocks_asked["write"], self.layout.blocks)

    def mixed_block(self, number: int) -> int:
        """Where this write of `mixed` goes. They are scattered, and visit each block in turn."""
        return self.mixed_from + number * _LARGE_PRIME % (self.layout.blocks - self.mixed_from)

    def sample_written(self, most: int) -> list[int]:
        """The offsets of some blocks of `write`, and of as many of `mixed`, in random order."""
        written, mixed = range(self.written_blocks), range(self.blocks_asked["mixed writes"])
        blocks = {*random.sample(written, min(most, len(written)))}
        blocks |= {*map(self.mixed_block, random.sample(mixed, min(most, len(mixed))))}
        return [block * self.layout.block_bytes for block in random.sample([*blocks], len(blocks))]

    def check(self, view: memoryview, position: int, key: str, offset: int, now: float) -> None:
        """Compares all bytes where there is time. Otherwise one word in each 128 KiB, and the last
        page's first: enough to show a hole, or a block of another place."""
        pattern = self.layout.pattern
        if now < self.compare_from:
            words, last = view.cast("Q"), len(view) - PAGE_BYTES
            for at in (*range(0, last, _SPOT_EVERY_BYTES), last):
                if not pattern.begins_page(words[at >> 3], position + at):
                    break
            else:
                return
        began = perf_counter()
        if (wrong := pattern.first_wrong(view, position)) is not None:
            raise WrongBytesError(
                f"{self.storage.uri(key)}: {self.context.host} read "
                f"{'other bytes' if any(view[wrong : wrong + 8]) else 'zeros'} at offset "
                f"{offset + wrong:,}, and not what {self.peer_host} wrote there",
                "The storage lost a write or returned wrong bytes: look in its logs. A file whose "
                f"start is wrong is kept, so then delete {self.storage.uri(self.layout.folder)}.",
            )
        self.compared_bytes += len(view)
        if not self.to_check:
            earliest = max(self.compare_from, now - _CHECKING_CREDIT_S)
            self.compare_from = earliest + (perf_counter() - began) / _CHECKING_SHARE

    def lost(self, uri: str, is_own: bool = False) -> WrongBytesError:
        host = self.context.host
        writer = "it" if is_own or self.peer_host == host else self.peer_host
        return WrongBytesError(
            f"{uri}: {host} does not find this file, which {writer} has just written",
            "The storage lost it, or shows new files to other hosts only after a while. "
            "Check the mount's cache options, and that no other program deletes it.",
        )

    def go_past(self, error: StorageError, lane: Lane, window: Window, pauses: bool = True) -> None:
        """Returns if the request is to be made again."""
        if not self.patience or window.is_closed:
            self.context.activity.failed_key = lane.key
            raise error
        if window.began + window.last_end_s > (self.patience.failing_since or 0):
            self.patience.failing_since = None
        if pauses:
            self.patience.pause_after(error, lane)
        else:
            self.patience.count(error)
