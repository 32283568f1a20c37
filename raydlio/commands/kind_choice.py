"""`plan` and `find-max` take a workload or a KV cache, and each has settings of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from raydlio.config.presets import is_preset
from raydlio.errors import UsageError
from raydlio.kinds.kvcache.models import MODELS, find_model


def is_kvcache(
    model: str | None, of_kvcache: Mapping[str, Any], of_workload: Mapping[str, Any]
) -> bool:
    """The model decides where it can. A setting of the other kind is refused by name."""
    cache_flags, workload_flags = _given(of_kvcache), _given(of_workload)
    has_preset = is_preset(model or "")
    if _is_served(model):
        is_cache = bool(cache_flags) or not has_preset  # llama3-8b also names a checkpoint.
    else:
        is_cache = bool(cache_flags) and not (has_preset or workload_flags)
    if is_cache and workload_flags:
        raise UsageError(
            f"{workload_flags[0]} does not apply to a KV cache",
            "Leave it out. `raydlio kvcache --help` lists the settings of one.",
        )
    if cache_flags and not is_cache:
        raise UsageError(
            f"{cache_flags[0]} applies only to a KV cache, and {model or 'this workload'} is none",
            f"Leave it out, or choose a model from {', '.join(MODELS)}. "
            "A workload's keys are set with --params, such as train.seed=1.",
        )
    return is_cache


def _given(settings: Mapping[str, Any]) -> list[str]:
    given = (name for name, value in settings.items() if value not in (None, [], {}))
    return [f"--{name.replace('_', '-')}" for name in given]


def _is_served(model: str | None) -> bool:
    try:
        find_model(model or "")
    except UsageError:
        return False
    return True
