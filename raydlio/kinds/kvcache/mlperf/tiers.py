"""One rank's entries: in a memory tier that is only book-keeping, or in files."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from raydlio.kinds.kvcache.mlperf.pattern import MlperfOption
from raydlio.kinds.kvcache.recipe import CacheContent
from raydlio.kinds.kvcache.workers import Workers
from raydlio.storage.base import Lane, Storage
from raydlio.units import GIB, MIB

PIECE_BYTES = MIB
_LARGEST_SHARE, _FULL_SHARE = 0.95, 0.8  # Of the memory tier: for one entry, and for all.
_COPY_PROBE_BYTES = 40 * MIB  # Large enough that the copy gets new pages, as the engine's do.


@dataclass
class _Entry:
    size_bytes: int
    tier: str
    """`cpu`, `storage`, or empty once it is evicted."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """The engine lets one thread at a time use an entry."""


class Tiers:
    def __init__(
        self, storage: Storage, option: MlperfOption, room_bytes: int, workers: Workers
    ) -> None:
        self._storage, self._room_bytes, self._workers = storage, room_bytes, workers
        self._content = CacheContent(storage, PIECE_BYTES)
        self._memory_bytes = option.cpu_memory_gib * GIB
        self._copy_bytes_per_s = _copy_rate() if self._memory_bytes else 0.0
        self._writing = threading.Semaphore(option.writes_at_once or option.users)
        self._lock = threading.Condition()
        self._entries: dict[str, _Entry] = {}
        self._by_age: dict[str, OrderedDict[str, None]] = defaultdict(OrderedDict)
        self._used: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.times_s: dict[str, list[float]] = defaultdict(list)

    def count(self, **amounts: int) -> None:
        with self._lock:
            self.counts.update(amounts)

    def entries(self) -> dict[str, int]:
        return {f"{tier}_entries": len(self._by_age[tier]) for tier in ("cpu", "storage")}

    def read(self, lane: Lane, key: str) -> float | None:
        """The seconds that it took, or None for a miss."""
        entry = self._entries.get(key)
        with entry.lock if entry else contextlib.nullcontext():
            if not entry or not (tier := entry.tier):
                self.count(misses=1)
                return None
            with self._lock:
                if key in self._by_age[tier]:
                    self._by_age[tier].move_to_end(key)
                self.counts.update({"hits": 1, f"{tier}_bytes_read": entry.size_bytes})
            began = perf_counter()
            if tier == "cpu":
                self._workers.rest_until(began + entry.size_bytes / self._copy_bytes_per_s)
            else:
                self._content.read(key, entry.size_bytes, lane)
        self.times_s[f"{tier}_read"].append(took_s := perf_counter() - began)
        return took_s

    def write(self, lane: Lane, key: str, size_bytes: int) -> float:
        """The seconds that it took, without the waits for a turn and for room."""
        tier = "cpu" if size_bytes <= _LARGEST_SHARE * self._memory_bytes else "storage"
        self._workers.wait_for(lambda seconds: self._writing.acquire(timeout=seconds))
        try:
            self._reserve(lane, tier, size_bytes)
            began = perf_counter()
            if tier == "cpu":
                self._workers.rest_until(began + size_bytes / self._copy_bytes_per_s)
            else:
                device_s = self._content.write(key, size_bytes, lane, sync=True)
                self.times_s["storage_write_device"].append(device_s)
                self.times_s["storage_write_host"].append(perf_counter() - began - device_s)
            self.times_s[f"{tier}_write"].append(took_s := perf_counter() - began)
            self.count(writes=1, **{f"{tier}_bytes_written": size_bytes})
            self._keep(key, _Entry(size_bytes, tier))
        finally:
            self._writing.release()
        return took_s

    def _keep(self, key: str, entry: _Entry) -> None:
        with self._lock:
            self._entries[key] = entry
            self._by_age[entry.tier][key] = None
            self._lock.notify_all()

    def _reserve(self, lane: Lane, tier: str, size_bytes: int) -> None:
        limit = _FULL_SHARE * self._memory_bytes if tier == "cpu" else self._room_bytes
        while True:
            self._workers.check()
            with self._lock:
                if not self._used[tier] or self._used[tier] + size_bytes <= limit:
                    self._used[tier] += size_bytes
                    return
                if not self._by_age[tier]:  # All the room is held by writes under way.
                    self._lock.wait(0.1)
                    continue
                key, _ = self._by_age[tier].popitem(last=False)
            self._evict(lane, key, self._entries[key])

    def _evict(self, lane: Lane, key: str, entry: _Entry) -> None:
        with entry.lock:
            if (tier := entry.tier) == "cpu":
                self._reserve(lane, "storage", entry.size_bytes)
                self._content.write(key, entry.size_bytes, lane, sync=True)
                entry.tier = "storage"
                self._keep(key, entry)
            else:
                lane.key, lane.busy_since = key, perf_counter()
                self._storage.delete(key)
                lane.finish(0)
                entry.tier = ""
        with self._lock:
            self._used[tier] -= entry.size_bytes
            self._lock.notify_all()


def _copy_rate() -> float:
    """The engine copies an entry in and out of memory. Here a sleep stands for that copy."""
    source = np.ones(_COPY_PROBE_BYTES, np.uint8)
    began = perf_counter()
    source.copy()
    return _COPY_PROBE_BYTES / (perf_counter() - began)
