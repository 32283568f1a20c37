"""Scripted storage behaviour, shared by the slow filesystem and the slow S3 proxy.

Faults that belong to places in files hit any two programs alike, however each splits its reads
and whatever it reads beforehand. A `Spell` belongs to the clock, which `behave` starts anew.
"""

import contextlib
import errno
import math
import multiprocessing
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.damage import Damage, Damager

_ANSWER_S = 60


class Spell(NamedTuple):
    at_s: float
    """Since the behaviour was set."""
    for_s: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    only: str = ""
    """Files whose key does not start with this are neither delayed nor logged."""
    latency_s: float = 0.0
    """Of each read and write. Any number of them wait side by side."""
    slow_places: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Byte offsets, by key. A read that covers one takes `slow_s`."""
    slow_s: float = 0.0
    freezing_places: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """A read that covers one stops the whole storage for `freeze_s`."""
    freeze_s: float = 0.0
    first_lookup_s: float = 0.0
    """Added to the first request that names each file."""
    open_s: float = 0.0
    """Added to every open, as where a filesystem checks with its server each time."""
    bytes_per_s: float | None = None
    """Of all reads and writes together."""
    operations_per_s: float | None = None
    """Of all reads, writes and look-ups together."""
    slow_client_s: float = 0.0
    """The latency of the one client that reads first, in place of `latency_s`."""
    metadata_s: float = 0.0
    """Added to every look-up, open, mkdir, sync and rename, and to every request for an object."""
    tail_every: int = 0
    """One in so many reads and writes takes `tail_s` longer, and holds up no other."""
    tail_s: float = 0.0
    slow_host_pid: int | None = None
    """This process and its descendants share a link of `slow_host_bytes_per_s`."""
    slow_host_bytes_per_s: float | None = None
    outage: Spell | None = None
    """Nothing is answered, and no bytes move."""
    slowdown: Spell | None = None
    """The cap is `slowdown_bytes_per_s`."""
    slowdown_bytes_per_s: float | None = None
    errors: Spell | None = None
    """Reads and writes fail, with EIO or 503."""
    damage: Damage | None = None


class Request(NamedTuple):
    at: float
    """When it arrived, by `time.time`."""
    operation: str
    """`stat`, `open`, `read`, `write`, `mkdir`, `sync` or `rename`."""
    key: str
    offset: int = 0
    size_bytes: int = 0


class Harm(NamedTuple):
    damaged: list[str]
    """The keys of the files that were lost, or read with wrong bytes."""
    failed_requests: int


class Delays:
    """The serving threads call `look_up`, `read` and `write`, which sleep as the behaviour says.

    The last two raise OSError during a spell of errors. Requests share a cap in turns of
    `piece_bytes`, as connections share a link.
    """

    def __init__(self, behaviour, piece_bytes=math.inf):
        self._piece_bytes = piece_bytes
        self._lock = threading.Lock()
        self._requests, self._known = [], set()
        self._slow_client = None
        self._thaws_at = self._busy_until = 0.0
        self._transfers = self._failed = 0
        self.damager = Damager()
        self.behave(behaviour)

    def behave(self, behaviour):
        """Returns the `time.time` from which its spells count."""
        with self._lock:
            self.behaviour, self._origin = behaviour, time.monotonic()
            self.damager.damage = behaviour.damage
            self._link_free_at = self._host_link_free_at = self._turn_at = 0.0
            return time.time()

    def look_up(self, operation, key):
        behaviour = self.behaviour
        if key.startswith(behaviour.only):
            with self._lock:
                self._requests.append(Request(time.time(), operation, key))
                due = self._turn(time.monotonic()) + self._lookup_s(key) + behaviour.metadata_s
            self._wait(due + (behaviour.open_s if operation == "open" else 0.0))

    def read(self, key, offset, size_bytes, client, on_slow_host=False):
        self._transfer("read", key, offset, size_bytes, client, on_slow_host)

    def write(self, key, offset, size_bytes, client, on_slow_host=False):
        self._transfer("write", key, offset, size_bytes, client, on_slow_host)

    def harm(self):
        return Harm(self.damager.keys(), self._failed)

    def _transfer(self, operation, key, offset, size_bytes, client, on_slow_host):
        behaviour = self.behaviour
        if not key.startswith(behaviour.only):
            return

        def covers(places):
            return any(offset <= place < offset + size_bytes for place in places.get(key, ()))

        with self._lock:
            now = time.monotonic()
            self._requests.append(Request(time.time(), operation, key, offset, size_bytes))
            if self._left_of(behaviour.errors, now):
                self._failed += 1
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            if self._slow_client is None:
                self._slow_client = client
            latency_s = behaviour.latency_s
            if behaviour.slow_client_s and client == self._slow_client:
                latency_s = behaviour.slow_client_s
            if covers(behaviour.slow_places):
                latency_s = behaviour.slow_s
            if covers(behaviour.freezing_places):
                self._thaws_at = now + behaviour.freeze_s
            self._transfers += 1
            is_tail = behaviour.tail_every and self._transfers % behaviour.tail_every == 0
            piece_bytes = min(size_bytes, self._piece_bytes)
            due = self._turn(now) + self._lookup_s(key) + latency_s
            due = self._reserve(due, piece_bytes, on_slow_host)
        while size_bytes := size_bytes - piece_bytes:
            self._wait(due)
            piece_bytes = min(size_bytes, self._piece_bytes)
            with self._lock:
                due = self._reserve(due, piece_bytes, on_slow_host)
        self._wait(due + (behaviour.tail_s if is_tail else 0.0))

    def _turn(self, now):
        if not (rate := self.behaviour.operations_per_s):
            return now
        self._turn_at = max(now, self._turn_at) + 1 / rate
        return self._turn_at

    def _reserve(self, due, size_bytes, on_slow_host):
        """The links' next free time for these bytes. Returns when they will have moved."""
        behaviour = self.behaviour
        if behaviour.bytes_per_s or behaviour.slowdown:
            due = self._link_free_at = self._moved_at(max(due, self._link_free_at), size_bytes)
        if on_slow_host and (rate := behaviour.slow_host_bytes_per_s):
            due = self._host_link_free_at = max(due, self._host_link_free_at) + size_bytes / rate
        return due

    def _moved_at(self, at, size_bytes):
        """When bytes that start to move at this time have moved, through any change of rate."""
        behaviour = self.behaviour
        spells = [spell for spell in (behaviour.outage, behaviour.slowdown) if spell]
        changes = sorted(edge for spell in spells for edge in self._edges(spell) if edge > at)
        for change in (*changes, math.inf):
            if not self._left_of(behaviour.outage, at):
                is_slow = self._left_of(behaviour.slowdown, at)
                rate = behaviour.slowdown_bytes_per_s if is_slow else behaviour.bytes_per_s
                if (done := at + size_bytes / (rate or math.inf)) <= change:
                    return done
                size_bytes -= (change - at) * rate
            at = change
        return at

    def _edges(self, spell):
        return self._origin + spell.at_s, self._origin + spell.at_s + spell.for_s

    def _left_of(self, spell, at):
        """0 unless the spell is on at that time."""
        start, end = self._edges(spell) if spell else (0.0, 0.0)
        return end - at if start <= at < end else 0.0

    def requests(self):
        with self._lock:
            return list(self._requests)

    def forget(self, keep=()):
        """Wait until no request has been under way for a moment, and make all files cold."""
        while (left_s := max(self._busy_until, self._thaws_at) + 0.3 - time.monotonic()) > 0:
            time.sleep(left_s)
        with self._lock:
            self._known.intersection_update(keep)

    def _lookup_s(self, key):
        if key in self._known:
            return 0.0
        self._known.add(key)
        return self.behaviour.first_lookup_s

    def _wait(self, due):
        with self._lock:
            self._busy_until = max(self._busy_until, due)
        while (left_s := max(due, self._thaws_at) - time.monotonic()) > 0:
            time.sleep(left_s)
        while left_s := self._left_of(self.behaviour.outage, time.monotonic()):
            time.sleep(min(left_s, 0.1))  # Another behaviour may end it early.


class Remote:
    """A storage that is served by a process of its own, so that it shares no interpreter lock."""

    def __init__(self, pipe):
        self._pipe, self._lock = pipe, threading.Lock()
        self.addresses = self._answer()
        """The mount point, or the endpoints."""

    def requests(self):
        """Every `Request` so far, in order of arrival."""
        return self._ask("requests")

    def forget(self):
        """What dropping a client's caches would do, for this storage alone."""
        self._ask("forget")

    def behave(self, behaviour):
        """Switch to these faults. Returns the `time.time` from which their spells count."""
        return self._ask("behave", behaviour)

    def harm(self):
        """The `Harm` done so far."""
        return self._ask("harm")

    def _ask(self, *call):
        with self._lock:
            self._pipe.send(call)
            return self._answer()

    def _answer(self):
        if not self._pipe.poll(_ANSWER_S):
            raise TimeoutError(f"the slow storage has not answered for {_ANSWER_S} s")
        return self._pipe.recv()


@contextlib.contextmanager
def served(serve, *arguments):
    """Runs `serve(pipe, *arguments)`, which calls `answer` and ends when that returns."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield Remote(ours)
    finally:
        ours.close()
        process.join(10)
        process.kill()


def answer(pipe, addresses, storage):
    """Serves a `Remote` until its process closes the pipe or dies."""
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt):
        pipe.send(addresses)
        while True:
            name, *arguments = pipe.recv()
            pipe.send(getattr(storage, name)(*arguments))
