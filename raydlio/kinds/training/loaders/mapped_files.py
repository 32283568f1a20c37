"""Files that a loader maps once, and then keeps for all of a rank's threads."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable

from raydlio.storage.base import Lane, Source


class MappedFiles:
    def __init__(self, evicts: bool) -> None:
        self._evicts = evicts
        self._locks: dict[str, threading.Lock] = {}
        self._sources: dict[str, Source] = {}
        self._failed: list[Source] = []

    def source(self, key: str, lane: Lane, open_file: Callable[[], Source]) -> Source:
        """The file as seen from this lane. It must not be closed."""
        if (kept := self._sources.get(key)) is None:
            with self._locks.setdefault(key, threading.Lock()):
                if (kept := self._sources.get(key)) is None:
                    kept = self._sources[key] = open_file()
        source = copy.copy(kept)  # It shares the descriptor and the mapping.
        source.lane, lane.key = lane, key
        return source

    def forget(self, key: str) -> None:
        """Have the next reader open the file anew. Others may still be using it."""
        if source := self._sources.pop(key, None):
            self._failed.append(source)

    def close(self) -> None:
        """Only once no thread reads."""
        sources, self._sources, self._failed = [*self._sources.values(), *self._failed], {}, []
        for source in sources:
            with source:
                if self._evicts:
                    source.release()
