"""Chunks that the storage acknowledged and did not keep.

A lost chunk is only a miss, and recomputing may be quicker than reading. So it must be looked for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from raydlio.errors import StorageError
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.rank import RankRecord
from raydlio.kinds.kvcache.recipe import CacheContent
from raydlio.metrics.progress import Progress
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, join_key
from raydlio.units import counted

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_THREADS = 16
_READ_BACK = 64  # Chunks of each rank.


def kept_chunks(records: Sequence[RankRecord]) -> list[Counter[int]]:
    """For each rank, how often it wrote each file that no rank has evicted."""
    evicted = {chunk for record in records for chunk, _ in record.traffic.evicted}
    return [Counter(c for c, _ in r.traffic.written if c not in evicted) for r in records]


def require_all_kept(
    group: RankGroup, folder: str, plan: KvCachePlan, records: Sequence[RankRecord]
) -> None:
    """Each rank asks for its own chunks, which no cache of another host's listing can hide."""
    kept = kept_chunks(records)
    stage = Progress("checking that the chunks were kept", total=sum(map(len, kept)), unit="files")
    own_of = dict(zip(plan.leaders, kept, strict=True))
    gone = group.all(
        _missing,
        folder,
        plan,
        ranks=plan.leaders,
        per_rank_args=lambda rank: [list(own_of[rank])],
        stage=stage,
    )
    # A rank writes a chunk again only if it is not there.
    lost = {c for own in gone for c in own} | {c for own in kept for c, n in own.items() if n > 1}
    if lost:
        total = len({chunk for own in kept for chunk in own})
        raise StorageError(
            f"the storage lost {len(lost):,} of {counted(total, 'file')} that it had "
            f"acknowledged, such as {join_key(folder, plan.key(min(lost)))}",
            "Check the storage, and any cache before it, for lost writes; and that no other "
            "program deletes files there.",
        )


def _missing(
    context: RankContext, folder: str, plan: KvCachePlan, chunks: Sequence[int]
) -> list[int]:
    storage, missing = context.open_storage(folder), []
    content = CacheContent(storage, plan.piece_bytes)
    sampled = set(chunks[:: -(-len(chunks) // _READ_BACK) or 1])
    context.activity.begin("checking the chunks", 0, [Lane(0) for _ in range(_THREADS)], folder)

    def check(chunk: int, lane: Lane) -> None:
        lane.key, lane.busy_since = plan.key(chunk), perf_counter()
        if storage.size(lane.key) != plan.chunk_bytes:
            missing.append(chunk)
        elif chunk in sampled:  # A run may read none of what it wrote.
            content.check_end(lane.key, plan.chunk_bytes, lane)
        lane.finish(0)

    for_each(chunks, check, context.activity)
    return missing
