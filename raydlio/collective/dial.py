"""The child's side of connecting: dials its parent in the tree."""

from __future__ import annotations

import socket
import time
from functools import partial

from raydlio.collective import handshake
from raydlio.collective.membership import Membership, Peer

_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.5
# A rank whose children connected at the last moment still gets this long to reach its parent.
_SHORTEST_TRY_S = 0.25


def dial(membership: Membership, parent: Peer, deadline: float) -> socket.socket:
    """Connect and shake hands, or raise ConnectionError with the reason at the deadline."""
    reasons: dict[str, None] = {}
    pause_s = _FIRST_PAUSE_S
    while True:
        try:
            return _try(membership, parent, max(deadline, time.monotonic() + _SHORTEST_TRY_S))
        except handshake.Rejected as error:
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
        handshake.as_child(membership, parent.rank, partial(_ask, sock, deadline))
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
            raise handshake.Rejected("it hung up, as it does on a token that is not its run's")
        reply += more
    return reply


def _left_s(deadline: float) -> float:
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        raise TimeoutError
    return left_s
