"""Sizes, rates and durations as people read them. Every size unit is binary."""

import re
from collections.abc import Mapping

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
LONGEST_S = 1_000_000
"""The most for any time that a user gives: 11 days. poll() cannot wait for 25."""


def format_bytes(size_bytes: float) -> str:
    if abs(size_bytes) < KIB:
        return f"{size_bytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):  # noqa: B007
        size_bytes /= KIB
        if abs(size_bytes) < KIB:
            break
    return f"{size_bytes:,.1f} {unit}"


def format_rate(bytes_per_s: float) -> str:
    """Always MiB/s, so that two rates compare at a glance."""
    mib_per_s = bytes_per_s / MIB
    return f"{mib_per_s:,.1f} MiB/s" if mib_per_s >= 1 else f"{mib_per_s:.3f} MiB/s"


def format_seconds(seconds: float) -> str:
    if 0 < seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    if 0 < seconds < 1:
        return f"{seconds * 1e3:.4g} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    """`1 file`, `10,000 files`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def parse_seconds(text: str) -> float:
    """`90`, `90s`, `500ms`, `1.5m` or `2h`."""
    return _parse(text, {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600})


def parse_bytes(text: str) -> int:
    """`500GiB` or `500G`, which are binary, or `500GB`, which is decimal."""
    units = {"": 1, "b": 1}
    for power, letter in enumerate("kmgtp", 1):
        units |= {letter: KIB**power, f"{letter}ib": KIB**power, f"{letter}b": 1000**power}
    return round(_parse(text, units))


def spell_seconds(seconds: float) -> str:
    """As a user would write it, and exactly."""
    for unit, size in (("h", 3600), ("m", 60)):
        if not seconds % size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.15g}s"


def spell_bytes(size_bytes: int) -> str:
    """As a user would write it, and exactly."""
    for unit, size in (("TiB", 1024 * GIB), ("GiB", GIB), ("MiB", MIB), ("GB", 10**9)):
        if not size_bytes % size:
            return f"{size_bytes // size}{unit}"
    return str(size_bytes)


def _parse(text: str, units: Mapping[str, float]) -> float:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"not a number with a known unit: {text[:40]!r}")
    return float(match[1]) * units[match[2]]


def natural_order(text: str) -> list[int | str]:
    """A key for sorting, by which `part9` comes before `part10`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]{1,18})", text))]
