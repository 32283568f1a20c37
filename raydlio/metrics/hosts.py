"""What each host reports about itself."""

from dataclasses import dataclass, field

# Some kilobytes a host: too much for the result.json of a thousand hosts.
_NOT_IN_JSON = {"json": False}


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
    processor: str = ""
    cpuinfo: dict[str, str] = field(
        default_factory=dict, repr=False, compare=False, metadata=_NOT_IN_JSON
    )
    """/proc/cpuinfo's last CPU."""
    meminfo: dict[str, str] = field(
        default_factory=dict, repr=False, compare=False, metadata=_NOT_IN_JSON
    )
    """/proc/meminfo when the ranks started."""
