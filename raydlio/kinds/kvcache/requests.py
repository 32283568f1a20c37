"""Requests, the hashes that name their chunks, and a seeded model of conversations."""

from __future__ import annotations

import heapq
import random
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from raydlio.errors import UsageError

MAX_REQUESTS = 500_000
MAX_CHUNKS = 10_000_000

_SYSTEM_PROMPT_TOKENS = (512, 1024, 1536, 2048)
_FIRST_MESSAGE_TOKENS = (256, 4096)
_MESSAGE_TOKENS = (32, 512)
_ANSWER_TOKENS = (64, 512)
_THINK_S = (2.0, 10.0)
_GOES_ON = 0.8
_LONGEST_CONTEXT_TOKENS = 32_768


class Request(NamedTuple):
    at_s: float
    input_tokens: int
    chunks: array[int]
    """The hash of the prompt up to the end of each full chunk."""


@dataclass
class Schedule:
    requests: list[Request] = field(default_factory=list)
    repeated: list[int] = field(default_factory=list)
    """For each request, the chunks that it hits in a perfect cache."""
    duration_s: float = 0.0
    """Of a trace: the time that was read, so that a lull at its end counts."""
    repeated_blocks: int | None = None
    """Of a Mooncake trace: the blocks of 512 tokens whose id came before."""
    reuse: float | None = None
    """Of a trace with no prefixes: the share of its tokens that was assumed to repeat."""


def extend(chunks: array[int], text: object, count: int) -> None:
    """Add the hashes of `count` more chunks of this text. Each depends on all before it."""
    for _ in range(count):
        prefix = f"{chunks[-1] if chunks else ''} {text}".encode()
        chunks.append(int.from_bytes(blake2b(prefix, digest_size=8).digest()))


def schedule_of(requests: Iterable[Request]) -> Schedule:
    schedule, chunks = Schedule(), 0
    for request in requests:
        schedule.requests.append(request)
        chunks += len(request.chunks)
        if len(schedule.requests) > MAX_REQUESTS or chunks > MAX_CHUNKS:
            raise too_many()
    schedule.requests.sort(key=lambda request: request.at_s)
    return schedule


def too_many() -> UsageError:
    return UsageError(
        f"the run has over {MAX_REQUESTS:,} requests or {MAX_CHUNKS:,} chunks",
        "Shorten it with --duration, or lower --rate or --speedup.",
    )


def conversations(
    rate: float, duration_s: float, seed: int, chunk_tokens: int
) -> Iterator[Request]:
    """Arrivals are a Poisson process with exactly this rate.

    Each is the next turn of a conversation whose user has finished thinking, or else opens one.
    """
    if rate * duration_s > MAX_REQUESTS:
        raise too_many()
    draw = random.Random(seed)
    times = sorted(draw.uniform(0, duration_s) for _ in range(max(1, round(rate * duration_s))))
    waiting: list[tuple[float, int, int, array[int]]] = []
    for number, at_s in enumerate(times):
        if waiting and waiting[0][0] <= at_s:
            _, conversation, tokens, earlier = heapq.heappop(waiting)
            chunks, tokens = earlier[:], tokens + draw.randint(*_MESSAGE_TOKENS)
        else:
            conversation, chunks, tokens = number, array("Q"), draw.choice(_SYSTEM_PROMPT_TOKENS)
            extend(chunks, f"system prompt {tokens}", tokens // chunk_tokens)
            tokens += draw.randint(*_FIRST_MESSAGE_TOKENS)
        extend(chunks, f"conversation {conversation}", tokens // chunk_tokens - len(chunks))
        yield Request(at_s, tokens, chunks)
        tokens += draw.randint(*_ANSWER_TOKENS)
        if draw.random() < _GOES_ON and tokens < _LONGEST_CONTEXT_TOKENS:
            heapq.heappush(waiting, (at_s + draw.uniform(*_THINK_S), conversation, tokens, chunks))
