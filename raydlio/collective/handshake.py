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
