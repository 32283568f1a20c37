"""How a KV cache run, and its plan, are shown."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from raydlio.kinds.kvcache.figures import STAGES, time_to_first_token
from raydlio.kinds.kvcache.plan import KvCachePlan
from raydlio.kinds.kvcache.prefill import H100_FLOPS, UTILIZATION
from raydlio.kinds.kvcache.result import KvCacheFigures, KvCacheResult
from raydlio.kinds.kvcache.shortfalls import shortfalls
from raydlio.metrics.intervals import Intervals, share_inside
from raydlio.output.html import plotting as plot
from raydlio.output.html.time_charts import time_chart
from raydlio.output.text import plan_text
from raydlio.results.figures import HITS, RATE, READ_P50, READ_P99, TAIL_NOISE, Figure, Quantity
from raydlio.results.view import Chart, Row, Timeline, Verdict, View
from raydlio.units import MIB, counted, format_bytes, format_rate, format_seconds, three_digits

_MS = ("ms", 1e-3)
TTFT_P99 = Quantity(
    "ttft_p99_s",
    "First token p99",
    format_seconds,
    "lower",
    _MS,
    step=0.04,
    noise=TAIL_NOISE,
    question="Inference",
)
TTFT_P50 = Quantity("ttft_p50_s", "First token p50", format_seconds, "lower", step=0.01)
REQUESTS = Quantity(
    "requests_per_s", "Requests/s", three_digits, axis=("requests/s", 1), noise=0.06
)
SPEEDUP = Quantity(
    "reading_speedup",
    "Reading against recomputing",
    lambda times: f"{three_digits(times)}x",
    is_secondary=True,
)
CACHE_READS = Quantity("cache_read_bytes_per_s", "Cache reads", format_rate, None, RATE)
CACHE_WRITES = Quantity("cache_write_bytes_per_s", "Cache writes", format_rate, None, RATE)
_POINTS = 60
_NOT_SETTINGS = (
    *("ranks", "hosts", "input_tokens", "reusable_tokens", "reusable_bytes", "distinct_bytes"),
    "give_up_s",
)


def view(result: KvCacheResult) -> View:
    plan, found = result.plan, result.kvcache
    ttft, reads, writes = found.ttft, found.read_latency, found.write_latency
    figures = TTFT_P99.of(ttft.p99_s) + TTFT_P50.of(ttft.p50_s) if ttft else []
    figures += REQUESTS.of(found.requests_per_s) + HITS.of(found.hit_percent)
    figures += SPEEDUP.of(found.reading_speedup)
    figures += CACHE_READS.of(found.read_bytes_per_s) + CACHE_WRITES.of(found.write_bytes_per_s)
    figures += READ_P50.of(reads.p50_s) + READ_P99.of(reads.p99_s) if reads else []
    short = shortfalls(plan, found)
    short += ["reading was slower than recomputing"] * (found.reading_beat_recomputing is False)
    answer = ttft and (
        f"{three_digits(found.requests_per_s or 0)} requests/s, first token in "
        f"{format_seconds(ttft.p99_s)} (p99), {found.hit_percent or 0:.0f}% hits"
        + "".join(f"; {text}" for text in short)
    )
    settings = {key: value for key, value in asdict(plan).items() if key not in _NOT_SETTINGS}
    if (plan.capacity_bytes or 0) >= 2 * plan.distinct_bytes:  # By default it follows free space.
        settings["capacity_bytes"] = "more than enough"
    return View(
        result=result,
        title=_title(plan),
        verdict=Verdict("poor" if short else "plain", answer or "", [f"{_reading(found)}."]),
        answer=answer or "",
        shortfall="; ".join(short),
        figures=figures,
        settings={"cache_dir": result.cache_dir, **settings},
        place=result.cache_dir,
        hosts=plan.hosts,
        rows=[*_rows(found, result.retries), *_plan_rows(plan)],
        charts=_charts(result),
        timeline=Timeline(result.operations, sum(each.reads for each in (reads, writes) if each)),
        series=f"{plan.model} KV cache",
    )


def during(result: KvCacheResult, intervals: Intervals) -> list[Figure]:
    """A request counts if any of its wait for the first token lies in the intervals."""
    start_s, ttft_s, tokens, hits = (
        result.requests[name].to_numpy()
        for name in ("start_s", "ttft_s", "input_tokens", "hit_tokens")
    )
    figures = []
    if (inside := share_inside(start_s, start_s + ttft_s, intervals) > 0).any():
        ttft = time_to_first_token(ttft_s[inside].tolist())
        figures += TTFT_P99.of(ttft.p99_s) + TTFT_P50.of(ttft.p50_s)
        figures += HITS.of(100 * float(hits[inside].sum() / max(1, tokens[inside].sum())))
    for quantity, operation in ((CACHE_READS, "read"), (CACHE_WRITES, "write")):
        figures += quantity.of(_rate(result, operation, intervals))
    return figures


def plan_summary(plan: KvCachePlan) -> str:
    reusable_bytes = plan.reusable_bytes or 0
    seconds, share = plan.duration_s or 1, plan.reusable_tokens / (plan.input_tokens or 1)
    needs = (
        f"with every hit ({share:.0%} of the tokens), {format_rate(reusable_bytes / seconds)} read "
        f"and {format_rate(plan.distinct_bytes / seconds)} written, "
        f"{format_bytes(plan.distinct_bytes)} in all"
    )
    even = f"{format_rate(plan.break_even_bytes_per_s)} for each engine beats recomputing"
    buffers = (
        f"up to {format_bytes(plan.buffer_bytes)} of memory an engine, for the files in flight"
    )
    rows = [*_plan_rows(plan), ("Buffers", buffers), ("Needs", needs), ("Break-even", even)]
    return plan_text(_title(plan), plan.hosts, rows)


def _title(plan: KvCachePlan) -> str:
    return f"{plan.model}, KV cache of {counted(plan.ranks, 'accelerator')}"


def _rate(result: KvCacheResult, operation: str, intervals: Intervals) -> float | None:
    found, rows = result.kvcache, result.operations
    ours = rows["operation"].to_numpy() == operation
    start_s, duration_s = (rows[name].to_numpy()[ours] for name in ("start_s", "duration_s"))
    seconds = sum(max(0, min(end, found.duration_s or 0) - max(low, 0)) for low, end in intervals)
    if not seconds or not ours.any():
        return None
    share = float(share_inside(start_s, start_s + duration_s, intervals).mean())
    return share * (found.bytes_read if operation == "read" else found.bytes_written) / seconds


def _reading(found: KvCacheFigures) -> str:
    if not (speedup := found.reading_speedup):
        return "Nothing was read, so reading cannot be set against recomputing"
    outcome = f"took {three_digits(1 / speedup)} times as long as recomputing"
    if speedup > 1:
        outcome = f"beat recomputing, {three_digits(speedup)} times over"
    return (
        f"Reading {outcome}: a request "
        f"loaded at {format_rate(found.load_bytes_per_s or 0)}, and break-even is "
        f"{format_rate(found.break_even_bytes_per_s or 0)}"
    )


def _plan_rows(plan: KvCachePlan) -> Iterator[Row]:
    source = f"from {plan.trace} at {plan.speedup:g}x" if plan.trace else "in conversations"
    load = f"{counted(plan.requests, 'request')} over {format_seconds(plan.duration_s)}"
    yield "Load", f"{load} ({three_digits(plan.requests_per_s)} a second), {source}"
    if plan.reuse is not None:
        share = plan.reusable_tokens / (plan.input_tokens or 1)
        assumed = f"assumed, since the trace has no prefixes: --reuse {plan.reuse:g}"
        yield "Reuse", f"{assumed} with --seed {plan.seed} lets {share:.0%} of the tokens hit"
    if plan.tensor_parallel > 1:
        yield "Engines", f"{plan.engines}, of {plan.tensor_parallel} accelerators each"
    size, parts = format_bytes(plan.chunk_bytes), len(plan.windows)
    size = f"{parts} files of {size}" if parts > 1 else size
    if sliding := parts - plan.windows.count(None):
        size += f", {sliding} of them only within a sliding window"
    how = f"{plan.layout} layout, {plan.concurrency} threads to read and {plan.write_concurrency}"
    direct = ", with O_DIRECT" if plan.direct else ""
    yield "Chunks", f"{plan.chunk_tokens} tokens in {size}; {how} to write{direct}"
    room = format_bytes(plan.capacity_bytes) if plan.capacity_bytes else "half of any free space"
    memory = f"; {format_bytes(plan.memory_bytes)} of memory a rank" if plan.memory_bytes else ""
    yield "Capacity", room + memory
    prefill = f"{three_digits(plan.prefill_tokens_per_s)} tokens/s an accelerator"
    if plan.counts_attention:
        peak = f"{UTILIZATION:.0%} of an H100's {H100_FLOPS / 1e12:g} TFLOPS"
        prefill += f" ({peak}), less as attention grows with the prompt"
    yield "Prefill", prefill


def _rows(found: KvCacheFigures, retries: int) -> Iterator[Row]:
    if not ((ttft := found.ttft) and (reuse := found.reuse)):
        return
    yield "First token", f"p50 {format_seconds(ttft.p50_s)}, p99 {format_seconds(ttft.p99_s)}"
    dropped = f"; {found.unserved_requests:,} dropped" if found.unserved_requests else ""
    served = three_digits(found.requests_per_s or 0)
    yield "Served", f"{counted(found.requests, 'request')}, {served}/s{dropped}"
    memory = f", {found.memory_hit_tokens:,} from memory" if found.memory_hit_tokens else ""
    hits = f"{found.hit_tokens:,} of {found.input_tokens:,} tokens ({found.hit_percent or 0:.1f}%)"
    yield "Hits", hits + memory
    causes = {
        "hit": reuse.hit,
        "still being written": reuse.being_written,
        "evicted": reuse.evicted,
        "not visible": reuse.not_visible,
        "in dropped requests": reuse.unserved,
        "partial": reuse.partial,
    }
    if counts := ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count):
        blocks = reuse.repeated_blocks
        yield "Repeated chunks", counts + (f" (of {blocks:,} repeated blocks)" if blocks else "")
    for name, rate, size_bytes in (
        ("Read", found.read_bytes_per_s, found.bytes_read),
        ("Written", found.write_bytes_per_s, found.bytes_written),
    ):
        yield name, f"{format_rate(rate or 0)}, {format_bytes(size_bytes)} in all"
    yield "Worth it?", _reading(found)
    if retries:
        yield "Retries", f"{counted(retries, 'storage request')} had to be repeated"


def _charts(result: KvCacheResult) -> Iterator[Chart]:
    found = result.kvcache
    if result.requests is None or result.operations is None or not found.duration_s:
        return
    edges = np.linspace(0, found.duration_s, _POINTS + 1)
    x = ((edges[:-1] + edges[1:]) / 2).tolist()
    slots = np.digitize(result.requests["start_s"].to_numpy(), edges[1:-1])
    counts = np.maximum(1, np.bincount(slots, minlength=_POINTS))
    data = []
    for (stage, name), colour in zip(STAGES.items(), plot.COLOURS[::-1], strict=True):
        means_s = np.bincount(slots, result.requests[stage].to_numpy(), _POINTS) / counts
        data.append(plot.bars(name, x, plot.numbers(means_s.tolist(), 1e-3), colour))
    caption = "The mean, by time of arrival. Bars that keep growing mean overload."
    yield time_chart(
        result, "Time to first token", caption, data, plot.rate_axis("ms"), barmode="stack"
    )
    spans = list(zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True))
    data = [
        plot.line(name, x, plot.numbers((_rate(result, name, [s]) for s in spans), MIB), colour)
        for name, colour in (("read", plot.BLUE), ("write", plot.ORANGE))
    ]
    yield time_chart(result, "Storage traffic", "Of all ranks together.", data, plot.rate_axis())
