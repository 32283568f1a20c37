"""One order of use for the whole cache, with no traffic between the ranks.

The schedule says when each prefix is asked for, on whichever engine. So before the run, the driver
gives each engine the times of all requests for the prefixes that it may come to write.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raydlio.kinds.kvcache.prompt_files import PromptFiles
from raydlio.kinds.kvcache.requests import Request, Schedule

_STEPS = 2000  # A prefix that all use, such as a system prompt, is noted at most this often.


class Uses(NamedTuple):
    """In order of time."""

    at_s: array[float]
    last_chunks: array[int]
    """Each stands for the prefix that ends with it."""

    @classmethod
    def none(cls) -> Uses:
        return cls(array("d"), array("Q"))


def uses_by_engine(schedule: Schedule, engines: int) -> list[Uses]:
    """Request n goes to engine n modulo `engines`."""
    requests = schedule.requests
    asked_on: dict[int, int] = defaultdict(int)  # A bit for each engine.
    for number, request in enumerate(requests):
        for chunk in request.chunks:
            asked_on[chunk] |= 1 << number % engines
    uses = [Uses.none() for _ in range(engines)]
    step_s, noted_at = requests[-1].at_s / _STEPS, dict[int, float]()
    for request, hits in zip(requests, schedule.repeated, strict=True):
        told = 0
        for chunk in reversed(request.chunks[:hits]):  # A shorter prefix has more engines.
            if asked_on[chunk] == told:
                continue
            told = asked_on[chunk]
            if request.at_s >= noted_at.get(chunk, -step_s) + step_s:
                noted_at[chunk] = request.at_s
                for engine in _bits(told):
                    uses[engine].at_s.append(request.at_s)
                    uses[engine].last_chunks.append(chunk)
    return uses


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (bit := mask.bit_length() - 1)
        mask ^= 1 << bit


class OwnFiles:
    """The files that one engine wrote, by when any engine last asked for them."""

    def __init__(self, files: PromptFiles, requests: Sequence[Request], uses: Uses) -> None:
        self._files, self._uses, self._next = files, uses, 0
        self._order: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        ends = set(uses.last_chunks)
        self._prefixes = {
            chunk: (request.chunks, length)
            for request in (requests if ends else ())
            for length, chunk in enumerate(request.chunks, 1)
            if chunk in ends
        }

    def __len__(self) -> int:
        return len(self._order)

    def add(self, file: int, now_s: float) -> None:
        self._catch_up(now_s)
        self._order[file] = None
        self._order.move_to_end(file)

    def pop_oldest(self, now_s: float) -> int:
        self._catch_up(now_s)
        return self._order.popitem(last=False)[0]

    def _catch_up(self, now_s: float) -> None:
        times, last_chunks = self._uses
        while self._next < len(times) and times[self._next] <= now_s:
            used = self._files.to_read(*self._prefixes[last_chunks[self._next]])
            for file in reversed(used):  # So a prefix is evicted after what follows it.
                if file in self._order:
                    self._order.move_to_end(file)
            self._next += 1
