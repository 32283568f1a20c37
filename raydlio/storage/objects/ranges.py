"""How s3dlio cuts a large object into ranges, and which answers count as large."""

from __future__ import annotations

from raydlio.units import MIB

RANGES_FROM_BYTES = 32 * MIB
DROPPED_FROM_BYTES = MIB
"""An answer of up to this size is always held whole."""


def ranges_of(size_bytes: float, at_once: int) -> tuple[int, int]:
    """The size of each range, and how many are in flight."""
    range_bytes = (4 if size_bytes < 256 * MIB else 8) * MIB
    at_once *= 1 if size_bytes < 512 * MIB else 2
    return range_bytes, min(at_once, int(-(-size_bytes // range_bytes)))
