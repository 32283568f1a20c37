"""What `kvcache` returns. Its fields, except the tables, are the keys of `result.json`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.metrics.latency import Latency
from raydlio.results.base import RunResult, table_field


@dataclass(frozen=True, kw_only=True)
class TimeToFirstToken:
    """From each request's scheduled arrival. An unserved request counts with the time it waited."""

    mean_s: float
    p50_s: float
    p90_s: float
    p99_s: float
    max_s: float


@dataclass(frozen=True, kw_only=True)
class Reuse:
    """In chunks. `repeated` is the sum of `hit` and the four causes of a miss."""

    repeated: int
    """The hits of a perfect cache."""
    hit: int
    being_written: int
    evicted: int
    not_visible: int
    """Written and not evicted, yet the storage did not show them whole."""
    unserved: int
    due: int = 0
    """Repeated chunks, not evicted, that the storage had had 1.5 s or more to take."""
    late: int = 0
    """Those of them that were missed."""
    repeated_blocks: int | None = None
    """Of a Mooncake trace, if its blocks of 512 tokens are whole chunks and all layers are read."""
    partial: int | None = None
    """The chunks of those blocks that a prompt did not fill, and so were never stored."""


@dataclass(frozen=True, kw_only=True)
class KvCacheFigures:
    """Counts are 0, and the rest None, unless the run completed."""

    requests: int = 0
    """Those that were served."""
    unserved_requests: int = 0
    input_tokens: int = 0
    hit_tokens: int = 0
    memory_hit_tokens: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    evicted_chunks: int = 0
    """This and the next two count files, of which a chunk may have several."""
    half_written_chunks: int = 0
    """Look-ups that found a file of the wrong size. Each was a miss."""
    unwritten_chunks: int = 0
    """Dropped, since they still awaited their write when the run gave up."""
    duration_s: float | None = None
    """Until the last write was complete."""
    write_backlog_s: float | None = None
    """From the last first token until then."""
    requests_per_s: float | None = None
    hit_percent: float | None = None
    read_bytes_per_s: float | None = None
    """Until the last request had its first token."""
    write_bytes_per_s: float | None = None
    """Until the last write was complete."""
    ttft: TimeToFirstToken | None = None
    mean_stage_s: dict[str, float] | None = None
    """The mean time to first token, by stage."""
    load_bytes_per_s: float | None = None
    """How fast a request with hits got them, its look-ups included."""
    reading_speedup: float | None = None
    """The time to recompute the chunks that were read, over the time to load them."""
    reading_beat_recomputing: bool | None = None
    break_even_bytes_per_s: float | None = None
    accelerator_busy_percent: float | None = None
    cached_percent: float | None = None
    """Of the bytes read, from the clients' memory. None where the filesystem does not tell."""
    reuse: Reuse | None = None
    read_latency: Latency | None = None
    """Of whole files, as is the next."""
    write_latency: Latency | None = None


@dataclass(frozen=True, kw_only=True)
class KvCacheResult(RunResult):
    kind: Literal["kvcache"] = "kvcache"
    model: str
    cache_dir: str
    plan: KvCachePlan
    kvcache: KvCacheFigures
    retries: int
    requests: Any = table_field("rank start_s ttft_s served input_tokens hit_tokens")
    """A row for each request."""
    operations: Any = table_field("rank lane operation start_s duration_s bytes file")
    """A random sample of the files' reads and writes."""
