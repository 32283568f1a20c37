"""How a child connects to its parent. Each proves that it knows the token, without sending it.

    child:  hello      its rank, a nonce, a signature
    parent: challenge  a nonce, a signature over both nonces
    child:  proof      a signature over both nonces, so that a recorded hello is of no use
    parent: welcome    a signature over both nonces

The child speaks first, so a parent can tell it from a stranger at once, and tells a stranger
nothing.
"""

from __future__ import annotations

import errno
import hmac
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from raydlio.collective.topology import Listener, Membership, Peer

_NONCE_BYTES = 16
_SIGNATURE_BYTES = 32
_RANK = struct.Struct("!Q")

# Beyond this many, the oldest caller without a signed hello is dropped, so strangers cannot use
# up the rank's open files. A child that was too slow to say hello calls again.
_MOST_CALLERS = 64
_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)

_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.5
# A rank whose children connected at the last moment still gets this long to reach its parent.
_SHORTEST_TRY_S = 0.25


class Rejected(Exception):
    """The other side is not the peer that this rank expects."""


def as_child(membership: Membership, parent: int, ask: Callable[[bytes, int], bytes]) -> None:
    """A child's half. `ask` sends a message and returns a reply of the given size."""
    token = membership.token
    hello = _RANK.pack(membership.me.rank) + os.urandom(_NONCE_BYTES)
    transcript = _RANK.pack(parent) + hello
    challenge = ask(hello + _sign(token, b"hello", transcript), _NONCE_BYTES + _SIGNATURE_BYTES)
    transcript += challenge[:_NONCE_BYTES]
    _check(token, b"challenge", transcript, challenge[_NONCE_BYTES:])
    welcome = ask(_sign(token, b"proof", transcript), _SIGNATURE_BYTES)
    _check(token, b"welcome", transcript, welcome)


class ParentSide:
    """A parent's half of one handshake. Give `answer` the next `needs_bytes` bytes until 0."""

    def __init__(self, membership: Membership) -> None:
        self._token = membership.token
        self._transcript = _RANK.pack(membership.me.rank)
        self.needs_bytes = _RANK.size + _NONCE_BYTES + _SIGNATURE_BYTES
        self.rank: int | None = None  # known once the hello is checked

    def answer(self, message: bytes) -> bytes:
        if self.rank is None:
            self._transcript += message[:-_SIGNATURE_BYTES]
            _check(self._token, b"hello", self._transcript, message[-_SIGNATURE_BYTES:])
            (self.rank,) = _RANK.unpack_from(message)
            nonce = os.urandom(_NONCE_BYTES)
            self._transcript += nonce
            self.needs_bytes = _SIGNATURE_BYTES
            return nonce + _sign(self._token, b"challenge", self._transcript)
        _check(self._token, b"proof", self._transcript, message)
        self.needs_bytes = 0
        return _sign(self._token, b"welcome", self._transcript)


def _sign(token: bytes, purpose: bytes, transcript: bytes) -> bytes:
    return hmac.digest(token, b"raydlio barrier 1 " + purpose + b"\0" + transcript, "sha256")


def _check(token: bytes, purpose: bytes, transcript: bytes, signature: bytes) -> None:
    if not hmac.compare_digest(signature, _sign(token, purpose, transcript)):
        raise Rejected("what answers there does not know this run's token")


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


def dial(membership: Membership, parent: Peer, deadline: float) -> socket.socket:
    """Connect and shake hands, or raise ConnectionError with the reason at the deadline."""
    reasons: dict[str, None] = {}
    pause_s = _FIRST_PAUSE_S
    while True:
        try:
            return _try(membership, parent, max(deadline, time.monotonic() + _SHORTEST_TRY_S))
        except Rejected as error:
            reasons[str(error)] = None
        except OSError as error:
            reasons[error.strerror or "no answer"] = None
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            raise ConnectionError("; then ".join(reasons))
        time.sleep(min(pause_s, left_s))
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _try(membership: Membership, parent: Peer, deadline: float) -> socket.socket:
    endpoint = parent.endpoint
    sock = None
    if parent.host == membership.me.host and endpoint.unix_name:
        sock = _connect_unix(endpoint.unix_name)
    if sock is None:
        sock = socket.create_connection((endpoint.host, endpoint.port), _left_s(deadline))
    try:
        as_child(membership, parent.rank, partial(_ask, sock, deadline))
    except BaseException:
        sock.close()
        raise
    return sock


def _connect_unix(name: str) -> socket.socket | None:
    """None where the name is out of reach, as from another network namespace."""
    sock = socket.socket(socket.AF_UNIX)
    sock.setblocking(False)  # a full queue is then an error, not a wait
    if sock.connect_ex(f"\0{name}") == 0:
        return sock
    sock.close()
    return None


def _ask(sock: socket.socket, deadline: float, message: bytes, reply_bytes: int) -> bytes:
    sock.settimeout(_left_s(deadline))
    sock.sendall(message)
    reply = b""
    while len(reply) < reply_bytes:
        sock.settimeout(_left_s(deadline))
        more = sock.recv(reply_bytes - len(reply))
        if not more:
            raise Rejected("it hung up, as it does on a token that is not its run's")
        reply += more
    return reply


def _left_s(deadline: float) -> float:
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        raise TimeoutError
    return left_s
