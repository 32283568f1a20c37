"""The parent's side of connecting: accepts its children, without blocking on other peers."""

from __future__ import annotations

import errno
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

from raydlio.collective.handshake import ParentSide, Rejected
from raydlio.collective.listener import Listener
from raydlio.collective.membership import Membership, Peer

# Beyond this many, the oldest caller without a signed hello is dropped, so strangers cannot use
# up the rank's open files. A child that was too slow to say hello calls again.
_MOST_CALLERS = 64
_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)


def admit(
    membership: Membership, listener: Listener, deadline: float
) -> Iterator[tuple[Peer, socket.socket]]:
    """Yield each child as it proves itself, until all are in or the deadline passes."""
    with selectors.DefaultSelector() as selector:
        acceptor = _Acceptor(membership, selector)
        for server in listener.sockets:
            server.setblocking(False)
            selector.register(server, selectors.EVENT_READ, server)
        try:
            while acceptor.expected and (left_s := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(left_s):
                    if not isinstance(key.data, _Caller):
                        acceptor.accept(key.data)
                    elif child := acceptor.receive(key.data):
                        yield child, key.data.sock
        finally:
            for caller in acceptor.callers:
                caller.sock.close()


@dataclass(eq=False)
class _Caller:
    sock: socket.socket
    handshake: ParentSide
    unread: bytes = b""


class _Acceptor:
    def __init__(self, membership: Membership, selector: selectors.BaseSelector) -> None:
        self._membership = membership
        self._selector = selector
        self.expected = {child.rank: child for child in membership.children}
        self.callers: list[_Caller] = []  # oldest first

    def accept(self, server: socket.socket) -> None:
        try:
            sock, _ = server.accept()
        except OSError as error:
            if error.errno in _OUT_OF_FILES and not self._make_room():
                raise
            return  # any other error is the caller's, who has already gone
        if len(self.callers) >= _MOST_CALLERS + len(self.expected):
            self._make_room()
        sock.setblocking(False)
        caller = _Caller(sock, ParentSide(self._membership))
        self.callers.append(caller)
        self._selector.register(sock, selectors.EVENT_READ, caller)

    def receive(self, caller: _Caller) -> Peer | None:
        """Take what the caller sent. Returns the child, if that completes its handshake."""
        if caller not in self.callers:
            return None  # dropped since it became readable
        handshake = caller.handshake
        try:
            more = caller.sock.recv(handshake.needs_bytes - len(caller.unread))
            if not more:
                raise Rejected
            caller.unread += more
            if len(caller.unread) < handshake.needs_bytes:
                return None
            answer = handshake.answer(caller.unread)
            if handshake.rank not in self.expected:
                raise Rejected
            caller.unread = b""
            caller.sock.sendall(answer, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return None
        except (Rejected, OSError):
            self._forget(caller).close()
            return None
        if handshake.needs_bytes:
            return None
        self._forget(caller)
        return self.expected.pop(handshake.rank)

    def _make_room(self) -> bool:
        if not self.callers:
            return False
        oldest = min(self.callers, key=lambda caller: caller.handshake.rank is not None)
        self._forget(oldest).close()
        return True

    def _forget(self, caller: _Caller) -> socket.socket:
        self.callers.remove(caller)
        self._selector.unregister(caller.sock)
        return caller.sock
