"""Which samples each rank reads in an epoch.

The files, in the epoch's order, form one line of samples. Rank r takes the r-th run of
`steps * batch` of them, so runs are equal and disjoint, and only a run's two ends can cut a file.
In a scattered shard the line is a shuffle of all the samples, so every rank reads every file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.dataset.keys import PackedKeys
from raydlio.dataset.names import Names

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.dataset.own.catalog import Skipped

Indices = NDArray[np.uint64]

_ROUNDS = 8

_BLOCK_FILES = 8192  # Positions shuffled at once: amortizes numpy's overhead in little memory.
_BLOCK_SAMPLES = 2048  # Likewise, but each is turned into Python objects at once.
_NAMED_AT_ONCE = 64  # Faster than one name a read, and too few to delay the step loop.


@dataclass(frozen=True)
class Permutation:
    """A seeded shuffle of `range(size)`. Without a seed, the identity.

    It is computed, not stored: any part of it costs only that part's memory.
    """

    size: int
    seed: int | None = None

    def between(self, start: int, stop: int) -> Indices:
        """Where the positions `start` to `stop` lead."""
        values = np.arange(start, stop, dtype=np.uint64)
        if self.seed is None:
            return values
        keys = np.random.SFC64(self.seed % 2**64).random_raw(_ROUNDS)
        half_bits = max(2, ((self.size - 1).bit_length() + 1) // 2)
        values = _feistel(values, keys, half_bits)
        # The network permutes a power of four. Following each cycle until it is back in range
        # leaves a permutation of the range.
        outside = np.flatnonzero(values >= self.size)
        while outside.size:
            values[outside] = _feistel(values[outside], keys, half_bits)
            outside = outside[values[outside] >= self.size]
        return values


def _feistel(values: Indices, keys: Indices, half_bits: int) -> Indices:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
    joined: Indices = (left << shift) | right
    return joined


class Piece(NamedTuple):
    """Samples `first` to `first + samples` of a file that holds `file_samples`."""

    key: str
    first: int
    samples: int
    file_samples: int


class Sample(Piece):
    """One sample that was drawn from the whole dataset, so its `first` needs no further shuffle."""

    __slots__ = ()


_new_piece = partial(tuple.__new__, Piece)


@dataclass(frozen=True)
class PatternShard:
    names: Names
    order: Permutation
    samples_per_file: int
    start: int
    stop: int

    def __iter__(self) -> Iterator[Piece]:
        keys = chain.from_iterable(self._keys())
        if self.samples_per_file == 1:  # No Python step for each file, which may be small.
            return map(_new_piece, zip(keys, repeat(0), repeat(1), repeat(1)))
        return self._pieces(keys)

    @property
    def samples(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> Iterable[Piece]:
        """A run of its samples, counted from its first."""
        run = replace(self, start=self.start + start, stop=self.start + stop)
        return run if start < stop else ()

    def _keys(self) -> Iterator[list[str]]:
        each = self.samples_per_file
        last_file = -(-self.stop // each)
        for block in range(self.start // each, last_file, _BLOCK_FILES):
            indices = self.order.between(block, min(block + _BLOCK_FILES, last_file))
            for at in range(0, len(indices), _NAMED_AT_ONCE):
                yield list(self.names.keys(indices[at : at + _NAMED_AT_ONCE].tolist()))

    def _pieces(self, keys: Iterator[str]) -> Iterator[Piece]:
        each, position = self.samples_per_file, self.start
        for key in keys:
            first = position % each
            samples = min(each - first, self.stop - position)
            yield Piece(key, first, samples, each)
            position += samples


@dataclass(frozen=True)
class ListedShard:
    keys: PackedKeys
    ends: NDArray[np.int64]
    """The samples in each file and all files before it."""
    start: int
    samples: int

    def __iter__(self) -> Iterator[Piece]:
        position, stop = self.start, self.start + self.samples
        index = int(self.ends.searchsorted(position, "right"))
        begin = int(self.ends[index - 1]) if index else 0
        for key, end in zip(self.keys.starting_at(index), map(int, self.ends[index:]), strict=True):
            if position >= stop:
                return
            yield Piece(key, position - begin, min(end, stop) - position, end - begin)
            position = begin = end

    def between(self, start: int, stop: int) -> Iterable[Piece]:
        return replace(self, start=self.start + start, samples=min(stop, self.samples) - start)


RunShard = PatternShard | ListedShard


@dataclass(frozen=True)
class ScatteredShard:
    """A run of a shuffle of all the dataset's samples."""

    dataset: RunShard
    """All the files, whole."""
    order: Permutation
    start: int
    samples: int
    by_file: RunShard
    """The same rank's share, for a loader that takes whole files."""

    def __iter__(self) -> Iterator[Piece]:
        return self._samples_of(list(self.dataset))  # Not lazily, which would delay a read.

    def _samples_of(self, files: Sequence[Piece]) -> Iterator[Piece]:
        counts = np.fromiter((file.samples for file in files), np.int64, len(files))
        starts, stop = counts.cumsum() - counts, self.start + self.samples
        for at in range(self.start, stop, _BLOCK_SAMPLES):
            drawn = self.order.between(at, min(at + _BLOCK_SAMPLES, stop)).astype(np.int64)
            numbers = starts.searchsorted(drawn, "right") - 1
            places = drawn - starts[numbers]
            for number, place in zip(numbers.tolist(), places.tolist(), strict=True):
                yield Sample(files[number].key, place, 1, files[number].samples)

    def between(self, start: int, stop: int) -> Iterable[Piece]:
        return replace(self, start=self.start + start, samples=min(stop, self.samples) - start)


Shard = RunShard | ScatteredShard


@dataclass(frozen=True)
class PatternFiles:
    """The first `files` of a dataset with generated names."""

    names: Names
    files: int
    samples_per_file: int

    @property
    def samples(self) -> int:
        return self.files * self.samples_per_file

    def key(self, index: int) -> str:
        return self.names.key(index)

    def deal(self, samples_per_rank: int, seed: int | None) -> Callable[[int], RunShard]:
        order = Permutation(self.files, seed)
        return lambda rank: PatternShard(
            self.names,
            order,
            self.samples_per_file,
            rank * samples_per_rank,
            (rank + 1) * samples_per_rank,
        )


@dataclass(frozen=True)
class ListedFiles:
    """Files of any names: a table of `key` and `samples` (above 0) that only the driver keeps."""

    table: pa.Table
    exact: bool = True
    """False if counts are estimates, and the ranks must go by what they find in the files."""
    left_out: tuple[Skipped, ...] = ()
    miscounted: tuple[str, int] | None = None
    """An array file whose count is not the workload's, and that count."""

    @property
    def files(self) -> int:
        return len(self.table)

    @property
    def samples(self) -> int:
        return int(self.table["samples"].to_numpy().sum())

    def key(self, index: int) -> str:
        return str(self.table["key"][index].as_py())

    def deal(self, samples_per_rank: int, seed: int | None) -> Callable[[int], RunShard]:
        shuffle, order = Permutation(self.files, seed), np.empty(self.files, np.int64)
        for at in range(0, self.files, _BLOCK_FILES):
            order[at : at + _BLOCK_FILES] = shuffle.between(at, min(at + _BLOCK_FILES, self.files))
        ends = self.table["samples"].to_numpy()[order]
        np.cumsum(ends, out=ends)
        column = self.table["key"]
        keys = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

        def shard(rank: int) -> RunShard:
            start = rank * samples_per_rank
            low, high = np.searchsorted(ends, (start, start + samples_per_rank - 1), side="right")
            mine, before = slice(low, high + 1), int(ends[low - 1]) if low else 0
            packed = PackedKeys.of(keys, order[mine])
            return ListedShard(packed, ends[mine] - before, start - before, samples_per_rank)

        return shard


Files = PatternFiles | ListedFiles


def scatter(files: Files, samples_per_rank: int, seed: int | None) -> Callable[[int], Shard]:
    """As `files.deal`, but it shuffles the samples themselves."""
    dataset, order = files.deal(files.samples, None)(0), Permutation(files.samples, seed)
    by_file = files.deal(samples_per_rank, seed)
    return lambda rank: ScatteredShard(
        dataset, order, rank * samples_per_rank, samples_per_rank, by_file(rank)
    )
