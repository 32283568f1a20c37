"""The KV cache in a suite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from raydlio.kinds.kvcache.plan import DURATION_S, KvCachePlan, plan_kvcache
from raydlio.kinds.kvcache.search_result import (
    FIND_MAX_RATE,
    MAX_RATE,
    RECOMPUTING,
    MaxRateSearch,
    series_of,
    subject_of,
)
from raydlio.kinds.kvcache.settings import KvCacheSettings, RateSearchSettings
from raydlio.kinds.kvcache.view import CACHE_READS, CACHE_WRITES, REQUESTS
from raydlio.results.base import Diagnosis, Record
from raydlio.results.figures import Figure
from raydlio.results.summary import Score, Summary
from raydlio.results.view import View
from raydlio.runner.fitting import SCRATCH_SHARE, SMALLEST_PART_BYTES, Part, Room, Speed
from raydlio.runner.trials import CONFIRMING_LENGTH
from raydlio.units import format_rate

_LEAST_CHUNKS = 32
_GROW_WITH_THE_LOAD = (CACHE_READS, CACHE_WRITES, REQUESTS)
_CEILING_MARGIN = 1.5  # Times the ceiling, which is itself known only to within its range.
_USABLE_SHARE = 0.5  # Of a ceiling. Requests come in bursts, and each has a deadline.


class CachePart(Part[KvCacheSettings]):
    """The cache may fill its space, and its chunks shrink until enough of them fit."""

    trials_in_its_time = 12  # A conversation's next turn must come within a trial.

    def fit(self, room: Room) -> None:
        written, space_bytes = self.written, int(SCRATCH_SHARE * room.space_bytes)
        settings = replace(
            written,
            capacity=None,
            duration=written.duration or (None if written.trace else max(2, room.seconds / 4)),
            num_accelerators=written.ranks(written.num_accelerators, "", written.tensor_parallel),
        )
        plan, _ = plan_kvcache(settings)
        while "scale" not in self.given and _LEAST_CHUNKS * plan.chunk_bytes > space_bytes:
            room.require(SMALLEST_PART_BYTES)
            settings = replace(settings, scale=settings.scale / 2)
            plan, _ = plan_kvcache(settings)
        capacity = written.capacity or space_bytes
        is_search = isinstance(written, RateSearchSettings)  # Its load rises with the storage's.
        wanted_bytes = room.writable_bytes(1 / 4) if is_search else plan.distinct_bytes
        self.data_bytes = min(wanted_bytes, capacity)
        self.settings = replace(settings, capacity=capacity)
        room.require(self.most_bytes(room))

    def most_bytes(self, room: Room) -> float:
        is_search = isinstance(self.settings, RateSearchSettings)
        return (self.settings.capacity or 0) if is_search else self.data_bytes

    def settled(self, room: Room) -> Summary | None:
        """No search is needed if all the storage's speed could not beat recomputing."""
        settings, rate = self.settings, room.speed.read_bytes_per_s
        if not (rate and room.speed.is_read_limit and isinstance(settings, RateSearchSettings)):
            return None
        plan = self._usual_plan()
        break_even = plan.break_even_bytes_per_s * self.written.scale / plan.scale
        if _CEILING_MARGIN * rate >= break_even:
            return None
        subject = subject_of(plan, settings.ttft)
        evidence = (
            f"The storage's ceiling for reads was {format_rate(rate)}.",
            f"To beat recomputing, one engine must read {format_rate(break_even)}.",
        )
        return Summary(
            name="",
            kind=FIND_MAX_RATE.name,
            title=f"{plan.model}, KV cache",
            status="completed",
            answer=RECOMPUTING.capitalize(),
            tone="poor",
            scores=(Score.of_runs([Figure(MAX_RATE, 0, subject=subject, note=RECOMPUTING)]),),
            diagnosis=Diagnosis(
                "storage_bandwidth",
                evidence,
                "The storage reads too slowly for a KV cache to save time, so none was tried.",
                "Keep this model's KV cache in memory, or on storage that reads faster.",
            ),
            limited_by="storage",
            series=series_of(plan),
            settings={"model": plan.model, "ttft_s": settings.ttft},
        )

    def expected_load(self, speed: Speed) -> float | None:
        if not (speed.write_bytes_per_s and speed.read_bytes_per_s):
            return None
        plan = self._usual_plan()
        storage_s = plan.distinct_bytes / speed.write_bytes_per_s
        storage_s += (plan.reusable_bytes or 0) / speed.read_bytes_per_s
        computed = plan.input_tokens - plan.reusable_tokens
        prefill_s = computed / (plan.prefill_tokens_per_s * plan.ranks)
        return _USABLE_SHARE * plan.requests / max(storage_s, prefill_s)

    def review(self, results: Sequence[Record]) -> None:
        written_bytes = [
            trial.write_bytes_per_s * search.plan.duration_s * CONFIRMING_LENGTH**trial.confirming
            for search in results
            if isinstance(search, MaxRateSearch)
            for trial in search.trials
        ]
        if written_bytes:
            self.data_bytes = min(max(written_bytes), self.settings.capacity or 0)

    def scored(self, view: View) -> View:
        """A cache that only slows the requests down serves none of them."""
        figures = [
            Figure(MAX_RATE, 0, subject=each.subject, note=RECOMPUTING) if each.note else each
            for each in view.figures
            if each.quantity not in _GROW_WITH_THE_LOAD
        ]
        if any(each.note for each in figures):
            verdict = replace(view.verdict, tone="poor")
            return replace(view, figures=figures, verdict=verdict, answer=RECOMPUTING.capitalize())
        return replace(view, figures=figures)

    def describe(self) -> str:
        goal = ", to its highest rate" * isinstance(self.written, RateSearchSettings)
        return f"{self.written.model}, serving conversations from a shared KV cache{goal}"

    def _usual_plan(self) -> KvCachePlan:
        return plan_kvcache(replace(self.settings, duration=DURATION_S))[0]
