"""The shape of the barrier: who talks to whom, and where each rank listens."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from raydlio.errors import BarrierError

# Strangers may queue up before the rank starts to accept, and must leave room for its children.
_BACKLOG = 4096


@dataclass(frozen=True)
class Links:
    """One rank's neighbours. Only rank 0 has no parent."""

    parent: int | None
    children: tuple[int, ...]


def tree_links(ranks_per_host: Sequence[int], fan_out: int = 8) -> list[Links]:
    """The links of every rank, with ranks numbered host by host.

    Each host has a tree of its own, and another tree joins the hosts' first ranks, so only one
    link a host crosses the network. A host's first rank is in both trees and has at most
    `2 * fan_out` children; any other has at most `fan_out`.
    """
    if fan_out < 2:
        raise ValueError(f"fan_out must be at least 2, not {fan_out}")
    if any(count < 0 for count in ranks_per_host):
        raise ValueError(f"a host cannot have {min(ranks_per_host)} ranks")

    world_size = sum(ranks_per_host)
    parents: list[int | None] = [None] * world_size
    children: list[list[int]] = [[] for _ in range(world_size)]

    def join(ranks: Sequence[int]) -> None:
        for index in range(1, len(ranks)):
            parent = ranks[(index - 1) // fan_out]
            parents[ranks[index]] = parent
            children[parent].append(ranks[index])

    first_ranks = []
    first = 0
    for count in filter(None, ranks_per_host):
        join(range(first, first + count))
        first_ranks.append(first)
        first += count
    join(first_ranks)
    return [Links(parent, tuple(own)) for parent, own in zip(parents, children, strict=True)]


@dataclass(frozen=True)
class Endpoint:
    """A TCP address, and the name of an abstract Unix socket for peers on the same host."""

    host: str
    port: int
    unix_name: str | None = None
    spin_s: float = 0.0
    """How long the rank there polls at the barrier before it blocks."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Listener:
    """Listens on one address of this host, at a port that the kernel picks."""

    def __init__(self, address: str, spin_s: float = 0.0) -> None:
        tcp = _listen_tcp(address)
        self.sockets = [tcp]
        unix_name = None
        # Only a shortcut, so a sandbox that forbids it leaves TCP to do the work.
        with suppress(OSError):
            name = f"raydlio-{os.urandom(12).hex()}"
            self.sockets.append(
                socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=_BACKLOG)
            )
            unix_name = name
        host, port = tcp.getsockname()[:2]
        self.endpoint = Endpoint(host, port, unix_name, spin_s)

    def close(self) -> None:
        for sock in self.sockets:
            sock.close()


def _listen_tcp(address: str) -> socket.socket:
    try:
        family, _, _, _, where = socket.getaddrinfo(
            address.strip("[]"), 0, type=socket.SOCK_STREAM
        )[0]
        if ipaddress.ip_address(where[0]).is_unspecified:
            raise ValueError("it stands for every address, and peers need one to connect to")
        return socket.create_server(where, family=family, backlog=_BACKLOG)
    except (OSError, ValueError) as error:
        raise BarrierError(
            f"The barrier cannot listen on {address!r} on {socket.gethostname()}: {error}",
            "Use --interface to choose a network that every host has.",
        ) from error


@dataclass(frozen=True)
class Peer:
    """`host` is the name used in messages. Peers with an equal `host` are on the same node."""

    rank: int
    host: str
    endpoint: Endpoint

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"


@dataclass(frozen=True)
class Membership:
    """One rank, its neighbours, and the secret that all ranks of the run share."""

    me: Peer
    parent: Peer | None
    children: tuple[Peer, ...]
    token: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if not self.token:
            raise ValueError("an empty token would admit anybody")
