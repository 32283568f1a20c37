"""Sizes, rates and durations as people read them. Every size unit is binary."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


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
