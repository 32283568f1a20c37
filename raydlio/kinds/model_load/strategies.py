"""The ways in which engines read a model's files: vLLM's settings, and its defaults for them."""

from __future__ import annotations

import json
from typing import Literal, NamedTuple

from raydlio.units import MIB

Strategy = Literal["mmap", "eager", "prefetch", "all", "spans", "slices", "files"]
Choice = Literal[Strategy, "best"]

CACHED: tuple[Strategy, ...] = ("mmap", "eager", "prefetch")
"""These read through the page cache, and need a filesystem. The others stream."""
PREFETCH_THREADS, BUFFERED_READ_BYTES = 8, 16 * MIB
_PREFETCHED_ON = ("nfs", "nfs4", "lustre")
_PREFETCHED_SHARE = 0.9  # Of the available memory. vLLM does not prefetch a larger model.
_COPIED_BYTES = 2 * MIB  # At a time from a mapping. The kernel decides what the storage is asked.
# Run:ai's Model Streamer 0.18. On an object store it runs clients that each keep so many in flight.
_STREAMED_BYTES, _QUEUE_DEPTH, _CLIENTS, _REQUESTS_A_CLIENT = 8 * MIB, 64, 8, 22


class Reading(NamedTuple):
    concurrency: int
    """Reads in flight on each rank. With `prefetch`, the threads that read ahead."""
    request_bytes: int


def unconfigured(filesystem: str | None, model_bytes: int, available_bytes: int) -> Strategy:
    """What vLLM does when it is told nothing. An object store has no `filesystem`."""
    if filesystem is None:
        return "all"
    fits = model_bytes <= _PREFETCHED_SHARE * available_bytes
    return "prefetch" if filesystem in _PREFETCHED_ON and fits else "mmap"


def candidates(on_objects: bool, tensor_parallel: int) -> list[Strategy]:
    """All that vLLM offers there and that differ, beginning with one that is usually quick."""
    streaming: list[Strategy] = ["spans", "all"] if tensor_parallel > 1 else ["all"]
    return streaming if on_objects else [*streaming, "prefetch", "eager", "mmap"]


def reading(
    strategy: Strategy, concurrency: int | None, on_objects: bool, ranks_together: int
) -> Reading:
    """`ranks_together` are those of a replica on one host, which divide its queue with `spans`."""
    if strategy in CACHED:
        threads = (concurrency or PREFETCH_THREADS) if strategy == "prefetch" else 1
        return Reading(threads, BUFFERED_READ_BYTES if strategy == "eager" else _COPIED_BYTES)
    usual = max(1, _QUEUE_DEPTH // ranks_together) if strategy == "spans" else _QUEUE_DEPTH
    usual = _CLIENTS * _REQUESTS_A_CLIENT if on_objects else usual
    return Reading(concurrency or usual, _STREAMED_BYTES)


def vllm_flags(
    strategy: Strategy, concurrency: int | None, on_objects: bool, ranks_together: int
) -> str:
    """What makes `vllm serve` read in this way, if anything does."""
    if strategy in CACHED:
        flags = f"--safetensors-load-strategy {'lazy' if strategy == 'mmap' else strategy}"
        has_threads = concurrency and strategy == "prefetch"
        return f"{flags} --safetensors-prefetch-num-threads {concurrency}" if has_threads else flags
    if strategy in ("slices", "files"):
        return ""
    extra: dict[str, object] = {"distributed": True} if strategy == "spans" else {}
    if concurrency and on_objects:
        extra["concurrency"] = max(1, round(concurrency / _REQUESTS_A_CLIENT))
    elif concurrency:
        extra["concurrency"] = concurrency * (ranks_together if strategy == "spans" else 1)
    text = json.dumps(extra, separators=(",", ":"))
    return "--load-format runai_streamer" + f" --model-loader-extra-config '{text}'" * bool(extra)
