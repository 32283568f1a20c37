"""The KV cache benchmark, as the verbs and the studies know it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from raydlio.config.models.presets import preset_named
from raydlio.config.models.settings import ModelSettings, is_model_path
from raydlio.config.presets import is_preset
from raydlio.config.settings import verb
from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.fitting import CachePart
from raydlio.kinds.kvcache.plan import plan_kvcache
from raydlio.kinds.kvcache.recipe import CacheRecipe
from raydlio.kinds.kvcache.result import KvCacheResult
from raydlio.kinds.kvcache.search import RequestRate
from raydlio.kinds.kvcache.search_result import SAME_REQUESTS
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.kinds.kvcache.view import during, plan_summary, view
from raydlio.runner.benchmark import Benchmark, Planned
from raydlio.runner.settings import RunSettings

_OF_OTHER_KINDS = ("model", "num_accelerators", "tensor_parallel", "o_direct")


def _plan(settings: KvCacheSettings) -> Planned:
    plan, _ = plan_kvcache(settings)
    return Planned(plan, plan_summary(plan))


def _recognises(given: Mapping[str, Any]) -> bool:
    model = str(given.get("model", ""))
    if not preset_named(model) and not is_model_path(model):
        return "cache_dir" in given
    # A config.json or llama3-8b may be for another kind, so only a cache's setting tells.
    shared = {*RunSettings.options(), *ModelSettings.options(), *_OF_OTHER_KINDS}
    own = {*KvCacheSettings.options(), "ttft"} - shared
    is_only_served = not is_preset(model) and not is_model_path(model)
    return is_only_served or not own.isdisjoint(given)


KVCACHE = Benchmark(
    "kvcache",
    KvCacheResult,
    view,
    summary="serve LLM requests whose KV cache is on the storage",
    settings=KvCacheSettings,
    job=KvCache,
    place="cache_dir",
    plan=_plan,
    load=RequestRate,
    part=CachePart,
    recipes=[CacheRecipe],
    during=during,
    same_requests=SAME_REQUESTS,
    recognises=_recognises,
)


@verb(KvCacheSettings)
def kvcache(settings: KvCacheSettings) -> KvCacheResult:
    """Serve requests at a `rate`, or replay a `trace`. Raises as `run` does.

    `cache_dir` never holds more than `capacity`, and is left as it was.
    """
    return KVCACHE.run(settings)
