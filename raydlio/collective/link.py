"""One connection of the tree: its frames of one size (an arrival or a failure), and its end.

Two ends on one host that both poll also share a page of memory. Each writes there the last step at
which it arrived, which costs no system call. The socket then only wakes an end that has stopped
polling, and tells of failures.
"""

from __future__ import annotations

import mmap
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import IntEnum

from raydlio.collective.topology import Peer
from raydlio.errors import BarrierError
from raydlio.storage.memory_file import memory_file

# Room for a sentence with two host names, since a rank knows only its own neighbours.
SIZE_BYTES = 448

_ARRIVAL = struct.Struct(f"!xQ{SIZE_BYTES - 9}x")  # a zero, then the sequence number
_FAILURE = struct.Struct(f"!BQ{SIZE_BYTES - 9}s")  # the cause, the rank, the message

arrival = _ARRIVAL.pack

# The peer's kernel answers the probes, so a rank that is only slow, or even stopped, is not lost.
_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 3,
    socket.TCP_KEEPINTVL: 1,
    socket.TCP_USER_TIMEOUT: 10_000,  # ms; bounds unanswered probes and unanswered frames alike
}
_OFFER_TIMEOUT_S = 10.0  # The offer follows the handshake at once.

ARRIVED, ASLEEP = 0, 1
"""An end's two counters: the last step at which it arrived, and at which it stopped polling."""

Ends = tuple[memoryview, memoryview | Sequence[int]]
"""This end's counters, and the other's."""

_STRIDE = 16  # In counters, so that the two ends write to different cache lines.


class FailureCause(IntEnum):
    GONE = 1
    SILENT = 2
    UNREACHABLE = 3
    ABORTED = 4
    OUT_OF_STEP = 5


_HINTS = {
    FailureCause.GONE: "That rank failed or was killed. Look at its own error, and at its host's "
    "kernel log for an out-of-memory kill.",
    FailureCause.SILENT: "Check that the host is up, and the network between the two hosts.",
    FailureCause.UNREACHABLE: "Check that no firewall blocks TCP between these hosts on ephemeral "
    "ports. If they have several networks, use --interface to choose one that they share.",
    FailureCause.ABORTED: "",
    FailureCause.OUT_OF_STEP: "Check that every host has the same version of raydlio.",
}


@dataclass(frozen=True)
class BarrierFailure:
    """Why the barrier ended. It travels the tree unchanged, so every rank names the same peer."""

    cause: FailureCause
    rank: int
    message: str

    def error(self) -> BarrierError:
        return BarrierError(self.message, _HINTS[self.cause], self.rank)

    def frame(self) -> bytes:
        return _FAILURE.pack(self.cause, self.rank, self.message.encode(errors="replace"))


def is_arrival(frame: bytes) -> bool:
    return len(frame) == SIZE_BYTES and not frame[0]


def read_failure(frame: bytes) -> BarrierFailure | None:
    """The failure that `frame` reports, if it is such a frame."""
    if len(frame) != SIZE_BYTES or frame[0] not in _HINTS:
        return None
    cause, rank, text = _FAILURE.unpack(frame)
    return BarrierFailure(FailureCause(cause), rank, text.rstrip(b"\0").decode(errors="replace"))


class Link:
    """The connection from `me` to `peer`, after the handshake."""

    def __init__(self, me: Peer, peer: Peer, sock: socket.socket, *, to_child: bool) -> None:
        self._me = me
        self.peer = peer
        self.sock = sock
        # Kept, since the peer sends it only once and `explain_end` may be called twice.
        self._peer_failure: BarrierFailure | None = None
        ends = _unshared()
        if sock.family == socket.AF_UNIX and me.endpoint.spin_s and peer.endpoint.spin_s:
            sock.settimeout(_OFFER_TIMEOUT_S)
            try:
                ends = _offer_page(sock) if to_child else _accept_page(sock)
            except BaseException:
                sock.close()
                raise
        self.own, self.theirs = ends
        self.is_shared = isinstance(self.theirs, memoryview)
        sock.setblocking(True)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _TCP_OPTIONS.items():
                sock.setsockopt(socket.IPPROTO_TCP, option, value)

    def explain_frame(self, frame: bytes) -> BarrierFailure:
        """The failure behind a frame that is not the expected arrival."""
        if len(frame) < SIZE_BYTES:
            return self.explain_end()
        return read_failure(frame) or BarrierFailure(
            FailureCause.OUT_OF_STEP,
            self.peer.rank,
            f"The barrier is out of step: {self.peer} sent {self._me} an unexpected frame.",
        )

    def explain_end(self, error: OSError | None = None) -> BarrierFailure:
        """Why the connection ended. A peer that only passed on a failure is not to blame."""
        if self._peer_failure:
            return self._peer_failure
        try:
            while frame := self.sock.recv(SIZE_BYTES, socket.MSG_DONTWAIT):
                if failure := read_failure(frame):
                    self._peer_failure = failure
                    return failure
        except BlockingIOError:
            pass
        except OSError as found:
            error = error or found
        if error is None or isinstance(error, ConnectionError):
            cause, what = FailureCause.GONE, f"its connection to {self._me} closed"
        else:
            cause, what = FailureCause.SILENT, f"it stopped answering {self._me} ({error.strerror})"
        return BarrierFailure(cause, self.peer.rank, f"The barrier lost {self.peer}: {what}.")

    def end(self, failure: BarrierFailure) -> None:
        """Tell the peer why, and wake any thread that waits on this link. Never blocks."""
        with suppress(OSError):
            self.sock.send(failure.frame(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.sock.close()
        self.own, self.theirs = _unshared()  # The page goes with its last view.


def _unshared() -> Ends:
    """The other end never seems to arrive, and always seems asleep: frames do all the work."""
    return memoryview(bytearray(16)).cast("q"), (0, 2**63 - 1)


def _offer_page(sock: socket.socket) -> Ends:
    """The parent's half. Where a sandbox forbids shared memory, it offers none."""
    with ExitStack() as stack:
        ends, files = _unshared(), []
        with suppress(OSError):
            stack.callback(os.close, fd := memory_file("raydlio-barrier"))
            os.ftruncate(fd, mmap.PAGESIZE)
            ends, files = _ends(fd), [fd]
        socket.send_fds(sock, [b"\0"], files)
    return ends


def _accept_page(sock: socket.socket) -> Ends:
    """The child's half."""
    _, files, flags, _ = socket.recv_fds(sock, 1, 1)
    if flags & socket.MSG_CTRUNC:
        raise OSError("too many open files")
    if not files:
        return _unshared()
    try:
        parents, childs = _ends(files[0])
    finally:
        os.close(files[0])
    return childs, parents


def _ends(fd: int) -> tuple[memoryview, memoryview]:
    counters = memoryview(mmap.mmap(fd, mmap.PAGESIZE)).cast("q")
    return counters[:_STRIDE], counters[_STRIDE:]
