"""The untimed work on a checkpoint folder: checking it, and finding who wrote its files."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple, TypeVar

from raydlio.errors import NotFoundError, StorageError
from raydlio.kinds.checkpoint.content import SIGNATURE_BYTES, signature
from raydlio.kinds.checkpoint.recipe import CheckpointRecipe, Marker, load_marker
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.rank.storage import flush_storage
from raydlio.storage.base import Caching, Lane, Storage, StorageOptions, partial_name
from raydlio.workspace.proof import Proof
from raydlio.workspace.record import LeaseRecord

Value = TypeVar("Value")

_THREADS = 8


class FoundFile(NamedTuple):
    size_bytes: int
    ours: bool


@dataclass(frozen=True)
class Traits:
    """What a rank found out about the folder's storage."""

    has_cache: bool
    caching: Caching
    syncs: bool = True


def storage_of(context: RankContext) -> Storage:
    """The checkpoint folder, as `set_up` opened it."""
    storage: Storage = context.state[Storage]
    return storage


def set_up(
    context: RankContext,
    location: str,
    direct: bool,
    writing: bool,
    direct_writes: bool = False,
    is_dcp: bool = False,
    largest_bytes: int = 0,
) -> Traits:
    context.activity.begin("storage check")
    options = StorageOptions(
        direct=direct,
        large_writes=writing and (not is_dcp or "://" in location),  # DCP leaves it to the kernel.
        plain_writes=is_dcp,
        direct_writes=direct_writes,
        timed_writes=True,
        largest_file_bytes=largest_bytes,
    )
    storage = context.state[Storage] = context.open_storage(location, options)
    if context.local_rank == 0:
        try:
            storage.check(writing=writing)
        except NotFoundError as error:
            if writing:
                raise
            hint = "Check the name and that this host mounts it, or save checkpoints there first."
            raise NotFoundError(error.message, hint) from None
    syncs = storage.capabilities().fsync if writing and context.local_rank == 0 else True
    return Traits(storage.evicts, storage.caching(), syncs)


def try_reading(context: RankContext) -> None:
    """Read a small file, so that a storage that refuses O_DIRECT fails before the saves."""
    storage, key = storage_of(context), partial_name()
    storage.write(key, [signature(key)])
    try:
        inspect(context, [key])
    finally:
        with contextlib.suppress(StorageError):  # Keys that may write but not delete are enough.
            storage.delete(key)


def read_markers(context: RankContext, checkpoints: Sequence[str]) -> dict[str, Marker | None]:
    return _each(context, checkpoints, lambda storage, name, lane: load_marker(storage, name))


def list_files(context: RankContext, checkpoints: Sequence[str]) -> list[str]:
    found = _each(context, checkpoints, lambda storage, name, lane: list(storage.list(name)))
    return [key for keys in found.values() for key in keys]


def prove(
    context: RankContext, records: Sequence[LeaseRecord], keys: Sequence[str]
) -> dict[str, FoundFile | None]:
    """The size of each file, and whether raydlio wrote it. None for one that is missing."""
    proof = Proof(storage_of(context), records, [CheckpointRecipe])

    def look(storage: Storage, key: str, lane: Lane) -> FoundFile | None:
        status = proof.status(key, lane)
        match = proof.match(key, lane, status) if status else None
        if not status or match is None:
            return None
        return FoundFile(status.size_bytes, ours=bool(match))

    return _each(context, keys, look)


def inspect(context: RankContext, keys: Sequence[str]) -> dict[str, FoundFile | None]:
    """The size and owner of each file, by its first bytes. Enough to load it, not to delete it."""

    def look(storage: Storage, key: str, lane: Lane) -> FoundFile | None:
        try:  # Opening a file makes an NFS client ask its server again, and `stat` does not.
            with storage.open(key, lane) as source:
                if not (size := source.size):
                    return FoundFile(0, ours=False)
                start = bytes(source.read(0, min(size, SIGNATURE_BYTES)))
        except NotFoundError:
            return None
        return FoundFile(size, ours=signature(key).startswith(start))

    return _each(context, keys, look)


def begin_after_sleep(
    context: RankContext, phase: str, number: int, lanes: list[Lane], after_s: float
) -> None:
    """Tell the watchdog of the phase, and sleep for the time between two checkpoints."""
    context.activity.begin(phase, 0, lanes, storage_of(context).root)
    context.activity.step = number
    context.activity.plan_sleep(after_s)
    time.sleep(after_s)


def flush(context: RankContext) -> None:
    flush_storage(context, storage_of(context))


def _each(
    context: RankContext, keys: Iterable[str], work: Callable[[Storage, str, Lane], Value]
) -> dict[str, Value]:
    storage, values = storage_of(context), {}

    def watched(key: str, lane: Lane) -> None:
        lane.key, lane.busy_since = key, perf_counter()
        values[key] = work(storage, key, lane)
        lane.busy_since = 0.0

    lanes = [Lane(0) for _ in range(_THREADS)]
    context.activity.begin("preparing the checkpoint folder", 0, lanes, storage.root)
    for_each(keys, watched, context.activity)
    return values
