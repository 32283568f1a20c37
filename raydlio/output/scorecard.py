"""For a buyer: what a storage feeds, what limits it, and how far to trust that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Literal

from raydlio.output.html import plotting as plot
from raydlio.results.figures import MAX_ACCELERATORS
from raydlio.results.summary import Score, Summary
from raydlio.results.troubles import troubles
from raydlio.results.view import Chart, Row, Tone
from raydlio.units import GIB, counted, format_bytes

_CAUSES = {
    "none": "Nothing, at this load",
    "storage_bandwidth": "The storage's bandwidth",
    "storage_latency": "The storage's latency",
    "storage_metadata": "The storage's file look-ups",
    "storage_errors": "The storage, which failed requests",
    "storage_outage": "An outage of the storage",
    "storage_slowdown": "The storage, which slowed down during the run",
    "checkpoints": "The saves, for which training stands still",
    "first_batch": "Epochs too short to hide the wait for their first batch",
    "client_cpu": "The clients' CPUs, not the storage",
    "loader_cpu": "The loader's CPU time",
    "loader_waits": "The loader, which waited with CPU to spare",
    "barrier": "The clients' network, not the storage",
    "straggler": "One slow client",
}
_SEARCH_LIMITS = {
    "dataset": "The test's data, which was too small for more",
    "max_accelerators": "The most accelerators allowed",
    "max_load": "The highest load allowed",
    "time": "The time budget, which ended the search",
    "clients": "The clients, not the storage",
}
_CAUTIONS = {
    "page_cache": "the clients' memory served reads",
    "cache_unknown": "the clients' cache could not be checked",
    "shared_cache": "replicas shared a host's cache",
    "storage_cache": "the storage's own cache served reads",
    "shrunk": "samples were shrunk to fit the budget",
    "unsized": "its data, of unknown size, may fit in the storage's own cache",
    "scaled": "the model was scaled down",
    "short_run": "the runs were short",
    "metadata_warmed": "the files were looked up before the timing",
    "client_bound": "the clients' CPUs were busy",
    "fsync_ignored": "saves may have ended in the clients' cache",
    "no_reads": "nothing was read",
    "few_requests": "there were few requests",
    "write_backlog": "the writes fell behind",
    "oversleep": "the clients overslept their compute time",
    "client_busy": "other programs kept the clients busy",
    "low_priority": "the ranks gave way to other programs",
    "clients_paused": "the clients stood still",
    "outage": "the storage stopped answering",
    "slowdown": "the storage slowed down",
    "failed_requests": "requests failed",
    "failed_trial": "requests failed under a trial's load",
}
_AMPLE_BYTES = 1024 * GIB
_AMPLE_RUNS = 3
_CHART_TITLES = {"": "Accelerators fed", "MiB/s": "Throughput", "%": "Shares", "ms": "Waiting time"}


@dataclass(frozen=True, kw_only=True)
class Card:
    tone: Tone
    answer: str
    detail: str = ""
    figures: Sequence[Row] = ()
    limit: str = ""
    trust: Literal["High", "Medium", "Low", ""] = ""
    reasons: str = ""

    @property
    def limit_line(self) -> str:
        return self.limit and f"Limit: {self.limit}"

    @property
    def trust_line(self) -> str:
        return self.trust and f"Trust: {self.trust}. {self.reasons}"


@dataclass(frozen=True)
class Line:
    """One workload, with a card for each system."""

    name: str
    workload: str
    cards: Sequence[tuple[str, Card]]
    findings: Sequence[str] = ()


def card_of(summary: Summary | None) -> Card:
    if not summary:
        return Card(tone="plain", answer="Not measured")
    if summary.status == "interrupted":
        return Card(tone="broken", answer="Interrupted")
    if summary.status != "completed":
        return Card(tone="broken", answer="Failed", detail=summary.answer.splitlines()[0])
    cautions = list(_cautions(summary))
    is_severe = any(warning.flatters for warning in summary.warnings)
    reasons = "; ".join([counted(summary.runs, "run"), *cautions])
    details = [summary.shortfall, *(w.message.rstrip(".") for w in troubles(summary.warnings))]
    if summary.runs > 1 and not summary.short_runs and summary.limited_by is None:
        details.append(f"That is one of {summary.runs} runs, and the figures below are their means")
    return Card(
        tone="poor" if summary.tone == "poor" else "plain" if is_severe else "good",
        answer=summary.answer,
        detail=" ".join(f"{text}." for text in details if text),
        figures=[(score.quantity.label, score.text()) for score in _headline_scores(summary)],
        limit=_limit(summary),
        trust="Low"
        if is_severe
        else "Medium"
        if cautions or summary.runs < _AMPLE_RUNS
        else "High",
        reasons=f"{reasons}.",
    )


def _headline_scores(summary: Summary) -> list[Score]:
    """The headline scores that the answer does not already state."""
    return [
        score
        for score in summary.scores
        if score.quantity.axis
        and score.text() not in summary.answer
        and (score.quantity is not MAX_ACCELERATORS or summary.runs > 1)
    ]


def score_charts(systems: Sequence[tuple[str, Sequence[Summary | None]]]) -> Iterator[Chart]:
    """A chart for each unit. All systems have their summaries in the same order."""
    bars: dict[tuple[str, float], dict[tuple[int, str], dict[int, Score]]] = {}
    for number, (_, summaries) in enumerate(systems):
        for place, summary in enumerate(summaries):
            for score in summary.scores if summary else ():
                if summary and (axis := score.quantity.axis):
                    own = [s for s in summary.scores if s.quantity.axis == axis]
                    name = summary.name or summary.series or summary.title
                    name = score.quantity.label if len(own) > 1 and summary.name else name
                    name += f": {score.quantity.label}" if len(own) > 1 and not summary.name else ""
                    bars.setdefault(axis, {}).setdefault((place, name), {})[number] = score
    for (unit, one), by_name in bars.items():
        ordered = sorted(by_name, key=lambda key: key[0])
        data = []
        for number, ((system, _), colour) in enumerate(zip(systems, cycle(plot.COLOURS))):
            scores = [by_name[key].get(number) for key in ordered]
            means = plot.numbers((s.mean if s else None for s in scores), one)
            below, above = (
                plot.numbers((_reach(s, up) for s in scores), one) for up in (False, True)
            )
            errors = {"array": above, "arrayminus": below, "symmetric": False}
            style = {"color": "var(--ink)", "thickness": 1.5, "width": 0}
            bar = plot.bars(plot.label(system), means, list(range(len(ordered))), colour)
            data.append(
                bar | _bound_marks(scores, colour) | {"error_x": errors | style, "orientation": "h"}
            )
        along = plot.rate_axis(unit or "Accelerators") | {"rangemode": "nonnegative"}
        down = plot.named_axis([name for _, name in ordered], autorange="reversed", showgrid=False)
        title, caption = (
            _CHART_TITLES.get(unit, unit),
            "A line is the 95% interval of several runs. A hatched bar is a bound or unconfirmed.",
        )
        yield plot.chart(title, caption, data, along, down, hovermode="closest")


def _bound_marks(scores: Sequence[Score | None], colour: str) -> plot.Spec:
    """What hatches the bars that are no exact figures, and says on each what it is."""
    figures = [score.figure() if score else None for score in scores]
    texts = [plot.label(f.text()) if f and not f.is_exact else "" for f in figures]
    if not any(texts):
        return {}
    marker = {"color": colour, "pattern": {"shape": ["/" * bool(text) for text in texts]}}
    return {"text": texts, "textposition": "outside", "cliponaxis": False, "marker": marker}


def _reach(score: Score | None, upwards: bool) -> float | None:
    if not score or score.margin is None:
        return None
    return min(score.margin, score.quantity.most - score.mean if upwards else score.mean)


def _limit(summary: Summary) -> str:
    limited_by, diagnosis = summary.limited_by, summary.diagnosis
    cause, also = (diagnosis.bottleneck, diagnosis.also) if diagnosis else ("", ())
    if limited_by in _SEARCH_LIMITS and not (limited_by == "clients" and cause in _CAUSES):
        return _SEARCH_LIMITS[limited_by]
    first, *others = (
        _CAUSES.get(cause, "Not shown to be the storage"),
        *(_CAUSES.get(each, each) for each in also),
    )
    text = "; also ".join([first, *(each[:1].lower() + each[1:] for each in others)])
    return text.replace(", not the storage", "") if others else text


def _cautions(summary: Summary) -> Iterator[str]:
    if summary.runs == 1:
        yield "the noise is unknown"
    for warning in summary.warnings:
        yield _CAUTIONS.get(warning.code, f"warning {warning.code}")
    if summary.data_bytes and summary.data_bytes < _AMPLE_BYTES:
        yield f"{format_bytes(summary.data_bytes)} of data may fit in the storage's own cache"
