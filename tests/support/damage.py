"""Storage that loses writes or returns wrong bytes, and says that all went well."""

import math
import threading
from dataclasses import dataclass

LOST_WRITES = ("gone", "zeros")
WRONG_BYTES = ("hole", "swapped")
_SMALLEST_BYTES = 32 << 10  # Manifests, indexes and leases are spared.


@dataclass(frozen=True)
class Damage:
    how: str
    """`gone`: a written file vanishes. `zeros`: it keeps only its size. `hole`: a file's middle
    third reads as zeros. `swapped`: a file reads as another that was read before."""
    share: float = 1.0
    """Of the files, evenly spaced in the order in which they are first used."""


class Damager:
    def __init__(self):
        self.damage = None
        self._lock = threading.Lock()
        self._files, self._chosen, self._damaged = 0, {}, set()
        self._served = {}
        """By offset, the latest key that was read there and its true bytes."""

    def keys(self):
        with self._lock:
            return sorted(self._damaged)

    def note(self, key):
        with self._lock:
            self._damaged.add(key)

    def counts(self, size_bytes):
        return bool(self.damage) and size_bytes >= _SMALLEST_BYTES

    def loss(self):
        """What befalls the next file that is written: `gone`, `zeros` or None."""
        with self._lock:
            damage = self.damage
            is_lost = damage and damage.how in LOST_WRITES and self._takes_next(damage)
            return damage.how if is_lost else None

    def as_read(self, key, offset, data, file_bytes):
        damage = self.damage
        if not (damage and damage.how in WRONG_BYTES and self.counts(file_bytes)):
            return data
        with self._lock:
            if key not in self._chosen:
                self._chosen[key] = self._takes_next(damage)
            served = data
            if self._chosen[key] and damage.how == "hole":
                served = _with_hole(data, offset, file_bytes)
            elif self._chosen[key]:
                served = self._of_another(key, offset, data)
            if damage.how == "swapped":
                self._served[offset] = key, data
            if served != data:
                self._damaged.add(key)
            return served

    def _takes_next(self, damage):
        self._files += 1
        before, after = (math.ceil(n * damage.share) for n in (self._files - 1, self._files))
        return after > before

    def _of_another(self, key, offset, data):
        """From the same offset where that is known, or else from the nearest."""
        others = [at for at, (other, kept) in self._served.items() if other != key and kept]
        if not others:
            return data
        theirs = self._served[min(others, key=lambda at: abs(at - offset))][1]
        return theirs[: len(data)] + data[len(theirs) :]


def _with_hole(data, offset, file_bytes):
    start, end = (min(max(file_bytes * n // 3 - offset, 0), len(data)) for n in (1, 2))
    return data[:start] + bytes(end - start) + data[end:]
