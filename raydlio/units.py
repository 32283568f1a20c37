"""Sizes, rates and durations as people read them. Every size unit is binary."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
LONGEST_S = 1_000_000
"""The most for any time that a user gives: 11 days. poll() cannot wait for 25."""

SIZE_UNITS = {"B": 1.0} | {f"{p}iB": float(KIB**n) for n, p in enumerate("KMGTPE", 1)}
RATE_UNITS = {f"{name}/s": size for name, size in SIZE_UNITS.items()}
TIME_UNITS = {
    "ns": 1e-9,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "min": 60.0,
    "h": 3600.0,
    "days": 86400.0,
}
_FROM_TWO = ("min", "h", "days")  # 90 s is clearer than 1.5 min.


def three_digits(value: float) -> str:
    """`1,234`, `12.3`, `2`, `0.00123`: no exponent, and only zero is shown as 0."""
    if not value or not math.isfinite(value) or abs(value) >= 100:
        return f"{value or 0:,.0f}"
    return f"{Decimal(f'{value:.3g}'):f}"


def fitting_unit(value: float, units: Mapping[str, float]) -> str:
    """The largest of these, which ascend, in which the value is shown as 1 or more."""
    fitting, *larger = units
    for name in larger:
        shown = float(three_digits(abs(value) / units[fitting]).replace(",", ""))
        if shown >= round(units[name] / units[fitting]) * (2 if name in _FROM_TWO else 1):
            fitting = name
    return fitting


def format_bytes(size_bytes: float) -> str:
    return _in_fitting_unit(size_bytes, SIZE_UNITS)


def format_rate(bytes_per_s: float) -> str:
    return _in_fitting_unit(bytes_per_s, RATE_UNITS)


def format_seconds(seconds: float) -> str:
    return _in_fitting_unit(seconds, TIME_UNITS) if seconds else "0 s"


def format_share(share: float) -> str:
    """In whole percent, unless that would turn a little into none, or most into all."""
    if 0 < share < 0.01:
        return f"{Decimal(f'{100 * share:.1g}'):f}%"
    return f"{math.floor(1000 * share) / 10:g}%" if 0.99 < share < 1 else f"{share:,.0%}"


def _in_fitting_unit(value: float, units: Mapping[str, float]) -> str:
    unit = fitting_unit(value, units)
    return f"{three_digits(value / units[unit])} {unit}"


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


def spell_bytes(size_bytes: float) -> str:
    """As a user would write it, and exactly."""
    binary = (("TiB", 1024 * GIB), ("GiB", GIB), ("MiB", MIB))
    for unit, size in (*binary, ("GB", 10**9), ("KiB", KIB), ("MB", 10**6)):
        if not size_bytes % size:
            return f"{int(size_bytes // size)}{unit}"
    return str(size_bytes)


def _parse(text: str, units: Mapping[str, float]) -> float:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"not a number with a known unit: {text[:40]!r}")
    return float(match[1]) * units[match[2]]


def natural_order(text: str) -> list[int | str]:
    """A key for sorting, by which `part9` comes before `part10`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]{1,18})", text))]
