"""A rank's side: it reads the headers, and then its share of the tensors."""

from __future__ import annotations

import time
from collections.abc import Sequence
from time import perf_counter

from raydlio.metrics.reads import ReadCounters, ReadLog
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.bulk_reading import BulkRead, ByteRange, read_ranges
from raydlio.rank.context import RankContext
from raydlio.rank.recorder import Recorder


def load(
    context: RankContext,
    order: BulkRead,
    sampled: int,
    headers: Sequence[Sequence[ByteRange]],
    ranges: Sequence[ByteRange],
) -> tuple[RankTransfer, ReadCounters]:
    log = ReadLog(sampled, (context.rank,))
    recorder = Recorder(log, samples_host=False)
    recorder.start()
    try:
        part = read_ranges(context, order, ranges, log.append, first=headers)
    finally:
        recorder.stop()
    return part, log.counters(perf_counter() - (time.time() - part.started_unix_s))
