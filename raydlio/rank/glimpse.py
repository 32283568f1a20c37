"""A quick look at a dataset, which comes out the same on all hosts that see the same one."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import islice

from raydlio.errors import NotFoundError, RaydlioError
from raydlio.rank import manifest
from raydlio.rank.context import RankContext
from raydlio.storage.base import ALIGNMENT, Lane, Storage

SAMPLE_FILES = 16
MISSING = "missing"


def spaced(count: int) -> list[int]:
    """Indices from the first to the last."""
    steps = range(SAMPLE_FILES if count else 0)
    return sorted({step * (count - 1) // (SAMPLE_FILES - 1) for step in steps})


def some_keys(context: RankContext, location: str) -> list[str] | RaydlioError:
    """An error is returned, not raised, so that one host's does not hide the others'."""
    try:
        storage = _open(context, location, Lane(ALIGNMENT))
        storage.check(writing=False)
        if found := manifest.load_manifest(storage):
            names = found.names("train")
            return [manifest.KEY, *map(names.key, spaced(names.count))]
        return sorted(islice(storage.list(), SAMPLE_FILES))
    except RaydlioError as error:
        return error


def glimpse(
    context: RankContext, location: str, keys: Sequence[str]
) -> dict[str, str] | RaydlioError:
    """Each file's size, and a checksum of its first bytes."""
    lane, seen = Lane(ALIGNMENT), {}
    try:
        storage = _open(context, location, lane)
        for key in keys:
            try:
                with storage.open(key, lane) as source:
                    head = source.read(0, min(source.size, ALIGNMENT)) if source.size else b""
                    seen[key] = f"{source.size:,} bytes (CRC {zlib.crc32(head):08x})"
            except NotFoundError:
                seen[key] = MISSING
            context.activity.done += 1
    except RaydlioError as error:
        return error
    return seen


def _open(context: RankContext, location: str, lane: Lane) -> Storage:
    context.activity.begin("storage check", 0, [lane], location)
    return context.open_storage(location)
