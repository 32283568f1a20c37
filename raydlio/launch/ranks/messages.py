"""What the driver and a rank say to each other.

Any request may be lost, repeated or overtaken, since the driver goes around a host's first rank
when that is silent. So a rank keeps its reply and its records until a request shows that they
have arrived, and runs no order twice.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from raydlio.errors import RaydlioError
from raydlio.metrics.operations import Recorded
from raydlio.rank.activity import Heartbeat
from raydlio.units import MIB

MOST_RELAYED_BYTES = MIB
"""A rank's own arguments or report above this size do not pass through another rank's memory."""


class Request(NamedTuple):
    rank: int
    stage: int
    """The number of the driver's latest order to any rank."""
    received: int
    """The number of the last parcel that the driver has from this rank."""
    wants_reply: bool = False
    task: bytes | None = None
    """An order: the pickled function, with the arguments that all ranks share."""
    own_arguments: bytes = b""


class Reply(NamedTuple):
    value: Any = None
    error: RaydlioError | None = None


Parcel = tuple[int, bytes, Recorded | None]
"""Its number, and new records of steps and of operations."""

Report = tuple[int, Heartbeat, list[Parcel], bytes | None]
"""The stage of the rank's latest task, its heartbeat, its records, and its pickled `Reply`."""

Reports = dict[int, bytes | None]
"""A host's pickled reports, by rank. None means: ask that rank itself. A silent rank is missing."""
