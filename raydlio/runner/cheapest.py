"""Which of a sweep's trials is the answer. The order in which they ran plays no part."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from raydlio.results.view import setting_text

TIE = 0.99
"""Figures this close count as equal."""
_DEAREST_FIRST = (re.compile("hosts"), re.compile("worker|proc|thread|concurrency"))


def nearly_best(
    among: Collection[int], merit: Callable[[int], float], tie: float = TIE
) -> list[int]:
    best = max(map(merit, among))
    return [index for index in among if merit(index) >= tie * best]


def cheapest(among: Collection[int], settings: Sequence[Mapping[str, Any]]) -> list[int]:
    """Those with the lowest numbers. Hosts count before workers, and those before all others."""
    costs = {index: _costs(settings[index]) for index in among}
    least = min(costs.values())
    return [index for index in among if costs[index] == least]


def first_by_name(among: Collection[int], settings: Sequence[Mapping[str, Any]]) -> int:
    return min(among, key=lambda i: sorted((k, setting_text(v)) for k, v in settings[i].items()))


def _costs(settings: Mapping[str, Any]) -> list[float]:
    def turn(key: str) -> tuple[list[bool], str]:
        return [not each.search(key.rpartition(".")[2]) for each in _DEAREST_FIRST], key

    return [_cost(settings[key]) for key in sorted(settings, key=turn)]


def _cost(value: Any) -> float:
    """Off is cheaper than on. Text, None and -1 state no amount, and so come last."""
    return value if isinstance(value, int | float) and value >= 0 else math.inf
