"""Which of the strategies that were timed to use."""

from __future__ import annotations

from collections.abc import Mapping

from raydlio.kinds.model_load.strategies import Strategy
from raydlio.results.base import ResultWarning
from raydlio.units import format_seconds

WORTH_A_FLAG = 0.9
"""Of the default's time. A smaller gain may be chance."""
_CACHED_IN_STORAGE = 0.8  # Of a load's time, when it is repeated.
_NOISE_S = 0.25


def strategy_to_use(ready_s: Mapping[Strategy, float], default: Strategy) -> Strategy:
    quickest = min(ready_s, key=ready_s.__getitem__)
    return quickest if ready_s[quickest] <= WORTH_A_FLAG * ready_s[default] else default


def storage_cache(strategy: Strategy, first_s: float, again_s: float) -> ResultWarning | None:
    """The clients' caches are emptied before each load, but the storage's own cannot be."""
    if again_s > _CACHED_IN_STORAGE * first_s or first_s - again_s < _NOISE_S:
        return None
    text = (
        f"With {strategy}, the first load took {format_seconds(first_s)}, and a later one "
        f"{format_seconds(again_s)}: the storage seems to have cached the model. To be fair to "
        "all strategies, these are their times after that. For a cold start's, give one "
        "--strategy, and a model that has not been read lately."
    )
    return ResultWarning("storage_cache", text, flatters=True)
