"""The sizes of listed files, where learning them warms nothing that a run will time."""

from __future__ import annotations

import posixpath
import random
from collections.abc import Sequence
from statistics import median
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from raydlio.config.locations import is_object_location
from raydlio.rank.activity import Activity
from raydlio.storage.base import Storage

MOST_SIZED_FILES = 100_000  # Among more, a sample misses little, and all would take long.

_TIMED_LOOKUPS = 9
_FROM_MEMORY_S = 50e-6  # No server and no disk answers this soon.


def listed_sizes(
    storage: Storage, activity: Activity, keys: Sequence[str]
) -> NDArray[np.int64] | None:
    """None unless a listing brings them along: an object store's does, and a filesystem's may
    leave them in the host's memory."""
    if is_object_location(storage.root):
        sizes: dict[str, int | None] = dict.fromkeys(keys)
        for key, status in storage.walk(common_folder(keys)):
            activity.done += 1
            if status and key in sizes:
                sizes[key] = status.size_bytes
        return None if None in sizes.values() else np.fromiter(sizes.values(), np.int64)

    def size(key: str) -> int:
        activity.done += 1
        return storage.size(key) or 0

    def lookup_s(key: str) -> float:
        began = perf_counter()
        size(key)
        return perf_counter() - began

    # At random, since an earlier trial has looked up its own choice.
    if median(map(lookup_s, random.choices(keys, k=_TIMED_LOOKUPS))) > _FROM_MEMORY_S:
        return None
    return np.fromiter(map(size, keys), np.int64)


def common_folder(keys: Sequence[str]) -> str:
    return posixpath.commonpath([posixpath.dirname(key) for key in keys])
