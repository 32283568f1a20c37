"""Carries the driver's requests to the ranks, with one call for each host.

The call goes to the host's first rank, which speaks for the others. A rank that cannot be heard
that way is asked itself. So a rank is held to be dead or silent only on its own evidence, whatever
has become of the first.
"""

from __future__ import annotations

import pickle
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray.exceptions import RayError

from raydlio.launch.ranks.calls import answers, send
from raydlio.launch.ranks.messages import MOST_RELAYED_BYTES, Parcel, Report, Reports, Request
from raydlio.launch.ranks.watchdog import RankStatus
from raydlio.rank.activity import Heartbeat

# Each costs the driver a connection, and all ranks may hold their GILs at once, as in an import.
_NEW_DETOURS_AT_ONCE = 64
_SHORT_TASK_S = 0.25  # However late an order is sent, such a task needs no second call.
_DETOUR_DELAY_S = 0.5  # The driver may take this long to see that a call is late.


@dataclass(eq=False, slots=True)
class _Call:
    actor: int
    ranks: list[int]
    stage: int
    due_at: float = 0.0
    """When its answer should come, at the latest."""
    reference: Any = None


class News(NamedTuple):
    rank: int
    beat: Heartbeat | None
    """Only of a rank at work on the present stage."""
    parcels: list[Parcel]
    """Those that are new."""
    reply: bytes | None


class Courier:
    def __init__(
        self, actors: Sequence[Any], leader_of: Sequence[int], statuses: Sequence[RankStatus]
    ) -> None:
        """It keeps each status's `asked_at`."""
        self._actors, self._leader_of, self._statuses = actors, leader_of, statuses
        self.awaited: set[int] = set()
        """The ranks whose answer to the present stage has not come."""
        self._stage = 0
        self._task: bytes | None = None
        self._undelivered: dict[int, bytes] = {}
        self._calls: dict[Any, _Call] = {}
        self._latest: list[_Call | None] = [None] * len(actors)
        self._received = [0] * len(actors)
        self._answered_at = [0.0] * len(actors)
        self._unheard: set[int] = set()
        """Ranks that are to be asked again."""
        self._apart: set[int] = set()
        """Ranks that their leader has said to ask directly."""
        self._late_leaders: set[int] = set()
        self._connected: set[int] = set()

    def order(self, task: bytes, own_arguments: Mapping[int, bytes]) -> None:
        """Begin a stage in which these ranks run a task. `ask` sends it."""
        self._begin(own_arguments)
        self._task, self._undelivered = task, dict(own_arguments)

    def roll_call(self) -> None:
        """Begin a stage in which every rank only reports. `ask` sends it."""
        self._begin(range(len(self._actors)))
        self._task, self._undelivered = None, {}

    def _begin(self, ranks: Iterable[int]) -> None:
        self._stage += 1
        self.awaited = set(ranks)
        self._unheard |= self.awaited

    def include_idle(self, since: float) -> None:
        """Have `ask` also reach the ranks with no task that have not answered since then."""
        self._unheard.update(
            rank
            for rank, (at, call) in enumerate(zip(self._answered_at, self._latest, strict=True))
            if at < since and not (call and call.reference in self._calls)
        )

    def ask(self, until: float, patience_s: float) -> None:
        """Call the ranks that are due. A rank at work answers when its task ends, or at `until`.

        A rank that is `patience_s` late by way of its leader is asked directly.
        """
        late_at = time.monotonic() - patience_s
        self._give_up_on_leaders(late_at)
        calls = self._route(late_at)
        for reference, call in send(calls, lambda call: self._send(call, until)).items():
            call.reference, self._calls[reference] = reference, call
        now = time.monotonic()
        for call in calls:
            call.due_at = max(now, call.due_at)
            for rank in call.ranks:
                self._latest[rank], status = call, self._statuses[rank]
                if status.asked_at is None:
                    status.asked_at = call.due_at
            self._unheard.difference_update(call.ranks)

    def _give_up_on_leaders(self, late_at: float) -> None:
        for call in self._calls.values():
            if call.due_at < late_at and self._leader_of[call.actor] == call.actor:
                self._late_leaders.add(call.actor)
                self._unheard.update(
                    rank for rank in call.ranks if rank != call.actor and self._latest[rank] is call
                )

    def _route(self, late_at: float) -> list[_Call]:
        by_actor: defaultdict[int, list[int]] = defaultdict(list)
        detours_left = _NEW_DETOURS_AT_ONCE
        for rank in sorted(self._unheard):
            actor, status = self._leader_of[rank], self._statuses[rank]
            is_late = status.asked_at is not None and status.asked_at < late_at
            if rank in self._apart or len(self._undelivered.get(rank, b"")) > MOST_RELAYED_BYTES:
                actor = rank
            elif rank != actor and (is_late or actor in self._late_leaders):
                if status.asked_at is not None:  # It must get the time to answer for itself.
                    status.asked_at = max(status.asked_at, late_at - _DETOUR_DELAY_S)
                if rank not in self._connected:
                    if not detours_left:
                        continue
                    detours_left -= 1
                    self._connected.add(rank)
                actor = rank
            by_actor[actor].append(rank)
        return [_Call(actor, ranks, self._stage) for actor, ranks in by_actor.items()]

    def _send(self, call: _Call, until: float) -> Any:
        requests, now, wait_s = [], time.monotonic(), 0.0
        for rank in call.ranks:
            wants_reply = self._task is not None and rank in self.awaited
            own = self._undelivered.get(rank)
            order = (None, b"") if own is None else (self._task, own)
            requests.append(Request(rank, call.stage, self._received[rank], wants_reply, *order))
            if wants_reply:
                wait_s = max(wait_s, until - now, 0.0 if own is None else _SHORT_TASK_S)
        call.due_at = now + wait_s
        # Ray passes bytes as they are, which is much faster than its own way with objects.
        message = pickle.dumps((requests, wait_s), pickle.HIGHEST_PROTOCOL)
        return self._actors[call.actor].exchange.remote(message)

    def receive(self, timeout_s: float, fetch_s: float) -> Iterator[News | tuple[int, RayError]]:
        """What the ranks have said, or Ray of them. It waits only for the awaited ranks."""
        ended = deque(answers(self._calls, timeout_s, fetch_s, self._awaited_calls()))
        while ended:  # One by one, so that each answer is freed once it has been read.
            call, answer = ended.popleft()
            call.reference = None
            now, reports = time.monotonic(), Reports()
            if isinstance(answer, RayError):
                self._late_leaders.add(call.actor)
            else:
                self._late_leaders.discard(call.actor)
                # Each layer is freed once it is unpacked, since a listing can take a gigabyte.
                reports, answer = pickle.loads(answer), None
            for rank in call.ranks:
                if reports.get(rank):
                    self._answered(rank, call, now)
                    self._apart.discard(rank)
                    yield self._news(rank, call, pickle.loads(reports.pop(rank) or b""))
                elif rank == call.actor:
                    self._answered(rank, call, now)
                    self.awaited.discard(rank)
                    self._undelivered.pop(rank, None)
                    self._unheard.discard(rank)
                    yield rank, answer
                elif self._latest[rank] is call:
                    self._unheard.add(rank)
                    if rank in reports:
                        self._apart.add(rank)

    def _awaited_calls(self) -> set[Any]:
        latest = {self._latest[rank] for rank in self.awaited}
        return {call.reference for call in latest if call and call.reference in self._calls}

    def _answered(self, rank: int, call: _Call, now: float) -> None:
        latest, self._answered_at[rank] = self._latest[rank], now
        if latest and latest is not call and latest.reference in self._calls:
            self._statuses[rank].asked_at = latest.due_at
            return
        self._latest[rank] = self._statuses[rank].asked_at = None
        if rank in self.awaited:
            self._unheard.add(rank)
        else:
            self._unheard.discard(rank)

    def _news(self, rank: int, call: _Call, report: Report) -> News:
        stage, beat, parcels, reply = report
        if parcels := [each for each in parcels if each[0] > self._received[rank]]:
            self._received[rank] = parcels[-1][0]
        is_current = call.stage == self._stage and rank in self.awaited
        is_working = is_current and stage == self._stage
        if is_working:
            self._undelivered.pop(rank, None)
        if is_current and (reply is not None or self._task is None):
            self.awaited.remove(rank)
            self._unheard.discard(rank)
        return News(rank, beat if is_working else None, parcels, reply if is_working else None)
