"""GETs whose bytes are dropped as they arrive, so that a thousand large ones can be in flight.

One thread runs them all, on an event loop, and each reader waits for its own. Further loops share
the work of receiving. In so deep a queue a request may wait for the others. So its deadline counts
from the last bytes that any of them got.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import cycle
from time import perf_counter
from typing import NamedTuple

from raydlio.storage.base import Lane
from raydlio.storage.objects.client import Bodies, Client
from raydlio.storage.objects.requests import Attempts, Requests, require_within_range
from raydlio.units import KIB

_WATCH_EVERY_S = 0.1
_LEAST_MOVE_BYTES = 64 * KIB  # A trickle of less does not put off a deadline.
_PASSED_OVER_DEADLINES = 1.25  # By default a minute, after which s3dlio too asks again.


class Get(NamedTuple):
    offset: int
    length: int | None
    """None asks for the whole object, with no Range header."""


Sink = Callable[[int, memoryview], None]
"""Is shown each piece with its offset in the object, and again if its request is repeated.
Several threads may call it."""


@dataclass(slots=True, eq=False)
class _Transfer:
    lane: Lane
    began: float
    attempts: Attempts
    moved_at: float = 0.0
    """When this attempt began, or last got bytes."""
    counted_bytes: int = 0
    timeout: asyncio.Timeout | None = None


def _running_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="transfers", daemon=True).start()
    return loop


class Transfers:
    def __init__(self, client: Client, requests: Requests, budget_bytes: int) -> None:
        """As many answers as fit `budget_bytes` come in one piece, through `client.bodies`."""
        self._whole, self._pieces, self._requests = client.bodies, client.pieces, requests
        self._room_bytes = budget_bytes
        self._active: set[_Transfer] = set()
        self._moved_at = 0.0
        self._watcher: asyncio.TimerHandle | None = None
        self._loop = _running_loop()
        helpers = client.pieces.helpers if client.pieces else 0
        self._helpers = cycle([_running_loop() for _ in range(helpers)])

    def run(self, uri: str, gets: Iterable[Get], at_once: int, lane: Lane, sink: Sink) -> int:
        """Returns the bytes received. Each GET is counted on the lane."""
        lane.busy_since = perf_counter()
        work = self._run(uri, gets, at_once, lane, sink)
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _run(
        self, uri: str, gets: Iterable[Get], at_once: int, lane: Lane, sink: Sink
    ) -> int:
        pending, began = iter(gets), list[float]()

        async def one_by_one() -> int:
            total_bytes = 0
            for get in pending:
                transfer = _Transfer(lane, perf_counter(), Attempts(self._requests, "read", uri))
                began.append(transfer.began)
                lane.busy_since = began[0]
                size_bytes = await self._get(uri, get, transfer, sink)
                total_bytes += size_bytes
                began.remove(transfer.began)
                lane.busy_since = transfer.began
                lane.finish(size_bytes, transfer.counted_bytes)
                lane.busy_since = began[0] if began else 0.0
            return total_bytes

        try:
            if at_once == 1:
                return await one_by_one()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(one_by_one()) for _ in range(at_once)]
            return sum(task.result() for task in tasks)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            lane.patience_s = 0.0

    async def _get(self, uri: str, get: Get, transfer: _Transfer, sink: Sink) -> int:
        attempts = transfer.attempts
        self._active.add(transfer)
        self._watcher = self._watcher or self._loop.call_later(_WATCH_EVERY_S, self._watch)
        try:
            while True:
                attempts.count += 1
                transfer.moved_at = time.monotonic()
                try:
                    async with asyncio.timeout(None) as transfer.timeout:
                        size_bytes = await self._attempt(uri, get, transfer, sink)
                except TimeoutError:
                    pass  # An earlier attempt's failure, if there is one, says more.
                except (RuntimeError, ValueError, OSError) as error:
                    attempts.failed(error)
                else:
                    self._requests.reached = True
                    return size_bytes
                finally:
                    transfer.timeout = None
                await asyncio.sleep(attempts.pause_s(self._give_up_at(attempts)))
                self._requests.count_retry()
        finally:
            self._active.remove(transfer)

    async def _attempt(self, uri: str, get: Get, transfer: _Transfer, sink: Sink) -> int:
        held_bytes = 2 * (get.length or transfer.lane.request_bytes)  # The library joins a copy.
        # A repeated request may have been too slow to come in one piece.
        if self._pieces and (held_bytes > self._room_bytes or transfer.attempts.count > 1):
            work = self._receive(self._pieces, uri, get, transfer, sink)
            if helper := next(self._helpers, None):
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, helper))
            return await work
        self._room_bytes -= held_bytes
        try:
            return await self._receive(self._whole, uri, get, transfer, sink)
        finally:
            self._room_bytes += held_bytes

    async def _receive(
        self, client: Bodies, uri: str, get: Get, transfer: _Transfer, sink: Sink
    ) -> int:
        lane, size_bytes, moved_bytes = transfer.lane, 0, 0
        async with aclosing(client.body(uri, *get)) as pieces:
            async for piece in pieces:
                if get.length:
                    require_within_range(uri, get.length, size_bytes + len(piece))
                sink(get.offset + size_bytes, piece)
                size_bytes += len(piece)
                del piece  # Or it would be kept until the next has arrived.
                if size_bytes >= moved_bytes + _LEAST_MOVE_BYTES:
                    moved_bytes, transfer.moved_at = size_bytes, time.monotonic()
                    if size_bytes > transfer.counted_bytes:
                        lane.bytes_read += size_bytes - transfer.counted_bytes
                        transfer.counted_bytes, self._moved_at = size_bytes, transfer.moved_at
        return size_bytes

    def _give_up_at(self, attempts: Attempts) -> float:
        return max(attempts.began, self._moved_at) + self._requests.deadline_s

    def _watch(self) -> None:
        """Ends the attempts that are late, and tells the watchdog that the others are not."""
        now, deadline_s = time.monotonic(), self._requests.deadline_s
        quiet_s = now - self._moved_at
        for transfer in self._active:
            lane, timeout, own_s = transfer.lane, transfer.timeout, now - transfer.moved_at
            lane.patience_s = max(0.0, perf_counter() - lane.busy_since - quiet_s)
            is_late = (
                min(own_s, quiet_s) > deadline_s / 2
                or own_s > _PASSED_OVER_DEADLINES * deadline_s
                or now > self._give_up_at(transfer.attempts)
            )
            if is_late and timeout and timeout.when() is None:
                timeout.reschedule(0)
        self._watcher = self._loop.call_later(_WATCH_EVERY_S, self._watch) if self._active else None
