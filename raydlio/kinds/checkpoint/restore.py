"""Which of a run's ranks save and which restore, and what each host then reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from raydlio.kinds.checkpoint.layout import FileRead, Layout
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.bulk_reading import ByteRange


def places(count: int, ranks: int) -> list[int]:
    """The ranks of a run that act as a job of `count`. A smaller job still uses every host."""
    return [rank * ranks // count for rank in range(count)]


class Restore:
    """Lists are by the run's ranks, and are empty for one that does not restore."""

    def __init__(self, layout: Layout, count: int, rank_shift: int, hosts: Sequence[int]) -> None:
        """`hosts` has the index of each rank's host."""
        self._layout, self._hosts = layout, hosts
        self.places = places(count, len(hosts))
        self.reads: list[list[FileRead]] = [[] for _ in hosts]
        for rank, place in enumerate(self.places):
            self.reads[place] = layout.read_by((rank + rank_shift) % count, count)
        self.tended: list[dict[str, int]] = [{} for _ in hosts]
        """The sizes of the files that a rank checks and evicts. On a host, one rank has each."""
        self._distinct_bytes, self._read_bytes = Counter[int](), Counter[int]()
        for (host, name), readers in self._readers().items():
            rank, read = max(readers, key=lambda reader: reader[1].read_bytes)
            self.tended[rank][name] = read.size_bytes
            self._read_bytes[host] += sum(read.read_bytes for _, read in readers)
            self._distinct_bytes[host] += _distinct_bytes([read for _, read in readers])

    def share_saved_elsewhere(self) -> float:
        """Of the bytes read, the share that another host saved."""
        savers = enumerate(places(self._layout.ranks, len(self._hosts)))
        origin = {
            f.name: self._hosts[at] for rank, at in savers for f in self._layout.saved_by(rank)
        }
        size_bytes = sum(
            read.read_bytes
            for host, reads in zip(self._hosts, self.reads, strict=True)
            for read in reads
            if origin[read.name] != host
        )
        return size_bytes / self._read_bytes.total()

    def without_sharing(self, records: Sequence[RankTransfer]) -> list[RankTransfer]:
        """For judging the cache. What one rank has fetched, the others of its host find in memory,
        as a real job's do. So a rank counts as having fetched what its host did."""
        fetched = Counter[tuple[int, str]]()
        for record in records:
            fetched[self._hosts[record.rank], record.name] += record.bytes_from_storage or 0
        found = []
        for record in records:
            host = self._hosts[record.rank]
            is_shared = self._distinct_bytes[host] < self._read_bytes[host]
            if is_shared and record.bytes_from_storage is not None:
                share = min(1.0, fetched[host, record.name] / self._distinct_bytes[host])
                record = replace(record, bytes_from_storage=round(share * record.bytes))
            found.append(record)
        return found

    def probed_by(self, rank: int, checkpoint: str) -> Iterator[ByteRange]:
        """No two ranks of a host get the same bytes, since the second would find them cached."""
        host = self._hosts[rank]
        if self._distinct_bytes[host] == self._read_bytes[host]:
            sizes, own, count = self.tended[rank], 0, 1
        elif rank in self.places:
            others = [place for place in self.places if self._hosts[place] == host]
            sizes = {name: size for other in others for name, size in self.tended[other].items()}
            own, count = others.index(rank), len(others)
        else:
            return
        for name, size in sizes.items():
            yield ByteRange(f"{checkpoint}/{name}", own * size // count, (own + 1) * size // count)

    def _readers(self) -> dict[tuple[int, str], list[tuple[int, FileRead]]]:
        """By host and file."""
        readers: dict[tuple[int, str], list[tuple[int, FileRead]]] = {}
        for rank, reads in enumerate(self.reads):
            for read in reads:
                readers.setdefault((self._hosts[rank], read.name), []).append((rank, read))
        return readers


def _distinct_bytes(reads: Sequence[FileRead]) -> int:
    """Of one file."""
    tables = [read.archives for read in reads if read.archives is not None]
    if len(reads) == 1 or not tables:
        return reads[0].read_bytes
    archives = np.concatenate(tables)
    return int(archives[np.unique(archives[:, 0], return_index=True)[1], 1].sum())
