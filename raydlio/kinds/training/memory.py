"""The memory that a rank's reads take, and the refusal of a run that its hosts cannot hold.

Memory never decides what the storage is asked. Where bytes cannot be dropped as they arrive, each
read in flight needs a buffer of its size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from raydlio.config.workload import Workload
from raydlio.errors import ConfigError
from raydlio.kinds.training.read_plan import (
    Reading,
    may_drop_whole_files,
    replan,
    samples_per_read,
    usual_file_bytes,
)
from raydlio.rank.limits import RANK_BYTES
from raydlio.storage.base import KEPT_OF_FILE_BYTES, KEPT_OF_OBJECT_BYTES, Dropping, StorageOptions
from raydlio.storage.objects.ranges import DROPPED_FROM_BYTES
from raydlio.units import KIB, MIB, counted, format_bytes

_THREAD_BYTES = 64 * KIB
_MOST_THREADS = 16_384  # Each takes two of a process's 65,530 memory mappings, and a socket.
_LEAST_TRANSFER_BYTES = MIB


class HostMemory(NamedTuple):
    name: str
    ranks: int
    memory_bytes: float


def storage_options(workload: Workload, reading: Reading) -> StorageOptions:
    """What makes a storage ask for what the plan says."""
    budget_bytes, dropping = workload.reader.buffer_budget_bytes, None
    is_large = _request_bytes(workload, reading) > DROPPED_FROM_BYTES
    if reading.objects and _may_drop(workload, reading) and (is_large or reading.ranges_at_once):
        dropping = Dropping(budget_bytes=budget_bytes, ranges_at_once=reading.ranges_at_once)
    return StorageOptions(direct=reading.direct, whole_reads=reading.whole_files, dropping=dropping)


@dataclass(frozen=True)
class ReadMemory:
    """Of a rank that reads this many samples an epoch."""

    workload: Workload
    reading: Reading
    samples: int
    kept_bytes: int | None
    """What the storage holds of a request whose bytes are dropped. None if it cannot drop any."""

    @classmethod
    def at_best(cls, workload: Workload, reading: Reading, samples: int) -> ReadMemory:
        """Until a rank has looked at the storage."""
        kept_bytes = KEPT_OF_OBJECT_BYTES if reading.objects else KEPT_OF_FILE_BYTES
        return cls(workload, reading, samples, None if reading.direct else kept_bytes)

    @property
    def size_bytes(self) -> int:
        """About the most, which only a storage that falls behind brings about."""
        workload, reading = self.workload, self.reading
        reads = reading.reads_in_flight
        if reading.fetching in ("stream", "chunks", "row-groups"):  # A short epoch has fewer.
            reads = min(reads, math.ceil(self.samples / samples_per_read(workload, reading)))
        each_bytes = _request_bytes(workload, reading)
        held_bytes = reads * each_bytes
        if _may_drop(workload, reading):
            requests = reads * reading.requests_per_read
            held_bytes = requests * each_bytes
            if self.kept_bytes:
                budget_bytes = workload.reader.buffer_budget_bytes if reading.objects else 0
                held_bytes = min(held_bytes, budget_bytes + requests * self.kept_bytes)
        elif reading.objects and not reading.whole_files:
            held_bytes *= 2  # An answer is let go once the next has come.
        return held_bytes + reading.reads_in_flight * _THREAD_BYTES

    def fits(self, hosts: Sequence[HostMemory]) -> bool:
        each_bytes = RANK_BYTES + self.size_bytes
        return self.reading.reads_in_flight <= _MOST_THREADS and all(
            host.ranks * each_bytes <= host.memory_bytes for host in hosts
        )

    def changed(self, keys: dict[str, int]) -> ReadMemory:
        workload = self.workload.override(keys)
        return ReadMemory(workload, replan(workload, self.reading), self.samples, self.kept_bytes)

    def require_room(self, hosts: Sequence[HostMemory]) -> None:
        """Hosts that are too small even for ranks with no buffers are not refused here."""
        hosts = [host for host in hosts if host.ranks * RANK_BYTES < host.memory_bytes]
        if self.fits(hosts):
            return
        reading, each_bytes, ways = self.reading, RANK_BYTES + self.size_bytes, []
        problem = (
            f"the loader {reading.loader} keeps {reading.reads_in_flight:,} reads in flight, and a "
            f"rank can have {_MOST_THREADS:,}"
        )
        if reading.reads_in_flight <= _MOST_THREADS:
            host = min(hosts, key=lambda each: each.memory_bytes / each.ranks)
            problem = (
                f"{host.name} has {format_bytes(host.memory_bytes)} of memory, too little for "
                f"{counted(host.ranks, 'rank')} of {format_bytes(each_bytes)}, process and reads: "
                "the loader "
                f"{reading.loader} keeps {counted(reading.reads_in_flight, 'read')} of up to "
                f"{format_bytes(reading.request_bytes)} in flight"
            )
            # Fewer ranks each have more samples, and so may have more reads in flight.
            fullest = replace(self, samples=self.samples * sum(each.ranks for each in hosts))
            most = int(host.memory_bytes // (RANK_BYTES + fullest.size_bytes))
            ways = [
                f"Put at most {counted(most, 'rank')} on such a host."
                if most
                else "Use hosts with more memory."
            ]
        if keys := next((keys for keys in self._lighter() if self.changed(keys).fits(hosts)), None):
            ((key, value),) = keys.items()
            start = "Or model" if ways else "Model"
            ways.append(f"{start} a lighter loader, with --params {key}={value}.")
        raise ConfigError(problem, " ".join(ways) or "Lower reader.read_threads.")

    def _lighter(self) -> Iterator[dict[str, int]]:
        """Changes of one key each, the smallest of each key first."""
        reading = self.reading
        window = "prefetch_workers" if reading.fetching == "row-groups" else "prefetch_window"
        for key, value, least in (
            (f"storage.storage_options.{window}", reading.window, 1),
            ("reader.read_threads", self.workload.reader.read_threads, 1),
            (
                "reader.transfer_size",
                1 << reading.request_bytes.bit_length(),
                _LEAST_TRANSFER_BYTES,
            ),
        ):
            while (value := value // 2) >= least:
                yield {key: value}


def _may_drop(workload: Workload, reading: Reading) -> bool:
    """Whether the format looks at no more than the ends of what the loader asks for."""
    if workload.dataset.format == "parquet":
        return not workload.reader.verify
    is_whole = reading.whole_files or bool(reading.ranges_at_once)
    return reading.objects and is_whole and may_drop_whole_files(workload)


def _request_bytes(workload: Workload, reading: Reading) -> int:
    """The largest that each lane is likely to meet."""
    dataset = workload.dataset
    spread = 1 + 2 * dataset.record_length_bytes_stdev / dataset.sample_bytes
    share = samples_per_read(workload, reading) / dataset.num_samples_per_file
    if reading.fetching == "row-groups" or reading.whole_files:
        return min(reading.request_bytes, math.ceil(usual_file_bytes(workload) * share * spread))
    return reading.request_bytes
