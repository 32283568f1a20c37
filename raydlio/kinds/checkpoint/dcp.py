"""The files of torch.distributed.checkpoint (DCP) with its default planner and writer.

Each rank saves one file, which holds a `torch.save` archive for each of its pieces of tensors. A
piece that several ranks hold is saved once. A restoring rank reads every piece that overlaps its
own, whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from raydlio.config.schema import Parallelism
from raydlio.kinds.checkpoint.archives import INDEX_NAME, SETTING_BYTES, archive_bytes
from raydlio.kinds.checkpoint.layout import (
    CheckpointFile,
    FileRead,
    Integers,
    Layout,
    Totals,
    overlapping,
)
from raydlio.kinds.checkpoint.pieces import Pieces, reads_of
from raydlio.kinds.checkpoint.tensors import COLUMNS, ROWS, Tensor, stages_of

# `.metadata` is a pickle. These are fitted to the ones that torch 2.13 writes.
_INDEX_BYTES, _INDEX_BYTES_A_TENSOR, _INDEX_BYTES_A_PIECE, _NAMES_A_TENSOR = 1000, 46, 181, 2


class _Cut(NamedTuple):
    """All that decides who holds which piece of a tensor."""

    rows: int
    columns: int
    item_bytes: int
    split: int | None
    is_sharded: bool
    stage: int


@dataclass
class _Group:
    """Tensors that are cut alike."""

    boxes: Integers
    """A row for each piece: its first row and column, and those that it ends before."""
    holders: list[list[int]]
    data_bytes: Integers
    order: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class DcpLayout(Layout):
    name = "dcp"
    tensors: Sequence[Tensor]
    ranks: int
    split: Parallelism
    scale: float
    shard_group: int
    """The copies that divide the state among them. 0 is all of them."""

    @property
    def parameters(self) -> int:
        is_counted = any(each.layer is not None and each.columns > 1 for each in self.tensors)
        return is_counted * sum(t.rows * t.columns for t in self.tensors if t.part == "model")

    @cached_property
    def indexes(self) -> Sequence[CheckpointFile]:
        names = sum(len(tensor.name) for tensor in self.tensors)
        size_bytes = (
            _INDEX_BYTES
            + _NAMES_A_TENSOR * names
            + _INDEX_BYTES_A_TENSOR * len(self.tensors)
            + _INDEX_BYTES_A_PIECE * sum(pieces.file.size for pieces in self._saved[0].values())
        )
        return [CheckpointFile(INDEX_NAME, size_bytes)]

    def files(self, rank: int) -> list[CheckpointFile]:
        return [file] if (file := self._saved[1][rank]).size_bytes else []

    def reads(self, rank: int, ranks: int) -> list[FileRead]:
        return reads_of(self._wanted(rank, ranks), self._saved[1])

    def restore_bytes(self, ranks: int) -> int:
        sums = {id(pieces): pieces.length.sum(0) for pieces in self._saved[0].values()}
        wanted = (each for rank in range(ranks) for each in self._wanted(rank, ranks))
        tensor_bytes = sum(int(sums[id(pieces)][columns].sum()) for pieces, columns in wanted)
        return tensor_bytes + ranks * self.indexes[0].size_bytes

    def held_bytes(self, rank: int) -> int:
        """`async_save` copies a rank's whole state, also the pieces that another rank will save."""
        return int(self._held_bytes[rank])

    def totals(self) -> Totals:
        is_model = np.array([tensor.part == "model" for tensor in self.tensors])
        tables = self._saved[0].values()
        model_bytes = sum(int(each.length[is_model[each.order]].sum()) for each in tables)
        totals = super().totals()
        others = totals.size_bytes - model_bytes - self.indexes[0].size_bytes
        return totals._replace(model_bytes=model_bytes, optimizer_bytes=others)

    def describe(self) -> dict[str, Any]:
        return {
            "checkpoint.layout": self.name,
            "ranks": self.ranks,
            "checkpoint.scale": self.scale,
            "checkpoint.shard_group": self.shard_group,
            **{f"model.parallelism.{key}": value for key, value in vars(self.split).items()},
            "the tensors' digest": blake2b(repr(self.tensors).encode(), digest_size=6).hexdigest(),
        }

    @cached_property
    def _cuts(self) -> list[_Cut]:
        zero_stage, stages = self.split.zero_stage, stages_of(self.tensors, self.split.pipeline)
        return [
            _Cut(
                *tensor[1:5],
                tensor.is_sharded and zero_stage >= (3 if tensor.part == "model" else 1),
                stage,
            )
            for tensor, stage in zip(self.tensors, stages, strict=True)
        ]

    @cached_property
    def _groups(self) -> dict[_Cut, _Group]:
        """Without the tensors of stages that a subset leaves out."""
        groups: dict[_Cut, _Group] = {}
        for order, cut in enumerate(self._cuts):
            if cut not in groups:
                groups[cut] = self._group(cut)
            groups[cut].order.append(order)
        return {cut: group for cut, group in groups.items() if group.holders}

    def _group(self, cut: _Cut) -> _Group:
        holders: dict[tuple[int, int, int, int], list[int]] = {}
        for first in range(cut.stage * self.split.tensor, self.ranks, self.model_ranks):
            for rank in range(first, min(first + self.split.tensor, self.ranks)):
                holders.setdefault(self._box(cut, self.split, rank), []).append(rank)
        holders = dict(sorted(holders.items()))
        boxes = np.array(list(holders), np.int64).reshape(-1, 4)
        items = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        data_bytes = np.round(items * cut.item_bytes * self.scale).astype(np.int64)
        return _Group(boxes, list(holders.values()), data_bytes)

    def _box(self, cut: _Cut, split: Parallelism, rank: int) -> tuple[int, int, int, int]:
        copy, part = rank // (split.tensor * split.pipeline), rank % split.tensor
        rows, columns = range(cut.rows), range(cut.columns)
        if cut.split == ROWS:
            rows = _chunk(rows, split.tensor, part)
        elif cut.split == COLUMNS:
            columns = _chunk(columns, split.tensor, part)
        if cut.is_sharded:
            is_grouped = self.shard_group and not split.data % self.shard_group
            shards = self.shard_group if is_grouped else split.data
            rows = _chunk(rows, shards, copy % shards)
        if not (rows and columns):
            return cut.rows, cut.columns, cut.rows, cut.columns
        return rows.start, columns.start, rows.stop, columns.stop

    @cached_property
    def _held_bytes(self) -> Integers:
        held = np.zeros(self.ranks, np.int64)
        for group in self._groups.values():
            for holders, size_bytes in zip(group.holders, group.data_bytes, strict=True):
                held[holders] += size_bytes * len(group.order)
        return held

    @cached_property
    def _saved(self) -> tuple[dict[_Cut, Pieces], list[CheckpointFile]]:
        """Where each piece lies, and each rank's file."""
        savers, tables = self._savers(), dict[_Cut, Pieces]()
        for cut, group in self._groups.items():
            each = archive_bytes(group.data_bytes) if cut.item_bytes else np.int64(SETTING_BYTES)
            length = np.broadcast_to(each, savers[cut].shape)
            tables[cut] = Pieces(np.array(group.order), savers[cut], np.zeros_like(length), length)
        # Settings come first in a file, and then the tensors in the state dict's order.
        lengths, ends = [list[int]() for _ in range(self.ranks)], np.zeros(self.ranks, np.int64)
        rows = [(order, pieces, row) for pieces in tables.values() for row, order in _rows(pieces)]
        rows.sort(key=lambda each: (not self.tensors[each[0]].is_setting, each[0]))
        for _, pieces, row in rows:
            ranks, length = pieces.file[row], pieces.length[row]  # No rank has two of its pieces.
            pieces.offset[row] = ends[ranks]
            ends[ranks] += length
            for rank, size_bytes in zip(ranks.tolist(), length.tolist(), strict=True):
                lengths[rank].append(size_bytes)
        files = [
            CheckpointFile(f"__{rank}_0.distcp", sum(own), np.array(own, np.int64))
            for rank, own in enumerate(lengths)
        ]
        return tables, files

    def _savers(self) -> dict[_Cut, Integers]:
        """DCP goes through the ranks' pieces, rank by rank, and gives each new one to that one of
        its holders that has the fewest bytes so far."""
        savers: dict[_Cut, Integers] = {}
        firsts: list[dict[_Cut, int]] = [{} for _ in range(self.ranks)]
        for cut, group in self._groups.items():
            lowest = [holders[0] for holders in group.holders]
            savers[cut] = np.tile(np.array(lowest, np.int64), (len(group.order), 1))
            for piece, rank in enumerate(lowest):
                firsts[rank][cut] = piece
        loads = np.zeros(self.ranks, np.int64)
        for rank, own in enumerate(firsts):
            groups = [(cut, self._groups[cut], piece) for cut, piece in own.items()]
            if all(len(group.holders[piece]) == 1 for _, group, piece in groups):
                loads[rank] += sum(g.data_bytes[piece] * len(g.order) for _, g, piece in groups)
                continue
            items = [
                (order, row, savers[cut], piece, holders, int(group.data_bytes[piece]))
                for cut, group, piece in groups
                for holders in [np.array(group.holders[piece])]
                for row, order in enumerate(group.order)
            ]
            for _, row, table, piece, holders, size_bytes in sorted(items, key=lambda i: i[0]):
                table[row, piece] = saver = holders[loads[holders].argmin()]
                loads[saver] += size_bytes or 1
        return savers

    def _wanted(self, rank: int, ranks: int) -> Iterator[tuple[Pieces, Integers]]:
        """The saved pieces that one of so many restoring ranks needs."""
        if self.ranks < self.full_ranks:  # A subset's ranks share out what its ranks held.
            split, places = self.split, overlapping(rank, ranks, self.ranks)
        else:
            split, places = _regrouped(self.split, ranks), range(rank, rank + 1)
        for cut, pieces in self._saved[0].items():
            stage, boxes = (
                cut.stage * split.pipeline // self.split.pipeline,
                self._groups[cut].boxes,
            )
            own = [place for place in places if place // split.tensor % split.pipeline == stage]
            if own:
                wanted = np.array([self._box(cut, split, place) for place in own])[:, None]
                starts = np.maximum(boxes[:, :2], wanted[..., :2])
                overlaps = (starts < np.minimum(boxes[:, 2:], wanted[..., 2:])).all(2).any(0)
                yield pieces, np.flatnonzero(overlaps)


def _regrouped(split: Parallelism, ranks: int) -> Parallelism:
    """The same job on so many ranks. It keeps as much tensor and pipeline parallelism as fits."""
    tensor = math.gcd(split.tensor, ranks)
    pipeline = math.gcd(split.pipeline, ranks // tensor)
    return replace(split, tensor=tensor, pipeline=pipeline, data=ranks // tensor // pipeline)


def _chunk(whole: range, parts: int, part: int) -> range:
    """As `torch.chunk`, which may leave the last parts empty."""
    each = -(-len(whole) // parts)
    return whole[part * each : (part + 1) * each]


def _rows(pieces: Pieces) -> Iterator[tuple[int, int]]:
    return enumerate(pieces.order.tolist())
