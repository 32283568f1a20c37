"""What `find-max --ttft` returns, and how it is shown. The fields are the keys of `search.json`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.output.html import plotting as plot
from raydlio.output.trials import trials_view, unconfirmed, with_answer
from raydlio.results.figures import HITS, Quantity
from raydlio.results.kinds import Kind
from raydlio.results.search import LimitSearch, Trial
from raydlio.results.view import Chart, View
from raydlio.units import counted, format_rate, format_seconds, three_digits

RateLimit = Literal["storage", "accelerators", "clients", "time", "requests", "max_load", "unknown"]
MAX_RATE = Quantity(
    "max_requests_per_s",
    "Most requests/s",
    three_digits,
    axis=("", 1),
    noise=0.16,
    question="Inference",
)
SAME_REQUESTS = (
    *("model", "trace", "speedup", "seed", "requests", "requests_per_s", "duration_s"),
    *("chunk_tokens", "chunk_bytes", "tensor_parallel", "reuse"),
)
RECOMPUTING = "recomputing is quicker"
_HEAD = ("Requests/s", "First token p99", "Hits", "Read", "Written")
_SETTINGS = ("model", "ranks", "layout", "trace", "seed", "capacity_bytes", "memory_bytes")
_MORE_SETTINGS = ("duration_s", "chunk_bytes", "concurrency", "prefill_tokens_per_s")
_ENGINE_SETTINGS = ("tensor_parallel", "chunk_tokens", "reuse")


@dataclass(frozen=True, kw_only=True)
class RateTrial(Trial):
    """It passes within the bar, with every request served and no backlog of writes."""

    load: float
    """Over that of the first trial."""
    requests_per_s: float
    ttft_p99_s: float | None
    """None if the storage failed the trial's requests."""
    hit_percent: float | None
    read_bytes_per_s: float
    write_bytes_per_s: float
    reading_speedup: float | None = None
    """Below 1, recomputing would have been quicker than reading. None if nothing was read."""


@dataclass(frozen=True, kw_only=True)
class MaxRateSearch(LimitSearch):
    kind: Literal["find-max-rate"] = "find-max-rate"
    cache_dir: str
    plan: KvCachePlan
    """Of the first trial."""
    ttft_s: float
    """The bar for the p99."""
    trials: tuple[RateTrial, ...]
    max_requests_per_s: float | None = None
    """0 if no trial passed. None unless the search completed."""
    limited_by: RateLimit | None = None


def view(search: MaxRateSearch) -> View:
    plan, most, bar = search.plan, search.max_requests_per_s, format_seconds(search.ttft_s)
    title = f"{plan.model}, KV cache of {counted(plan.ranks, 'accelerator')}, find-max"
    served = f"{'at least ' * search.is_lower_bound}{three_digits(most or 0)} requests/s"
    trials = trials_view(search, title, _HEAD, map(_cells, search.trials))
    loads = [trial.requests_per_s for trial in search.trials]
    trials = with_answer(trials, search, MAX_RATE, most, loads)
    answer = f"Serves {served} within {bar}{unconfirmed(trials)}"
    note = RECOMPUTING * _recomputing_is_quicker(search)
    subject = subject_of(plan, search.ttft_s)
    return replace(
        trials,
        answer=(answer if most else _missed(search)) + f"; {note}" * bool(note),
        figures=[figure._replace(subject=subject, note=note) for figure in trials.figures],
        # Only the first trial has the same requests on every storage.
        more_figures=HITS.of(search.trials[0].hit_percent if search.trials else None),
        settings={"cache_dir": search.cache_dir, "ttft_s": search.ttft_s}
        | {name: getattr(plan, name) for name in (*_SETTINGS, *_MORE_SETTINGS, *_ENGINE_SETTINGS)},
        place=search.cache_dir,
        charts=_charts(search),
        series=series_of(plan),
    )


def subject_of(plan: KvCachePlan, ttft_s: float) -> str:
    return f"{plan.model}, first token within {format_seconds(ttft_s)}"


def series_of(plan: KvCachePlan) -> str:
    return f"{plan.model} KV cache find-max"


def _missed(search: MaxRateSearch) -> str:
    """A trial with quick first tokens still falls short if it drops requests or writes late."""
    lowest = min(search.trials, key=lambda trial: trial.requests_per_s, default=None)
    rate = f"{three_digits(lowest.requests_per_s if lowest else 0)} requests/s"
    if lowest and (lowest.ttft_p99_s or 0) > search.ttft_s:
        return f"Cannot give a first token within {format_seconds(search.ttft_s)} at {rate}"
    return f"Cannot keep up with {rate}"


def _recomputing_is_quicker(search: MaxRateSearch) -> bool:
    """Even in the trial that read the fastest. Overload alone slows the reads, so that counts only
    if a trial passed, or if the search had the time to try its lowest load."""
    speedups = [trial.reading_speedup for trial in search.trials if trial.reading_speedup]
    has_tried_less = search.limited_by != "time" or any(trial.passed for trial in search.trials)
    return has_tried_less and max(speedups, default=1) < 1


def _cells(trial: RateTrial) -> tuple[str, ...]:
    return (
        three_digits(trial.requests_per_s),
        "-" if trial.ttft_p99_s is None else format_seconds(trial.ttft_p99_s),
        f"{trial.hit_percent or 0:.0f}%",
        format_rate(trial.read_bytes_per_s),
        format_rate(trial.write_bytes_per_s),
    )


FIND_MAX_RATE = Kind("find-max-rate", MaxRateSearch, view, same_requests=SAME_REQUESTS)


def _charts(search: MaxRateSearch) -> Iterator[Chart]:
    if trials := sorted(search.trials, key=lambda trial: trial.requests_per_s):
        x = plot.numbers(trial.requests_per_s for trial in trials)
        y = plot.numbers((trial.ttft_p99_s for trial in trials), 1e-3)
        data = [plot.line("p99", x, y, plot.BLUE), plot.level("Bar", x, 1000 * search.ttft_s)]
        axes = plot.rate_axis("Requests/s"), plot.axis("ms", type="log")
        yield plot.chart("Time to first token by load", "One point a trial.", data, *axes)
