"""How s3dlio, left to itself, cuts a large object into ranges."""

from __future__ import annotations

from raydlio.units import MIB

RANGES_FROM_BYTES = 32 * MIB
STREAM_BYTES = MIB
"""About the most that a connection holds of an answer whose bytes are dropped as they arrive."""


def ranges_of(size_bytes: float, at_once: int) -> tuple[int, int]:
    """The size of each range, and how many are in flight."""
    range_bytes = (4 if size_bytes < 256 * MIB else 8) * MIB
    at_once *= 1 if size_bytes < 512 * MIB else 2
    return range_bytes, min(at_once, int(-(-size_bytes // range_bytes)))
