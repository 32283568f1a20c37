"""A cache of files' metadata, such as footers: shared by a rank's threads, and bounded."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from raydlio.units import MIB

_ENTRY_BYTES = 1024  # Python's own share of an entry.


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)


class Cache(Generic[T]):
    """Drops the least recently used entries, but never the newest."""

    def __init__(self, budget_bytes: int = 64 * MIB) -> None:
        self._room_bytes = budget_bytes
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._loading: set[Hashable] = set()
        self._changed = threading.Condition()

    def discard(self, key: Hashable) -> None:
        with self._changed:
            if key in self._entries:
                self._room_bytes += self._entries.pop(key).nbytes + _ENTRY_BYTES

    def get(self, key: Hashable, load: Callable[[], T]) -> T:
        """Of the threads that miss the same key, one loads it and the others wait."""
        with self._changed:
            while key in self._loading:
                self._changed.wait()
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
            self._loading.add(key)
        try:
            value = load()
            with self._changed:
                self._entries[key] = value
                self._room_bytes -= value.nbytes + _ENTRY_BYTES
                while self._room_bytes < 0 and len(self._entries) > 1:
                    self._room_bytes += self._entries.popitem(last=False)[1].nbytes + _ENTRY_BYTES
            return value
        finally:
            with self._changed:
                self._loading.remove(key)
                self._changed.notify_all()
