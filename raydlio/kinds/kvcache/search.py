"""`find-max --ttft`: the highest request rate at which a KV cache stays within the bar."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.plan import RATE_PER_ENGINE
from raydlio.kinds.kvcache.result import KvCacheResult
from raydlio.kinds.kvcache.search_result import MaxRateSearch, RateTrial
from raydlio.kinds.kvcache.settings import RateSearchSettings
from raydlio.kinds.kvcache.shortfalls import shortfalls
from raydlio.results.base import Diagnosis, RecordFields
from raydlio.runner.job import Job
from raydlio.runner.session import Session
from raydlio.runner.trials import Answer, Ceiling, LoadAxis, Tried, in_trial
from raydlio.units import counted, format_seconds, three_digits

TRIAL_SECONDS = 30.0
_OF_OVERLOAD = ("overloaded", "write_backlog")
_CAUSES = {
    "accelerators": "the accelerators' prefill set the limit, not the storage",
    "unknown": "no cause was found for the limit",
}


class RequestRate(LoadAxis[RateSearchSettings, KvCacheResult]):
    """A load of 1 is one request a second for each engine, or a trace at its own speed."""

    model = RateSearchSettings
    setting = "rate"
    is_count = False
    too_large = Ceiling(0, "requests", "a trial cannot hold more requests")

    def __init__(
        self,
        settings: RateSearchSettings,
        new_job: Callable[[RateSearchSettings], Job[KvCacheResult]],
    ) -> None:
        super().__init__(settings, new_job)
        self._seconds = float(settings.trial_seconds or TRIAL_SECONDS)
        self._ranks = settings.ranks(settings.num_accelerators, "--num-accelerators")
        self._first = self.job(1, 1).plan
        self.unit = self._first.requests_per_s if settings.trace else self._rate(1)

    def bar(self) -> str:
        return f"a p99 time to first token of {format_seconds(self.settings.ttft)}"

    def share_of_bar(self, result: KvCacheResult) -> float:
        found = result.kvcache
        if not found.ttft or shortfalls(result.plan, found):
            return 0.0
        return self.settings.ttft / found.ttft.p99_s

    def job(self, load: float, length: int) -> KvCache:
        settings = replace(self.settings, duration=length * self._seconds)
        if settings.trace:
            return KvCache(replace(settings, speedup=load))
        return KvCache(replace(settings, rate=self._rate(load)))

    def describe(self, load: float) -> str:
        return f"about {three_digits(load * self.unit)} requests/s"

    def expected_s(self, load: float, length: int, last: Tried[KvCacheResult]) -> float:
        return length * self._seconds

    def ceiling(self, current: Session, done: Sequence[Tried[KvCacheResult]]) -> Ceiling:
        ceiling = super().ceiling(current, done)
        return ceiling._replace(load=ceiling.load / self.unit)

    def limit_of(self, diagnosis: Diagnosis) -> str:
        is_prefill = diagnosis.bottleneck in ("accelerator", "none")
        return "accelerators" if is_prefill else super().limit_of(diagnosis)

    def record(
        self,
        fields: RecordFields,
        kind: str,
        done: Sequence[Tried[KvCacheResult]],
        answer: Answer[KvCacheResult] | None,
    ) -> MaxRateSearch:
        search = MaxRateSearch(
            **fields,
            cache_dir=self.settings.location(),
            plan=self._first,
            ttft_s=self.settings.ttft,
            trials=tuple(map(_trial, done)),
        )
        if not answer:
            return search
        who, bar = counted(self._ranks, "accelerator"), self.bar()
        reason = answer.reason or _CAUSES.get(answer.limit, answer.cause)
        most = answer.best.result.plan.requests_per_s if answer.best else 0.0
        summary = f"No rate that was tried gave {who} {bar}; {reason}."
        if answer.best:
            summary = f"{who} served {three_digits(most)} requests/s within {bar}; {reason}."
        deciding = answer.best or done[-1]
        warnings = (
            in_trial(done.index(deciding) + 1, warning)
            for warning in deciding.result.warnings
            if warning.code not in _OF_OVERLOAD
        )
        return replace(
            search,
            summary=summary,
            max_requests_per_s=most,
            warnings=tuple(warnings),
            **answer.common_fields(),
        )

    def _rate(self, load: float) -> float:
        return load * RATE_PER_ENGINE * self._ranks / self.settings.tensor_parallel


def _trial(tried: Tried[KvCacheResult]) -> RateTrial:
    found = tried.result.kvcache
    return RateTrial(
        **tried.common_fields(),
        load=tried.load,
        requests_per_s=tried.result.plan.requests_per_s,
        ttft_p99_s=found.ttft.p99_s if found.ttft else None,
        hit_percent=found.hit_percent,
        read_bytes_per_s=found.read_bytes_per_s or 0.0,
        write_bytes_per_s=found.write_bytes_per_s or 0.0,
        reading_speedup=found.reading_speedup,
    )
