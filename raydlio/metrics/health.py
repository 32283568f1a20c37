"""The results of the host checks, and the problems that they show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from raydlio.units import MIB, format_bytes, format_seconds

LIBRARIES = ("s3dlio", "numpy", "pyarrow", "pydantic")
BUSY_SHARE = 0.85
"""Of a host's CPU time. From here on, threads wait for a CPU."""
_FEW_OPEN_FILES = 4096
_LITTLE_MEMORY_BYTES = 512 * MIB
_CLOCK_NOTE_S = 1.0
_MAX_NAMED = 8


@dataclass(frozen=True, kw_only=True)
class HostCheck:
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
    s3_proxy: str = ""
    """The HTTP proxy that its requests to S3 would pass through."""
    missing_files: dict[str, str] = field(default_factory=dict)
    """By storage variable, the files that it lacks."""

    def with_clock(self, least_s: float, most_s: float) -> HostCheck:
        """A copy with the clock's offset, which lies between these bounds."""
        return replace(
            self, clock_offset_s=(least_s + most_s) / 2, clock_error_s=abs(most_s - least_s) / 2
        )


@dataclass(frozen=True)
class Finding:
    level: Literal["failure", "note"]
    code: str
    message: str
    hint: str
    hosts: tuple[str, ...] = ()
    """The hosts that a note is about."""


def findings(hosts: Sequence[HostCheck]) -> list[Finding]:
    return [*_libraries(hosts), *_resources(hosts)]


def named(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _libraries(hosts: Sequence[HostCheck]) -> Iterator[Finding]:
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
                tuple(lacking),
            )
        if len(by_version) > 1:
            seen = "; ".join(f"{each} on {named(names)}" for each, names in by_version.items())
            yield Finding(
                "note",
                "library_versions",
                f"the hosts' versions of {library} differ: {seen}",
                "Install the same version everywhere, or the hosts may differ in speed.",
                tuple(name for names in by_version.values() for name in names),
            )


def _resources(hosts: Sequence[HostCheck]) -> Iterator[Finding]:
    def note(code: str, text: str, figures: dict[str, str], hint: str) -> Iterator[Finding]:
        if figures:
            names = named([f"{name} ({figure})" for name, figure in figures.items()])
            yield Finding("note", code, f"{text} on {names}", hint, tuple(figures))

    yield from note(
        "open_files",
        "the limit on open files is low",
        {h.name: f"{h.open_files_limit:,}" for h in hosts if h.open_files_limit < _FEW_OPEN_FILES},
        f"Raise the hard limit (`ulimit -Hn`) to {_FEW_OPEN_FILES} or more.",
    )
    yield from note(
        "memory",
        "little memory is free",
        {
            host.name: format_bytes(host.available_memory_bytes)
            for host in hosts
            if host.available_memory_bytes < _LITTLE_MEMORY_BYTES
        },
        "Run fewer ranks there, or end what else holds it.",
    )
    yield from note(
        "clock",
        "the clock differs from this machine's",
        {
            host.name: f"{format_seconds(abs(host.clock_offset_s))} "
            + ("ahead" if host.clock_offset_s > 0 else "behind")
            for host in hosts
            if abs(host.clock_offset_s) - host.clock_error_s > _CLOCK_NOTE_S
        },
        "Run NTP on every host: S3 refuses requests from a clock that is 15 minutes off.",
    )
    yield from note(
        "s3_proxy",
        "any request to S3 passes through a proxy",
        {host.name: host.s3_proxy for host in hosts if host.s3_proxy},
        "A run on S3 then measures the proxy too. To bypass it, add -x NO_PROXY=HOST with the "
        "endpoint's name or address.",
    )
    yield from note(
        "missing_file",
        "a storage variable names a file that is missing",
        {
            host.name: ", ".join(map("=".join, host.missing_files.items()))
            for host in hosts
            if host.missing_files
        },
        "Files are not sent. If this storage needs it, put it at that path on every host.",
    )
