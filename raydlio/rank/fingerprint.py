"""A fingerprint of some files, used to check that all hosts see the same ones."""

from __future__ import annotations

import contextlib
import posixpath
import zlib
from collections.abc import Sequence

from raydlio.errors import NotFoundError, StorageError
from raydlio.rank.context import RankContext
from raydlio.storage.base import Lane

MISSING = "missing"
_HEAD_BYTES = 4096  # The same on every host, whatever its page size.


def fingerprint(
    context: RankContext, location: str, keys: Sequence[str], afresh: bool = False
) -> dict[str, str]:
    """Each file's size, and a checksum of its first bytes."""
    lane, seen = Lane(_HEAD_BYTES), {}
    context.activity.begin("storage check", 0, [lane], location)
    storage = context.open_storage(location)
    for folder in sorted({"", *map(posixpath.dirname, keys)}) if afresh else ():
        storage.look_again(folder)
    for key in keys:
        try:
            with storage.open(key, lane) as source:
                head = source.read(0, min(source.size, _HEAD_BYTES)) if source.size else b""
                seen[key] = f"{source.size:,} bytes (CRC {zlib.crc32(head):08x})"
        except NotFoundError:
            seen[key] = MISSING
        context.activity.done += 1
    return seen


def leave_probe(context: RankContext, location: str, key: str) -> None:
    context.open_storage(location).write(key, [key.encode()])


def remove_probe(context: RankContext, location: str, key: str) -> None:
    with contextlib.suppress(StorageError):  # Being allowed to write but not to delete is enough.
        context.open_storage(location).delete(key)
