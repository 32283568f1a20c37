"""Reading files whole, with their checksums, and noting each that fails."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from raydlio.config.locations import is_object_location
from raydlio.config.workload import Workload
from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.formats.registry import open_format
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, StorageOptions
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
    keys: Iterable[str],
    samples_per_file: int | None,
) -> tuple[list[Problem], int]:
    """The problems, and the bytes read. Without a count of samples, each file tells its own."""
    storage, file_format = context.open_storage(location, options), open_format(workload)
    lanes = [Lane(_REQUEST_BYTES) for _ in range(_THREADS)]
    context.activity.begin("verify", 0, lanes, location)
    problems = []

    def verify(key: str, lane: Lane) -> None:
        try:
            storage.evict(key, lane)  # Check the storage's copy, not the page cache's.
            with storage.open(key, lane) as source:
                samples = samples_per_file or file_format.count_samples(source)
                if not samples:  # An empty shard is valid, and a run skips it.
                    return
                for _ in file_format.read(source, 0, samples, samples):
                    pass
                file_format.check_sidecars(source, samples)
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
