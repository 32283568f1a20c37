"""How a child and its parent prove to each other that they know the token, without sending it.

    child:  hello      its rank, a nonce, a signature
    parent: challenge  a nonce, a signature over both nonces
    child:  proof      a signature over both nonces, so that a recorded hello is of no use
    parent: welcome    a signature over both nonces

The child speaks first, so a parent can tell it from a stranger at once, and tells a stranger
nothing.
"""

from __future__ import annotations

import hmac
import os
import struct
from collections.abc import Callable

from raydlio.collective.membership import Membership

_NONCE_BYTES = 16
_SIGNATURE_BYTES = 32
_RANK = struct.Struct("!Q")


class Rejected(Exception):
    """The other side is not the peer that this rank expects."""


def as_child(membership: Membership, parent: int, ask: Callable[[bytes, int], bytes]) -> None:
    """A child's half. `ask` sends a message and returns a reply of the given size."""
    token = membership.token
    hello = _RANK.pack(membership.me.rank) + os.urandom(_NONCE_BYTES)
    said = _RANK.pack(parent) + hello
    challenge = ask(hello + _sign(token, b"hello", said), _NONCE_BYTES + _SIGNATURE_BYTES)
    said += challenge[:_NONCE_BYTES]
    _check(token, b"challenge", said, challenge[_NONCE_BYTES:])
    welcome = ask(_sign(token, b"proof", said), _SIGNATURE_BYTES)
    _check(token, b"welcome", said, welcome)


class ParentSide:
    """A parent's half of one handshake. Give `answer` the next `needs_bytes` bytes until 0."""

    def __init__(self, membership: Membership) -> None:
        self._token = membership.token
        self._said = _RANK.pack(membership.me.rank)
        self.needs_bytes = _RANK.size + _NONCE_BYTES + _SIGNATURE_BYTES
        self.rank: int | None = None  # known once the hello is checked

    def answer(self, message: bytes) -> bytes:
        if self.rank is None:
            self._said += message[:-_SIGNATURE_BYTES]
            _check(self._token, b"hello", self._said, message[-_SIGNATURE_BYTES:])
            (self.rank,) = _RANK.unpack_from(message)
            nonce = os.urandom(_NONCE_BYTES)
            self._said += nonce
            self.needs_bytes = _SIGNATURE_BYTES
            return nonce + _sign(self._token, b"challenge", self._said)
        _check(self._token, b"proof", self._said, message)
        self.needs_bytes = 0
        return _sign(self._token, b"welcome", self._said)


def _sign(token: bytes, purpose: bytes, said: bytes) -> bytes:
    return hmac.digest(token, b"raydlio barrier 1 " + purpose + b"\0" + said, "sha256")


def _check(token: bytes, purpose: bytes, said: bytes, signature: bytes) -> None:
    if not hmac.compare_digest(signature, _sign(token, purpose, said)):
        raise Rejected("what answers there does not know this run's token")
