"""What admitted peers send each other: frames of one size, an arrival or a failure."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import IntEnum

from raydlio.errors import BarrierError

# Room for a sentence with two host names, since a rank knows only its own neighbours.
SIZE_BYTES = 448

_ARRIVAL = struct.Struct(f"!xQ{SIZE_BYTES - 9}x")  # a zero, then the sequence number
_FAILURE = struct.Struct(f"!BQ{SIZE_BYTES - 9}s")  # the cause, the rank, the message

arrival = _ARRIVAL.pack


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
