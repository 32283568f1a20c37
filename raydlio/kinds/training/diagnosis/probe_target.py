"""What the probe reads after training: the dataset's files, in the loader's own requests."""

from __future__ import annotations

from collections.abc import Iterator

from raydlio.dataset.shards import Piece, Shard
from raydlio.kinds.training.loaders.reader import PieceReader, cut
from raydlio.kinds.training.rank import Trainer
from raydlio.rank.context import RankContext
from raydlio.rank.probe import Target
from raydlio.storage.base import Lane


class Pieces(Target[Piece]):
    def __init__(self, reader: PieceReader, shard: Shard, parts: int) -> None:
        super().__init__(reader.storage)
        self._reader, self._shard = reader, shard
        self._most_samples = -(-shard.samples // parts)

    def tasks(self) -> Iterator[Piece]:
        for piece in self._reader.tasks(self._shard):
            yield from cut(piece, range(piece.first, piece.file_samples, self._most_samples))

    def move(self, task: Piece, lane: Lane) -> Iterator[object]:
        return self._reader.fetch(task, lane)

    def key(self, task: Piece) -> str:
        return task.key

    def prepare(self, context: RankContext) -> None:
        self._reader.begin_epoch()


def aim_at_shard(context: RankContext, parts: int, shard: Shard) -> None:
    """Few files are cut into this many parts, so that no two lanes read the same bytes."""
    context.state[Target] = Pieces(context.state[Trainer].reader, shard, parts)
