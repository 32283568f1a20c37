"""Reading at full speed, outside the timing, to see what more reads in flight would bring."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

from raydlio.dataset.shards import Piece, Shard
from raydlio.kinds.training.loaders.reader import PieceReader, cut
from raydlio.kinds.training.rank import Trainer
from raydlio.kinds.training.read_plan import Reading
from raydlio.metrics.usage import CpuCounters
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import CpuMeter, StorageMeter
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane


@dataclass(frozen=True, kw_only=True)
class Burst:
    files: int
    """Those opened, each as often as it was."""
    reread: bool
    """Whether the probe had come round to files that it had read before."""
    bytes_read: int
    bytes_from_storage: int | None
    cpu: CpuCounters


class _Rounds:
    """Each burst goes on where the last stopped, and starts over only at the shard's end."""

    def __init__(self, reader: PieceReader, shard: Shard, parts: int) -> None:
        self._reader, self._shard = reader, shard
        self._most_samples = -(-shard.samples // parts)
        self._pieces = self._round()
        self.started_over = False

    def until(self, deadline: float) -> Iterator[Piece]:
        while perf_counter() < deadline:
            if piece := next(self._pieces, None):
                yield piece
            else:
                self._pieces, self.started_over = self._round(), True

    def _round(self) -> Iterator[Piece]:
        for piece in self._reader.tasks(self._shard):
            yield from cut(piece, range(piece.first, piece.file_samples, self._most_samples))


def begin_probe(context: RankContext, parts: int, shard: Shard) -> None:
    """Few files are cut into this many parts, so that no two lanes read the same bytes."""
    context.state[_Rounds] = _Rounds(context.state[Trainer].reader, shard, parts)


def read_flat_out(context: RankContext, reading: Reading, seconds: float) -> Burst:
    """Start reads for this long, then let those under way arrive. A burst may end inside a file."""
    reader: PieceReader = context.state[Trainer].reader

    def read(piece: Piece, lane: Lane, deadline: float) -> None:
        for _ in reader.fetch(piece, lane):
            if perf_counter() > deadline:
                break

    return _burst(context, reading, seconds, read)


def look_up_flat_out(context: RankContext, reading: Reading, seconds: float) -> Burst:
    """The same with no data to move: open each file, or ask for the first byte of each object."""
    storage = context.state[Trainer].reader.storage

    def look_up(piece: Piece, lane: Lane, deadline: float) -> None:
        with storage.open(piece.key, lane) as source:
            if reading.objects:
                source.read(0, 1)

    return _burst(context, reading, seconds, look_up)


def _burst(
    context: RankContext,
    reading: Reading,
    seconds: float,
    work: Callable[[Piece, Lane, float], None],
) -> Burst:
    reader: PieceReader = context.state[Trainer].reader
    rounds: _Rounds = context.state[_Rounds]
    lanes = [Lane(reading.request_bytes) for _ in range(reading.reads_in_flight)]
    context.activity.begin("probe", lanes=lanes, root=reader.storage.root)
    reader.begin_epoch()
    storage, cpu = StorageMeter(reader.storage), CpuMeter()
    context.meet()
    cpu.start()
    deadline = perf_counter() + seconds
    for_each(
        rounds.until(deadline),
        lambda piece, lane: work(piece, lane, deadline),
        context.activity,
        at_exit=cpu.count_reader,
    )
    bytes_read = sum(lane.bytes_read for lane in lanes)
    return Burst(
        files=context.activity.done,
        reread=rounds.started_over,
        bytes_read=bytes_read,
        bytes_from_storage=storage.bytes_from_storage(bytes_read),
        cpu=cpu.counters(),
    )
