"""Shared prefixes for a trace that has only the times and lengths of its prompts."""

from __future__ import annotations

import random
from array import array
from collections.abc import Iterator, Sequence

from raydlio.kinds.kvcache.requests import Request, extend

DEFAULT_SHARE = 0.4
"""Near the 37% of Mooncake's trace of conversations."""
_LEAST_AGE_S = 2.0
_RECENT = 1000
_DRAWS = 8


def with_reuse(
    prompts: Sequence[Request], share: float, seed: int, chunk_tokens: int, speedup: float
) -> Iterator[Request]:
    """While under `share` of the tokens so far repeat, a prompt starts as an earlier one did.

    That one is the nearest in length of a few that are drawn from the recent ones. The two are
    the same up to the end of the shorter. `prompts` are in order of time.
    """
    draw = random.Random(seed)
    made: list[Request] = []
    old_enough = tokens = repeated = 0
    for number, (at_s, length, _) in enumerate(prompts):
        while (at_s - prompts[old_enough].at_s) * speedup >= _LEAST_AGE_S:
            old_enough += 1
        chunks, tokens = array("Q"), tokens + length
        if made and repeated < share * tokens:
            recent = range(max(0, old_enough - _RECENT), old_enough or number)
            drawn = [made[index] for index in draw.choices(recent, k=_DRAWS)]
            _, earlier = min((abs(each.input_tokens - length), i) for i, each in enumerate(drawn))
            shared = min(length, drawn[earlier].input_tokens)
            chunks, repeated = drawn[earlier].chunks[: shared // chunk_tokens], repeated + shared
        extend(chunks, f"request {number}", length // chunk_tokens - len(chunks))
        made.append(Request(at_s, length, chunks))
        yield made[-1]
