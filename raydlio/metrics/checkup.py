"""What the hosts say of their own health, and what is wrong with it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from raydlio.units import MIB, format_bytes, format_seconds

LIBRARIES = ("s3dlio", "numpy", "pyarrow", "pydantic")
_FEW_OPEN_FILES = 4096
_LITTLE_MEMORY_BYTES = 512 * MIB
_CLOCK_NOTE_S = 1.0
_MAX_NAMED = 8


@dataclass(frozen=True, kw_only=True)
class Checkup:
    name: str
    hostname: str
    address: str
    interface: str
    versions: dict[str, str | None]
    """Of raydlio, Python, Ray and the libraries. None is for one that is not installed."""
    memory_bytes: int
    available_memory_bytes: int
    open_files_limit: int
    clock_offset_s: float = 0.0
    """How far its clock is ahead of the driver's."""
    clock_error_s: float = 0.0
    """The true offset is within this of `clock_offset_s`."""


@dataclass(frozen=True)
class Finding:
    level: Literal["failure", "note"]
    code: str
    message: str
    hint: str


def findings(hosts: Sequence[Checkup]) -> list[Finding]:
    return [*_libraries(hosts), *_resources(hosts)]


def named(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _libraries(hosts: Sequence[Checkup]) -> Iterator[Finding]:
    for library in LIBRARIES:
        by_version: dict[str | None, list[str]] = {}
        for host in hosts:
            by_version.setdefault(host.versions[library], []).append(host.name)
        if lacking := by_version.pop(None, None):
            yield Finding(
                "note",
                "library_missing",
                f"{library} is not installed on {named(lacking)}",
                "Install raydlio there with its dependencies.",
            )
        if len(by_version) > 1:
            seen = "; ".join(f"{each} on {named(names)}" for each, names in by_version.items())
            yield Finding(
                "note",
                "library_versions",
                f"the hosts' versions of {library} differ: {seen}",
                "Install the same version everywhere, or the hosts may differ in speed.",
            )


def _resources(hosts: Sequence[Checkup]) -> Iterator[Finding]:
    def which(ails: Callable[[Checkup], bool], figure: Callable[[Checkup], str]) -> str:
        return named([f"{host.name} ({figure(host)})" for host in hosts if ails(host)])

    if names := which(
        lambda host: host.open_files_limit < _FEW_OPEN_FILES,
        lambda host: f"{host.open_files_limit:,}",
    ):
        yield Finding(
            "note",
            "open_files",
            f"the limit on open files is low on {names}",
            f"Raise the hard limit (`ulimit -Hn`) to {_FEW_OPEN_FILES} or more.",
        )
    if names := which(
        lambda host: host.available_memory_bytes < _LITTLE_MEMORY_BYTES,
        lambda host: format_bytes(host.available_memory_bytes),
    ):
        yield Finding(
            "note",
            "memory",
            f"little memory is free on {names}",
            "Run fewer ranks there, or end what else holds it.",
        )
    if names := which(
        lambda host: abs(host.clock_offset_s) - host.clock_error_s > _CLOCK_NOTE_S,
        lambda host: (
            f"{format_seconds(abs(host.clock_offset_s))} "
            + ("ahead" if host.clock_offset_s > 0 else "behind")
        ),
    ):
        yield Finding(
            "note",
            "clock",
            f"the clock differs from this machine's on {names}",
            "Run NTP on every host: S3 refuses requests from a clock that is 15 minutes off.",
        )
