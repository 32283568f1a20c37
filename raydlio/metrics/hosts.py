"""What each host reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    name: str
    hostname: str
    address: str
    ranks: int
    cpus: int
    memory_bytes: int
    kernel: str
    python: str
    raydlio: str
