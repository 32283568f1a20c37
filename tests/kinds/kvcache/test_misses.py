"""A miss is never a gain, on made-up records of a cache that loses chunks."""

import random

import pytest

from raydlio.kinds.kvcache.figures import figures_of
from raydlio.kinds.kvcache.plan import plan_kvcache
from raydlio.kinds.kvcache.rank import RankRecord, Served
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.kinds.kvcache.shortfalls import shortfalls
from raydlio.kinds.kvcache.store import Traffic
from raydlio.metrics.reads import ReadCounters

PLAN, SCHEDULE = plan_kvcache(KvCacheSettings(model="llama3.1-8b", num_accelerators=1, duration=40))


def served(lost):
    """Reading a chunk takes ten times as long as computing it."""
    rows = []
    for request, repeated in zip(SCHEDULE.requests, SCHEDULE.repeated, strict=True):
        hits = next((i for i, c in enumerate(request.chunks[:repeated]) if c in lost), repeated)
        stages = {"read_s": 0.01 * hits, "prefill_s": 0.001 * (len(request.chunks) - hits)}
        stages["matched_tokens"] = 256 * hits
        ttft_s, tokens = stages["read_s"] + stages["prefill_s"], request.input_tokens
        rows.append(Served(request.at_s, ttft_s, tokens, True, 256 * hits, **stages))
    record = RankRecord(
        requests=rows,
        traffic=Traffic(read=sum(row.hit_tokens for row in rows) // 256),
        reads=ReadCounters(),
        writes=ReadCounters(),
        duration_s=40,
        cpu_s=0,
        bytes_from_storage=None,
        retries=0,
    )
    return figures_of(PLAN, SCHEDULE, [record])


@pytest.mark.parametrize("seed", range(10))
def test_losing_more_chunks_never_improves_the_verdict(seed):
    chunks = sorted({chunk for request in SCHEDULE.requests for chunk in request.chunks})
    random.Random(seed).shuffle(chunks)
    runs = [served(set(chunks[: round(share * len(chunks))])) for share in (0, 0.01, 0.1, 0.8, 1)]
    falls_short = [bool(shortfalls(PLAN, figures)) for figures in runs]
    assert falls_short == sorted(falls_short) and (falls_short[0], falls_short[3]) == (False, True)
    late = [figures.reuse.late for figures in runs]
    assert late == sorted(late) and runs[-1].ttft.p99_s < runs[0].ttft.p99_s
