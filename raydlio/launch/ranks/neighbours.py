"""How a host's first rank passes requests to the other ranks there, and gathers their reports.

They use Unix sockets, so that a timed rank does not make Ray calls for them. The first rank never
unpickles a report and keeps none, so nothing is lost with it. Requests hold secrets and code, so
each side talks only to processes of its own user.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from raydlio.launch.ranks.executor import Executor
from raydlio.launch.ranks.messages import MOST_RELAYED_BYTES, Reports, Request

GRACE_S = 0.5
"""A report that is this late is left out, so that one silent rank does not silence its host."""
_HEADER = struct.Struct("<Q?")  # The size of what follows, and whether it tells of a failure.
_CREDENTIALS = struct.Struct("iII")
_CHUNK_BYTES = 64 * 1024
_START_POLL_S = 0.01


def socket_name(group: str, rank: int) -> str:
    """An abstract name, which leaves no file behind."""
    return f"\0raydlio-{group}-{rank}"


def serve(executor: Executor, group: str) -> None:
    """Answer the host's first rank from now on. Where a sandbox forbids it, the driver will ask."""
    with contextlib.suppress(OSError):
        name = socket_name(group, executor.context.rank)
        listener = socket.create_server(name, family=socket.AF_UNIX)
        threading.Thread(target=_accept, args=(listener, executor), daemon=True).start()


def _accept(listener: socket.socket, executor: Executor) -> None:
    with listener, contextlib.suppress(OSError):
        while True:
            connection, _ = listener.accept()
            if _is_own_user(connection):
                threading.Thread(target=_answer, args=(connection, executor), daemon=True).start()
            else:
                connection.close()


def _answer(connection: socket.socket, executor: Executor) -> None:
    connection.settimeout(None)  # A user's loader may have set a default.
    with contextlib.suppress(OSError), connection, connection.makefile("rb") as stream:
        while len(header := stream.read(_HEADER.size)) == _HEADER.size:
            size, _ = _HEADER.unpack(header)
            if len(message := stream.read(size)) < size:
                return
            report, has_failed = executor.answer(*pickle.loads(message))
            report = report if len(report) <= MOST_RELAYED_BYTES else b""
            connection.sendall(_HEADER.pack(len(report), has_failed) + report, socket.MSG_NOSIGNAL)


def _is_own_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


class _Transfer:
    """One request to a neighbour and its report. It never blocks."""

    def __init__(self, connection: socket.socket, request: Request, wait_s: float) -> None:
        self.connection, self.rank = connection, request.rank
        message = pickle.dumps((request, wait_s), pickle.HIGHEST_PROTOCOL)
        self.unsent = memoryview(_HEADER.pack(len(message), False) + message)
        self._received = bytearray()

    def advance(self) -> tuple[bytes, bool] | None:
        """Once it is whole: the report, empty if too large, and whether it tells of a failure."""
        if self.unsent:
            self.unsent = self.unsent[self.connection.send(self.unsent, socket.MSG_NOSIGNAL) :]
            return None
        if not (chunk := self.connection.recv(_CHUNK_BYTES)):
            raise ConnectionResetError
        self._received += chunk
        if len(self._received) < _HEADER.size:
            return None
        size, has_failed = _HEADER.unpack_from(self._received)
        is_whole = len(self._received) == _HEADER.size + size
        return (bytes(self._received[_HEADER.size :]), has_failed) if is_whole else None


class Neighbours:
    """The first rank's side. Several threads may use it at once, each with sockets of its own."""

    def __init__(self, executor: Executor, group: str) -> None:
        self._executor, self._group = executor, group
        self._unused: defaultdict[int, list[socket.socket]] = defaultdict(list)

    def started(self, ranks: Sequence[int], wait_s: float) -> list[int]:
        """Those of these ranks that are running, once all are or the time is up."""
        deadline, missing = time.monotonic() + wait_s, set(ranks) - {self._executor.context.rank}
        while True:
            for rank in list(missing):
                with contextlib.suppress(OSError):
                    self._unused[rank].append(self._connection(rank))
                    missing.remove(rank)
            if not missing or time.monotonic() > deadline:
                return [rank for rank in ranks if rank not in missing]
            time.sleep(_START_POLL_S)

    def exchange(self, requests: Sequence[Request], wait_s: float) -> Reports:
        """Returns when all wanted replies are there or the time is up, and at once on a failure."""
        executor, reports = self._executor, Reports()
        own = next((each for each in requests if each.rank == executor.context.rank), None)
        if own and len(requests) == 1:
            return {own.rank: executor.answer(own, wait_s)[0]}
        due_at, transfers = time.monotonic() + wait_s, dict[int, _Transfer]()
        with contextlib.ExitStack() as stack:
            stack.callback(_abandon, transfers)
            for request in requests:
                if request is not own:
                    try:
                        transfer = _Transfer(self._connection(request.rank), request, wait_s)
                        transfer.advance()
                        transfers[transfer.connection.fileno()] = transfer
                    except OSError:
                        reports[request.rank] = None
            ended = os.eventfd(0)
            stack.callback(os.close, ended)
            stack.enter_context(executor.watched(lambda: os.eventfd_write(ended, 1)))
            if own:
                executor.accept(own)  # Last, since its task may take the GIL.
            is_urgent, deadline = bool(reports), due_at + GRACE_S
            while not is_urgent:
                if own and (executor.is_ready(own) or time.monotonic() >= due_at):
                    reports[own.rank], is_urgent = executor.report(own)
                    own = None
                if is_urgent or not (own or transfers):
                    break
                ready = _ready(transfers, ended, due_at if own else deadline)
                if not ready and not own:
                    break
                for descriptor in ready:
                    if descriptor == ended:
                        os.eventfd_read(ended)
                    else:
                        is_urgent |= self._advance(transfers, descriptor, reports)
                deadline = max(deadline, time.monotonic() + GRACE_S)
            if own:
                reports[own.rank] = executor.report(own)[0]
        return reports

    def _advance(self, transfers: dict[int, _Transfer], descriptor: int, reports: Reports) -> bool:
        """Returns whether the driver must hear of this at once."""
        transfer = transfers[descriptor]
        try:
            outcome = transfer.advance()
        except BlockingIOError:
            return False
        except OSError:
            transfers.pop(descriptor).connection.close()
            reports[transfer.rank] = None
            return True
        if not outcome:
            return False
        report, has_failed = outcome
        reports[transfer.rank] = report or None
        self._unused[transfer.rank].append(transfers.pop(descriptor).connection)
        return has_failed

    def _connection(self, rank: int) -> socket.socket:
        with contextlib.suppress(IndexError):
            return self._unused[rank].pop()
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.connect(socket_name(self._group, rank))
            if not _is_own_user(connection):
                raise PermissionError
        except OSError:
            connection.close()
            raise
        return connection


def _abandon(transfers: dict[int, _Transfer]) -> None:
    """A late report must not be taken for the answer to a later request."""
    for transfer in transfers.values():
        transfer.connection.close()


def _ready(transfers: dict[int, _Transfer], ended: int, deadline: float) -> list[int]:
    poller = select.poll()
    poller.register(ended, select.POLLIN)
    for descriptor, transfer in transfers.items():
        poller.register(descriptor, select.POLLOUT if transfer.unsent else select.POLLIN)
    return [each for each, _ in poller.poll(1000 * max(0.0, deadline - time.monotonic()))]
