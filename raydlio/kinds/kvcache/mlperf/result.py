"""The result of MLPerf's KV cache options, and how it is shown."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from raydlio.kinds.kvcache.mlperf.pattern import MlperfOption
from raydlio.kinds.kvcache.mlperf.rank import RankTrial
from raydlio.output.text import table
from raydlio.results.base import RunResult
from raydlio.results.figures import RATE, Figure, Quantity
from raydlio.results.kinds import Kind
from raydlio.results.rules import RulesVerdict
from raydlio.results.view import Table, Verdict, View
from raydlio.units import format_rate, format_seconds, three_digits

_HEAD = ("Option", "Model", "Tokens/s", "Read", "Write", "P95 latency", "Really moved")
_CAPTION = (
    "MLPerf's figures count work that ends after the trial, and its latency is a whole request's "
    "I/O. The last column has the reads and writes within the trial's own time."
)


@dataclass(frozen=True, kw_only=True)
class OptionFigures:
    """Summed over the ranks and averaged over the trials. The latencies are the worst of all."""

    option: MlperfOption
    trials: int
    tokens_per_s: float
    storage_tokens_per_s: float
    """Over the threads' time in I/O."""
    read_bytes_per_s: float
    write_bytes_per_s: float
    p95_s: float
    device_read_p95_s: float
    device_write_p95_s: float
    real_bytes_per_s: float
    """Read and written within the trial's own time, demotions from memory included."""
    real_tokens_per_s: float
    memory_only_ranks: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class MlperfKvCacheResult(RunResult):
    kind: Literal["mlperf-kvcache"] = "mlperf-kvcache"
    cache_dir: str
    ranks: int
    trials_per_option: int
    capacity_bytes: int | None
    options: tuple[OptionFigures, ...]
    rank_trials: tuple[RankTrial, ...]
    rules: RulesVerdict


def option_figures(option: MlperfOption, parts: Sequence[RankTrial]) -> OptionFigures:
    trials = len({part.trial for part in parts})

    def rate(amount: Callable[[RankTrial], float]) -> float:
        return sum(amount(part) / part.elapsed_s for part in parts) / trials

    def worst_s(name: str) -> float:
        return max(part.latency_ms.get(name, {}).get("p95", 0.0) for part in parts) / 1000

    on_storage = {part.rank for part in parts if part.counts["storage_entries"]}
    return OptionFigures(
        option=option,
        trials=trials,
        tokens_per_s=rate(lambda part: part.counts.get("tokens", 0)),
        storage_tokens_per_s=sum(p.counts.get("tokens", 0) / p.io_s for p in parts if p.io_s)
        / trials,
        read_bytes_per_s=rate(lambda part: part.counts.get("storage_bytes_read", 0)),
        write_bytes_per_s=rate(lambda part: part.counts.get("storage_bytes_written", 0)),
        p95_s=worst_s("storage_io"),
        device_read_p95_s=worst_s("storage_read"),
        device_write_p95_s=worst_s("storage_write_device"),
        real_bytes_per_s=rate(lambda part: part.bytes_in_time),
        real_tokens_per_s=rate(lambda part: part.tokens_in_time),
        memory_only_ranks=tuple(sorted({part.rank for part in parts} - on_storage)),
    )


def view(result: MlperfKvCacheResult) -> View:
    rows = [
        (
            str(each.option.number),
            each.option.model,
            three_digits(each.tokens_per_s),
            format_rate(each.read_bytes_per_s),
            format_rate(each.write_bytes_per_s),
            format_seconds(each.p95_s),
            format_rate(each.real_bytes_per_s),
        )
        for each in result.options
    ]
    settings = {
        f"option{each.option.number}.{key}": value
        for each in result.options
        for key, value in asdict(each.option).items()
    }
    speeds = ", ".join(three_digits(each.tokens_per_s) for each in result.options)
    return View(
        result=result,
        title="MLPerf's KV cache options",
        verdict=Verdict("plain", f"The options gave {speeds} tokens/s"),
        figures=[figure for each in result.options for figure in _figures(each)],
        settings={"cache_dir": result.cache_dir, **settings},
        place=result.cache_dir,
        preface=f"{table([tuple(map(str.upper, _HEAD)), *rows], '  ')}\n" if rows else "",
        rows=[("Note", _CAPTION)],
        footer=[("MLPerf rules", str(result.rules))],
        tiles=(),
        tables=[Table("Options", _HEAD, rows, range(2, len(_HEAD)), _CAPTION)],
    )


MLPERF_KVCACHE = Kind("mlperf-kvcache", MlperfKvCacheResult, view)


def _figures(found: OptionFigures) -> Iterator[Figure]:
    key, name = f"option{found.option.number}", f"Option {found.option.number}"
    tokens = Quantity(f"{key}_tokens_per_s", f"{name}, tokens/s", three_digits, axis=("", 1))
    moved = Quantity(f"{key}_real_bytes_per_s", f"{name}, really moved", format_rate, axis=RATE)
    latency = Quantity(f"{key}_p95_s", f"{name}, P95 latency", format_seconds, "lower")
    yield from tokens.of(found.tokens_per_s) + moved.of(found.real_bytes_per_s)
    yield from latency.of(found.p95_s)
