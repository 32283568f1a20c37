"""What the driver, a host's supervisor and its PMIx server tell each other."""

from __future__ import annotations

import pickle
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_LENGTH_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class World:
    """Where every rank of the job runs."""

    name: str
    hostnames: Sequence[str]
    """Unique, even where several Ray nodes share a machine."""
    host_of_rank: Sequence[int]
    program_of_rank: Sequence[int]

    @property
    def size(self) -> int:
        return len(self.host_of_rank)

    def ranks_by_host(self) -> list[list[int]]:
        ranks: list[list[int]] = [[] for _ in self.hostnames]
        for rank, host in enumerate(self.host_of_rank):
            ranks[host].append(rank)
        return ranks


@dataclass(frozen=True, kw_only=True)
class ProgramCommand:
    words: Sequence[str]
    variables: Mapping[str, str] = field(repr=False)
    folder: str


@dataclass(frozen=True, kw_only=True)
class HostJob:
    """One host's part of the job."""

    world: World
    host: int
    commands: Sequence[ProgramCommand]
    """One for each program."""
    cpus: Mapping[int, frozenset[int]] = field(default_factory=dict)
    """The CPUs of each rank that is bound."""
    input_rank: int | None = None
    pmi: bool = False
    libpmix: str | None = None
    whole_lines: bool = True
    """If false, an unfinished line such as a prompt is passed on after a moment."""

    @property
    def has_mpi(self) -> bool:
        return self.pmi or self.libpmix is not None


@dataclass(frozen=True)
class Joined:
    rank: int
    protocol: str


@dataclass(frozen=True)
class Finalized:
    rank: int


@dataclass(frozen=True)
class Ended:
    rank: int
    status: int
    at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Fault:
    """A reason to end the job, other than a rank's exit status."""

    rank: int
    status: int
    cause: str
    """Follows the words "rank 3 on h2"."""
    hint: str = ""
    at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Fence:
    """From a host: its ranks have arrived, with these keys. To a host: all hosts' keys, joined."""

    protocol: str
    ranks: tuple[int, ...] | None
    """The ranks that take part. None means all."""
    data: bytes


@dataclass(frozen=True)
class Lookup:
    """A request for the keys of a rank on another host, and with `data`, the answer."""

    rank: int
    asking_host: int
    number: int
    status: int = 0
    data: bytes | None = None


@dataclass(frozen=True)
class Logged:
    """Open MPI 5 hands its error messages to the server, for the rank's standard error."""

    rank: int
    text: bytes


Event = Logged | Joined | Finalized | Ended | Fault | Fence | Lookup


@dataclass(frozen=True, kw_only=True)
class Order:
    """What the driver sends a host in one round. The host answers with a `HostReport`."""

    wait_s: float
    limit_bytes: int
    deliveries: Sequence[Fence | Lookup] = ()
    input: bytes | None = None
    """For the rank that reads standard input. Empty closes it."""
    end: bool = False


@dataclass(frozen=True, kw_only=True)
class HostReport:
    output: Sequence[tuple[int, bytes, bytes]] = ()
    """Each entry is a rank, its standard output and its standard error."""
    events: Sequence[Event] = ()
    at_barrier: Sequence[int] = ()
    """The ranks in PMI-1's barrier. A PMIx server tells only when all of its ranks are in."""
    wants_input: bool = False
    done: bool = False
    """Nothing runs here any more, and this is the last of the output."""


class Channel:
    """Objects over a socket pair between two of raydlio's own processes."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._sending:
            self.socket.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)

    def receive(self) -> Any:
        """Raises EOFError once the other process has gone."""
        return pickle.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES))))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                part = self.socket.recv(size - len(data))
            except ConnectionError:
                part = b""
            if not part:
                raise EOFError
            data += part
        return data
