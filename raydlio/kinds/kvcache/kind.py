"""The KV cache benchmark, as the verbs and the studies know it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydlio.config.models.presets import preset_named
from raydlio.config.models.settings import ModelSettings, is_model_path
from raydlio.config.presets import is_preset
from raydlio.config.settings import verb
from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.plan import plan_kvcache
from raydlio.kinds.kvcache.recipe import CacheRecipe
from raydlio.kinds.kvcache.result import KvCacheResult
from raydlio.kinds.kvcache.search import RequestRate
from raydlio.kinds.kvcache.search_result import SAME_REQUESTS, MaxRateSearch
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.kinds.kvcache.view import during, plan_summary, view
from raydlio.results.base import Record
from raydlio.runner.benchmark import Benchmark, Planned
from raydlio.runner.fitting import SMALLEST_PART_BYTES, SPACE_MARGIN, Part, Room
from raydlio.runner.settings import RunSettings, SearchSettings
from raydlio.runner.trials import CONFIRMING_LENGTH

_LEAST_CHUNKS = 64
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


class _CachePart(Part[KvCacheSettings]):
    """The cache may fill the space, and its chunks shrink until enough of them fit."""

    unscored = ("cache_read_bytes_per_s", "cache_write_bytes_per_s", "requests_per_s")
    _planned_s: float | None = None
    """The requests follow from this alone, and not from the time that earlier parts have left."""

    def fit(self, room: Room) -> None:
        self._planned_s = seconds = self._planned_s or room.seconds
        written = self.written
        settings = replace(
            written,
            capacity=None,
            duration=written.duration or (None if written.trace else max(2, seconds / 4)),
            num_accelerators=written.ranks(written.num_accelerators, "", written.tensor_parallel),
        )
        plan, _ = plan_kvcache(settings)
        while "scale" not in self.given and _LEAST_CHUNKS * plan.chunk_bytes > room.space_bytes:
            room.require(SMALLEST_PART_BYTES)
            settings = replace(settings, scale=settings.scale / 2)
            plan, _ = plan_kvcache(settings)
        capacity = written.capacity or int(SPACE_MARGIN * room.space_bytes)
        is_search = isinstance(written, SearchSettings)  # Its load rises with the storage's speed.
        wanted_bytes = room.writable_bytes(1 / 4) if is_search else plan.distinct_bytes
        self.data_bytes = min(wanted_bytes, capacity)
        room.require(capacity if is_search else self.data_bytes)
        self.settings = replace(settings, capacity=capacity)

    def review(self, results: Sequence[Record]) -> None:
        written_bytes = [
            trial.write_bytes_per_s * search.plan.duration_s * CONFIRMING_LENGTH**trial.confirming
            for search in results
            if isinstance(search, MaxRateSearch)
            for trial in search.trials
        ]
        if written_bytes:
            self.data_bytes = min(max(written_bytes), self.settings.capacity or 0)

    def describe(self) -> str:
        goal = ", to its highest rate" * isinstance(self.written, SearchSettings)
        return f"{self.written.model}, serving conversations from a shared KV cache{goal}"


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
    part=_CachePart,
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
