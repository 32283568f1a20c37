"""A rank's tasks on a whole location: its mount, its capabilities, its free space, a flush, and
the fingerprints that show whether all hosts see the same files there."""

from __future__ import annotations

import contextlib
import posixpath
import zlib
from collections.abc import Sequence
from dataclasses import asdict

from raydlio.config.locations import is_object_location
from raydlio.errors import NotFoundError, StorageError
from raydlio.metrics.hosts import StorageFacts
from raydlio.rank.context import RankContext
from raydlio.storage.base import PROBED, Capabilities, Lane, Storage
from raydlio.storage.mounts import Mount, mount_of
from raydlio.storage.objects.endpoints import endpoints_of
from raydlio.units import MIB

FLUSH_PATIENCE = 10  # In stall timeouts: writing back the page cache shows no progress.
_SLOWEST_SYNC_BYTES_PER_S = 10 * MIB

MISSING = "missing"
_HEAD_BYTES = 4096  # The same on every host, whatever its page size.


def describe(context: RankContext, locations: Sequence[str]) -> list[StorageFacts]:
    """Opens no file, and sends no request."""
    return [_describe(location) for location in locations]


def probed(context: RankContext, location: str) -> Capabilities | None:
    """The capabilities that this rank has found, for the other ranks to `adopt`."""
    return PROBED.get(location)


def adopt(context: RankContext, location: str, found: Capabilities | None) -> None:
    if found:
        PROBED[location] = found


def room(context: RankContext, location: str) -> tuple[int | None, int | None]:
    """The free bytes and the free inodes."""
    if is_object_location(location):
        return None, None
    storage = context.open_storage(location)
    return storage.free_bytes(), storage.free_files()


def flush_storage(context: RankContext, storage: Storage) -> None:
    """Before a timed load: dirty pages cannot be evicted, so it would read them from memory."""
    context.activity.begin("flushing")
    context.activity.rest(FLUSH_PATIENCE * context.stall_timeout_s)
    storage.flush()


def expect_sync(context: RankContext, lane: Lane, size_bytes: int) -> None:
    """An fsync, or the end of an upload, shows no progress: start its clock late."""
    longest_s = FLUSH_PATIENCE * context.stall_timeout_s
    lane.patience_s = min(longest_s, size_bytes / _SLOWEST_SYNC_BYTES_PER_S)
    lane.unsynced_bytes = size_bytes


def _describe(location: str) -> StorageFacts:
    scheme, is_uri, _ = location.partition("://")
    mount = Mount(filesystem=scheme) if is_uri else mount_of(location)
    found = PROBED.get(location)
    return StorageFacts(
        location=location,
        filesystem=mount.filesystem,
        source=mount.source,
        mount_point=mount.point,
        mount_options=mount.options,
        endpoints=endpoints_of(scheme) if is_uri else (),
        capabilities=asdict(found) if found else None,
    )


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
