"""What a rank is told about its place in the barrier."""

from __future__ import annotations

from dataclasses import dataclass, field

from raydlio.collective.listener import Endpoint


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
