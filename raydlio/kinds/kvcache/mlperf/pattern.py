"""The three official options, and the users whose requests make up the load."""

from __future__ import annotations

import heapq
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raydlio.kinds.kvcache.mlperf.sizes import TOKEN_BYTES

Generation = Literal["none", "fast", "realistic"]
GENERATION_S = {"none": 0.0, "fast": 0.002, "realistic": 0.030}
"""For each output token."""
LONGEST_TOKENS = 25_000

# The ranges of each sort of user's context limit, output limit and think time.
_USERS = (
    ((512, 4096), (50, 200), (0.1, 0.5)),
    ((4096, LONGEST_TOKENS), (100, 500), (0.2, 1.0)),
    ((4096, 16_384), (200, 800), (0.3, 1.5)),
)
_CLASS_BOUNDS = (0.15, 0.5)  # Interactive, responsive, and then batch.
_CONTINUES, _MAX_TURNS = 0.8, 50
_PREFIX_SHARE, _PREFIX_TOKENS = 0.2, (5, 9, 6)
_DECODED_BELOW_TOKENS, _DECODE_BATCH = 10_000, 32
_MEAN_SHARE = 5 / 8  # A request has from a quarter of its user's limit to all of it.


@dataclass(frozen=True, kw_only=True)
class MlperfOption:
    number: int
    model: str
    users: int
    """Of each rank."""
    cpu_memory_gib: float
    writes_at_once: int
    """0 for no limit."""
    duration_s: float = 300.0
    generation: str = "none"
    multi_turn: bool = True
    prefixes: bool = True
    seed: int = 42
    tensor_parallel: int = 1
    """A rank keeps one GPU's share of each entry."""

    @property
    def token_bytes(self) -> int:
        return TOKEN_BYTES[self.model] // self.tensor_parallel

    @property
    def working_bytes(self) -> int:
        """One entry of the mean size for each user of a rank."""
        limit = sum(sum(context) / 2 for context, _, _ in _USERS) / len(_USERS)
        return round(self.users * limit * _MEAN_SHARE * self.token_bytes)


OPTIONS = (
    MlperfOption(number=1, model="llama3.1-8b", users=200, cpu_memory_gib=0, writes_at_once=16),
    MlperfOption(number=2, model="llama3.1-8b", users=100, cpu_memory_gib=4, writes_at_once=16),
    MlperfOption(
        number=3, model="llama3.1-70b-instruct", users=70, cpu_memory_gib=0, writes_at_once=4
    ),
)


class Conversation:
    __slots__ = ("name", "turns")

    def __init__(self, name: str) -> None:
        self.name, self.turns = name, 0

    def key(self, turn: int) -> str:
        return f"{self.name}_turn_{turn}.bin"


class Turn(NamedTuple):
    """Ordered as the queue serves them: by class, then by age."""

    priority: int
    at_s: float
    conversation: Conversation
    number: int
    context_tokens: int
    output_tokens: int
    decode_reads: int
    asks_for_prefix: bool
    """Prefixes are never stored, so that look-up is always a miss."""


def turns(option: MlperfOption, rank: int) -> Iterator[Turn]:
    """In order of arrival, without end. A user does not wait for an answer."""
    draw, users = random.Random(option.seed + rank), []
    for _ in range(option.users):
        (contexts, outputs, think_s), share = draw.choice(_USERS), draw.random()
        priority = sum(share >= bound for bound in _CLASS_BOUNDS)
        users.append(
            (priority, draw.randint(*contexts), draw.randint(*outputs), draw.uniform(*think_s))
        )
    draws = [random.Random(f"{option.seed + rank} {user}") for user in range(option.users)]
    due = sorted((user[3] * draws[n].uniform(0.8, 1.2), n) for n, user in enumerate(users))
    talks: dict[int, Conversation] = {}
    while True:
        at_s, user = due[0]
        priority, context_limit, output_limit, think = users[user]
        talk, own = talks.get(user), draws[user]
        if (
            not (talk and option.multi_turn and own.random() < _CONTINUES)
            or talk.turns >= _MAX_TURNS
        ):
            talk = talks[user] = Conversation(f"rank_{rank}/conv_{user}_{round(1000 * at_s)}")
        talk.turns += 1
        context = own.randint(context_limit // 4, context_limit)
        output = own.randint(output_limit // 4, output_limit)
        reads = 1 + -(-output // _DECODE_BATCH) if context < _DECODED_BELOW_TOKENS else 0
        if has_prefix := option.prefixes and draw.random() < _PREFIX_SHARE:
            context -= draw.choice(_PREFIX_TOKENS)
        yield Turn(priority, at_s, talk, talk.turns, context, output, reads, has_prefix)
        heapq.heapreplace(due, (at_s + think * own.uniform(0.8, 1.2), user))
