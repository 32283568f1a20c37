"""Reading files whole, with their checksums, and noting each that fails."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from raydlio.config.locations import is_object_location
from raydlio.config.workload import Workload
from raydlio.dataset.measuring import may_be_empty
from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.formats.common.reading import ChunkStream
from raydlio.formats.registry import open_format
from raydlio.rank.byte_check import Originals
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Chunk, Lane, Source, StorageOptions, byte_view
from raydlio.units import MIB

_REQUEST_BYTES = 4 * MIB
_THREADS = 8


@dataclass(frozen=True, order=True)
class Problem:
    file: str
    kind: str
    """`missing`, `damaged` or `unreadable`."""
    message: str
    host: str


def verify_files(
    context: RankContext,
    workload: Workload,
    location: str,
    options: StorageOptions,
    originals: Originals | None,
    keys: Iterable[str],
    samples_per_file: int | None,
) -> tuple[list[Problem], int]:
    """The problems, and the bytes read. Without a count of samples, each file tells its own."""
    storage, file_format = context.open_storage(location, options), open_format(workload)
    lanes = [Lane(_REQUEST_BYTES) for _ in range(_THREADS)]
    context.activity.begin("verify", 0, lanes, location)
    problems, is_exact = [], bool(originals and originals.is_exact())

    def verify(key: str, lane: Lane) -> None:
        try:
            if may_be_empty(workload, key) and storage.size(key) == 0:
                return
            storage.evict(key, lane)  # Check the storage's copy, not the page cache's.
            with storage.open(key, lane) as source:
                content = originals.content(key) if originals and is_exact else None
                differs_at = None if content is None else _first_difference(source, content)
                samples = samples_per_file or file_format.count_samples(source)
                if not samples:  # An empty shard is valid, and a run skips it.
                    return
                if content is None or differs_at is not None:  # The format may say more.
                    for _ in file_format.read(source, 0, samples, samples):
                        pass
                file_format.check_sidecars(source, samples)
                if differs_at is not None:
                    raise source.damaged(f"is not what raydlio wrote, from offset {differs_at:,}")
        except (DatasetError, StorageError) as error:
            of_this_file = isinstance(error, DatasetError | NotFoundError)
            # A store that fails would take a whole deadline for each of the remaining files.
            if not of_this_file and is_object_location(location):
                raise
            lane.busy_since = 0.0
            kind = "damaged" if of_this_file else "unreadable"
            kind = "missing" if isinstance(error, NotFoundError) else kind
            problems.append(Problem(storage.uri(key), kind, error.message, context.host))

    for_each(keys, verify, context.activity)
    return problems, sum(lane.bytes_read for lane in lanes)


def _first_difference(source: Source, content: Iterable[Chunk]) -> int | None:
    """A checksum inside the file cannot tell it from another whole file."""
    written, offset = ChunkStream(map(byte_view, content)), 0
    for chunk in source.chunks():
        wanted = np.frombuffer(written.read(len(chunk)) or b"", np.uint8)
        differs = np.frombuffer(chunk, np.uint8)[: len(wanted)] != wanted
        if differs.any() or len(wanted) < len(chunk):
            return offset + (int(differs.argmax()) if differs.any() else len(wanted))
        offset += len(chunk)
    return offset if written.read(1) else None
