"""How far the mean of a few runs may lie from the mean of very many."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

# Student's t for a two-sided 95% interval, by degrees of freedom from 1.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
_NORMAL = statistics.NormalDist().inv_cdf(0.975)


def margin(values: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval. One value has none."""
    return margin_per_stdev(len(values)) * statistics.stdev(values) if len(values) > 1 else None


def margin_per_stdev(count: int) -> float:
    """For the mean of two values or more."""
    return _t(count - 1) / math.sqrt(count)


def _t(freedom: int) -> float:
    if freedom <= len(_T):
        return _T[freedom - 1]
    z = _NORMAL  # The first terms of the Cornish-Fisher expansion.
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
