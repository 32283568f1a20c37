"""The layout of a checkpoint that the user has: its files' names and sizes, and DCP's ranges."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from raydlio.config.schema import Parallelism
from raydlio.kinds.checkpoint.archives import OVERHEAD_BYTES
from raydlio.kinds.checkpoint.layout import CheckpointFile, FileRead, Layout, overlapping, whole
from raydlio.kinds.checkpoint.original import Original
from raydlio.kinds.checkpoint.pieces import Pieces, reads_of
from raydlio.units import natural_order

_DCP_FILE = re.compile(r"(?:.*/)?__(\d{1,6})_\d+\.distcp", re.DOTALL)
_NAMES_A_RANK = re.compile(r"(?i)rank[-_=]?\d|model_states-\d|\.distcp$")
_NUMBER = re.compile(r"(\d{1,18})", re.ASCII)


def ranks_that_saved(original: Original) -> int:
    """As far as the files' names tell."""
    numbers = [int(found[1]) for key in original.sizes if (found := _DCP_FILE.fullmatch(key))]
    if numbers:
        return 1 + max(numbers)
    families = _families(list(original.sizes))
    return max((len(keys) for keys in families if _NAMES_A_RANK.search(keys[0])), default=1)


class _Table(NamedTuple):
    pieces: Pieces
    stage: int
    owned: dict[int, int]
    """The column that each rank saved, if every rank of the stage saved one."""


@dataclass(frozen=True, kw_only=True)
class LikeLayout(Layout):
    name = "like"
    original: Original
    ranks: int
    split: Parallelism
    scale: float

    @cached_property
    def indexes(self) -> Sequence[CheckpointFile]:
        return [CheckpointFile(key, self.original.sizes[key]) for key in self.original.indexes]

    @property
    def source(self) -> str:
        return self.original.location

    def files(self, rank: int) -> list[CheckpointFile]:
        return self._by_rank[rank]

    def reads(self, rank: int, ranks: int) -> list[FileRead]:
        reads = reads_of(self._wanted(rank, ranks), self._indexed[1])
        for family, first in self._others:
            if not _NAMES_A_RANK.search(family[0].name):  # Nothing tells who else would read it.
                reads += whole(family[(rank - first) % ranks :: ranks])
            else:
                reads += whole([family[i] for i in _needed(len(family), self._savers, rank, ranks)])
        return reads

    def describe(self) -> dict[str, Any]:
        listing = repr(self.original.sizes).encode(errors="replace")
        return {
            "checkpoint.layout": self.name,
            "ranks": self.ranks,
            "checkpoint.scale": self.scale,
            "the files' digest": blake2b(listing, digest_size=6).hexdigest(),
        }

    @cached_property
    def _savers(self) -> int:
        return ranks_that_saved(self.original)

    @cached_property
    def _by_rank(self) -> list[list[CheckpointFile]]:
        files: list[list[CheckpointFile]] = [[] for _ in range(self.ranks)]
        for file in self._indexed[1]:
            files[_saver_of(file.name) % self.ranks].append(file)
        for family, first in self._others:
            for place, file in enumerate(family, first):
                files[place % self.ranks].append(file)
        return files

    @cached_property
    def _others(self) -> list[tuple[list[CheckpointFile], int]]:
        """The families of files that no index lists, each with the rank that gets its first."""
        sizes = self.original.sizes
        listed = {*self.original.indexes, *(file.name for file in self._indexed[1])}
        found, dealt = [], 0
        for keys in _families([key for key in sizes if key not in listed]):
            is_ranked = bool(_NAMES_A_RANK.search(keys[0]))
            family = [CheckpointFile(key, self.scaled(sizes[key])) for key in keys]
            found.append((family, 0 if is_ranked else dealt))
            dealt += 0 if is_ranked else len(keys)
        return found

    @cached_property
    def _indexed(self) -> tuple[list[_Table], list[CheckpointFile]]:
        """The tensors' tables, and the files that they lie in."""
        edges: dict[str, set[int]] = {}
        for file, offset, length in (p for pieces in self.original.tensors for p in pieces):
            edges.setdefault(file, {0, self.original.sizes[file]}).update((offset, offset + length))
        files, moved = list[CheckpointFile](), {}
        for name in sorted(edges, key=natural_order):
            old = np.array(sorted(edges[name]), np.int64)
            lengths = np.diff(old)
            lengths -= ((lengths - OVERHEAD_BYTES).clip(0) * (1 - self.scale)).astype(np.int64)
            lengths = lengths if len(lengths) else np.ones(1, np.int64)
            new = dict(zip(old.tolist(), [0, *np.cumsum(lengths).tolist()], strict=False))
            moved[name] = len(files), _saver_of(name), new
            files.append(CheckpointFile(name, int(lengths.sum()), lengths))
        in_stage = max(1, self._savers // self.split.pipeline)
        rows: dict[tuple[int, int, tuple[int, ...]], list[tuple[int, list[list[int]]]]] = {}
        for order, pieces in enumerate(self.original.tensors):
            row, savers = [], []
            for file, offset, length in pieces:
                number, saver, new = moved[file]
                row.append([number, new[offset], new[offset + length] - new[offset]])
                savers.append(saver)
            stage = min(savers[0] // in_stage, self.split.pipeline - 1)
            owners = tuple(savers) if len(set(savers)) == len(savers) == in_stage else ()
            rows.setdefault((stage, len(pieces), owners), []).append((order, row))
        tables = []
        for (stage, _, owners), own in rows.items():
            columns = np.array([row for _, row in own], np.int64).transpose(2, 0, 1)
            table = Pieces(np.array([order for order, _ in own]), *columns)
            tables.append(_Table(table, stage, {rank: at for at, rank in enumerate(owners)}))
        return tables, files

    def _wanted(self, rank: int, ranks: int) -> Iterator[tuple[Pieces, Sequence[int]]]:
        saved_stages = self.split.pipeline
        stages = math.gcd(saved_stages, ranks)
        own_stage, place = divmod(rank, ranks // stages)
        for pieces, stage, owned in self._indexed[0]:
            if ranks == self._savers and rank in owned:
                yield pieces, [owned[rank]]
            elif stage * stages // saved_stages == own_stage:
                count, savers = pieces.file.shape[1], self._savers // saved_stages
                yield pieces, _needed(count, savers, place, ranks // stages)


def _needed(pieces: int, savers: int, rank: int, ranks: int) -> range:
    """Of something that was saved in so many pieces. With fewer pieces than ranks that saved, it
    was replicated, and every replica reads it again."""
    shares = ranks if pieces >= savers else math.gcd(pieces, ranks)
    return overlapping(rank % shares, shares, pieces)


def _saver_of(name: str) -> int:
    return int(found[1]) if (found := _DCP_FILE.fullmatch(name)) else 0


def _families(keys: Sequence[str]) -> list[list[str]]:
    """Names that differ only in their numbers, in the order of those numbers."""
    families: dict[str, list[str]] = {}
    for key in sorted(keys, key=natural_order):
        families.setdefault(_NUMBER.sub("#", key), []).append(key)
    return list(families.values())
